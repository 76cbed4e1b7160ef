"""What goes wrong for one request, or for one step, is over when that has ended."""

import dataclasses
import signal

import numpy as np
import pytest

from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.runner.pending import PendingStep
from jaxllm.text.detokenizer import Detokenizer
from tests import tiny
from tests.fixtures import cases
from tests.helpers import assert_empty, reschedule

PROMPT, EXPECTED = tiny.TOKENS[:50], cases.recorded("tiny")["llama"]
GREEDY = SamplingParams(temperature=0, max_tokens=24)
POISON = next(token for token in range(2, 300) if token not in PROMPT + EXPECTED)
either_way = pytest.mark.parametrize("run_ahead", [False, True])


def assert_works(llm):
    assert llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids == EXPECTED
    assert_empty(llm._engine.scheduler)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    tensors = tiny.weights(tiny.BASE)
    tensors["model.embed_tokens.weight"][POISON] = np.nan
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("nan"), tensors=tensors)
    return LLM(folder, max_num_seqs=16, max_num_batched_tokens=64)


@either_way
def test_a_row_that_goes_nan_fails_alone_and_poisons_no_block(poisoned, run_ahead, caplog):
    """The first prompt goes NaN in mid-prefill, beside a prefix that the last one starts with."""
    reschedule(poisoned, blocks=16, run_ahead=run_ahead)
    drawn = SamplingParams(n=2, logit_bias={POISON: 100})
    prompts = [[*PROMPT[:49], POISON, *PROMPT], PROMPT[:5], PROMPT]
    in_prompt, in_output, innocent = poisoned.generate(prompts, [GREEDY, drawn, GREEDY])
    assert (in_prompt.outputs[0].token_ids, in_prompt.outputs[0].finish_reason) == ([], "error")
    assert [output.finish_reason for output in in_output.outputs] == ["error"] * 2
    assert (innocent.outputs[0].token_ids, innocent.num_cached_tokens) == (EXPECTED, 0)
    assert "Prompt 1 failed: the model computed NaN" in caplog.text
    assert_works(poisoned)


@either_way
def test_a_step_that_fails_with_the_cache_in_its_hands_is_recovered_from(
    llm, monkeypatch, run_ahead
):
    reschedule(llm, run_ahead=run_ahead)
    compiled = llm._engine.runner.compiled
    forward = compiled["forward", 1]

    def fail(*arguments):
        monkeypatch.undo()
        forward(*arguments)
        raise MemoryError("no room")

    monkeypatch.setitem(compiled, ("forward", 1), fail)
    with pytest.raises(JaxllmError, match="a step failed: no room"):
        llm.generate(PROMPT, GREEDY)
    assert_works(llm)


def test_an_error_in_handling_one_requests_token_fails_it_alone(llm, monkeypatch):
    """In the step in which its neighbours end."""
    flush = Detokenizer.flush
    monkeypatch.setattr(Detokenizer, "flush", lambda self: 1 / 0 if self._stops else flush(self))
    doomed = dataclasses.replace(GREEDY, stop="never said")
    results = llm.generate([PROMPT[:9]] * 3, [GREEDY, doomed, GREEDY])
    assert [r.outputs[0].finish_reason for r in results] == ["length", "error", "length"]
    assert_works(llm)


def test_a_request_that_is_dropped_after_one_sample_has_ended_counts_as_aborted(llm):
    engine, before = llm._engine, llm._engine.stats.ended.copy()
    request = engine.requests.create(PROMPT, SamplingParams(n=8, seed=0, logit_bias={1: 6}))
    engine.add(request)
    while not request.finish_reason:
        engine.launch()
        engine.collect()
    engine.abort(request)
    assert engine.stats.ended - before == {"abort": 1}


@either_way
@pytest.mark.parametrize("moment", ["launch", "wait"])
def test_ctrl_c_leaves_the_engine_usable(llm, monkeypatch, run_ahead, moment):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    reschedule(llm, run_ahead=run_ahead)
    runner, finished = llm._engine.runner, []
    forward = runner.compiled["forward", 1]

    def interrupted(*arguments):
        outputs = forward(*arguments) if moment == "launch" else None
        signal.raise_signal(signal.SIGINT)
        finished.append(moment)
        return outputs

    with monkeypatch.context() as patch:
        if moment == "launch":
            patch.setitem(runner.compiled, ("forward", 1), interrupted)
        else:
            patch.setattr(PendingStep, "wait", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([PROMPT], GREEDY)
    assert "wait" not in finished, "the step's end is not waited for"
    assert_works(llm)
