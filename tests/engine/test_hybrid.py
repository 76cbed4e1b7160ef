"""Models with several cache groups against transformers, along every path through the cache."""

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxllm import LLM, SamplingParams
from tests import families, tiny
from tests.fixtures import cases
from tests.helpers import assert_empty, reschedule

SLOW = [("qwen3_5_text", "xla"), ("qwen3_5", "cpu"), ("lfm2", "cpu"), ("gemma2", "xla")]
MODELS = [("qwen3_5_text", "cpu"), ("gemma2", "cpu")]
MODELS += [pytest.param(model, marks=pytest.mark.slow) for model in SLOW]


class Subject:
    def __init__(self, folder, name, backend):
        options = {"max_num_seqs": 4, "max_num_batched_tokens": 300, "swap_space": 0.05}
        self.llm = LLM(folder, dtype="float32", backend=backend, **options)
        self.tokens = families.tokens(name)
        with np.load(cases.FOLDER / "families.npz") as recorded:
            logprobs = log_softmax(recorded[name], axis=1)
        self._expected = dict(zip(families.positions(name), logprobs, strict=True))

    def check(self, length, beside=None, n=1):
        """Compares the next token's likeliest logprobs, and returns how many tokens were cached."""
        requests = [beside] if beside else []
        requests.append((self.tokens[:length], SamplingParams(max_tokens=1, logprobs=20, n=n)))
        result = self.llm.generate(*zip(*requests, strict=True))[-1]
        assert len(result.outputs) == n
        for (top,) in (output.logprobs for output in result.outputs):
            own = [entry.logprob for entry in top.values()]
            np.testing.assert_allclose(own, self._expected[length - 1][list(top)], atol=1e-3)
        return result.num_cached_tokens


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def subject(request, tmp_path_factory):
    name, backend = request.param
    return Subject(families.write_checkpoint(tmp_path_factory.mktemp(name), name), name, backend)


@pytest.mark.parametrize("budget", [300, 37])
def test_whole_and_chunked(subject, budget):
    reschedule(subject.llm, budget=budget, caching=False)
    assert [subject.check(length) for length in (1, 17, 129, 300)] == [0] * 4


def test_after_a_prefix_hit(subject):
    reschedule(subject.llm)
    cached = [subject.check(length) for length in (129, 257, 300, 300)]
    assert np.all(np.array(cached) >= [0, 112, 240, 288]), cached


@pytest.mark.parametrize("caching", [False, True])
def test_forked(subject, caching):
    scheduler = reschedule(subject.llm, caching=caching)
    subject.check(300, n=3)
    assert_empty(scheduler)


@pytest.mark.parametrize("swap", [0, 30])
def test_preempted_and_swapped(subject, swap):
    """An older sequence outgrows its block while the prompt is half computed."""
    scheduler = reschedule(subject.llm, budget=37, caching=False, swap=swap, run_ahead=False)
    older = tiny.TOKENS[:12], SamplingParams(max_tokens=30, ignore_eos=True)
    schedule, pool, taken = scheduler.schedule, scheduler.cache.pools[0], []

    def schedule_in_a_full_pool():
        if not scheduler.num_preemptions and len(scheduler.running) == 2:
            taken.extend(pool.allocate() for _ in range(pool.num_available))
        step = schedule()
        pool.release(taken)
        taken.clear()
        return step

    scheduler.schedule = schedule_in_a_full_pool
    subject.check(300, beside=older)
    assert (scheduler.num_preemptions, scheduler.num_swap_outs) == (1, bool(swap))
    assert_empty(scheduler)
