"""On the cpu backend, a request gives the same bits whatever else is going on."""

import random

import pytest

from jaxllm import LLM, SamplingParams
from tests import tiny
from tests.helpers import assert_empty, reschedule

# Several share a prefix, one is whole blocks, and one is longer than an attention span.
PROMPTS = [tiny.TOKENS[a:b] for a, b in [(0, 50), (0, 64), (0, 290), (7, 8), (9, 42), (100, 220)]]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"temperature": 0, "logprobs": 5, "repetition_penalty": 1.3, "repeat_last_n": 20},
    {"n": 3, "logprobs": 2, "min_p": 0.05, "frequency_penalty": 0.37, "presence_penalty": 0.3},
    {"n": 2, "best_of": 4, "logit_bias": {5: 2.7, 1: 4}, "min_tokens": 9, "prompt_logprobs": 3},
    {"use_beam_search": True, "n": 2, "best_of": 3, "logprobs": 1, "repetition_penalty": 1.1},
    {"stop_token_ids": list(range(2, 300, 30)), "stop": ["a", "bc"], "logprobs": 0},
]
WORK = [
    (PROMPTS[seed % len(PROMPTS)], SamplingParams(seed=seed, max_tokens=40 - seed, **settings))
    for seed, settings in enumerate(SETTINGS * 3)
]


def run(llm, order):
    results = llm.generate([WORK[i][0] for i in order], [WORK[i][1] for i in order])
    assert_empty(llm._engine.scheduler)
    return dict(zip(order, results, strict=True))


def assert_same(results, alone):
    for index, result in results.items():
        assert result.outputs == alone[index].outputs
        assert result.prompt_logprobs == alone[index].prompt_logprobs


@pytest.fixture(scope="module")
def alone(_engine):
    reschedule(_engine, caching=False)
    return {index: run(_engine, [index])[index] for index in range(len(WORK))}


@pytest.fixture(params=[False, True], ids=["in step", "running ahead"])
def check(request, llm, alone):
    def check(seed=0, **load):
        scheduler = reschedule(llm, run_ahead=request.param, **load)
        assert_same(run(llm, random.Random(seed).sample(range(len(WORK)), len(WORK))), alone)
        return scheduler

    return check


@pytest.mark.slow_cases("in step-*", "*-1", but=["*-16"])
@pytest.mark.parametrize("seqs", [1, 2, 5, 16])
def test_in_any_batch(check, seqs):
    check(seqs, seqs=seqs, caching=False)


@pytest.mark.slow_cases("in step-*")
@pytest.mark.parametrize("budget", [1, 13, 32])
def test_at_any_chunk_size(check, budget):
    check(budget, budget=budget, caching=budget == 1)


def test_in_steps_so_large_that_the_last_layer_skips_tokens(checkpoint, alone):
    llm = LLM(checkpoint, max_num_seqs=16, max_num_batched_tokens=200)
    assert_same(run(llm, range(len(WORK))), alone)


@pytest.mark.slow_cases("in step-*")
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_with_any_number_of_threads(check, kernels, threads):
    kernels.configure(kernels.isa, threads)
    check()


def test_after_a_prefix_hit(check, llm, alone):
    check()
    results = run(llm, range(len(WORK)))
    assert [results[index].num_cached_tokens for index in range(6)] == [48, 48, 288, 0, 0, 112]
    assert_same(results, alone)


@pytest.mark.slow_cases("in step-False", "running ahead-True")
@pytest.mark.parametrize("caching", [False, True])
def test_after_a_preemption(check, caching):
    scheduler = check(blocks=21, caching=caching)
    assert scheduler.num_preemptions > scheduler.num_swap_outs == 0


@pytest.mark.slow_cases("in step-True", "running ahead-False")
@pytest.mark.parametrize("caching", [False, True])
def test_after_a_swap(check, caching):
    scheduler = check(blocks=21, swap=200, caching=caching)
    assert scheduler.num_swap_outs > 10


def test_when_the_swap_space_is_full(check):
    scheduler = check(blocks=21, swap=6)
    assert scheduler.num_preemptions > scheduler.num_swap_outs > 0
