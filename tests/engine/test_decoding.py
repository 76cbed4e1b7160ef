"""Each sampling setting, against transformers or a float64 sampler over the model's logits."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

import jaxllm
from jaxllm import SamplingParams
from tests import tiny
from tests.fixtures import cases
from tests.helpers import all_logits, assert_beams, assert_empty, beam_searches, load, reschedule

PROMPT = tiny.TOKENS[:50]
GREEDY = cases.recorded("tiny")["llama"]
with np.load(cases.FOLDER / "tiny_logits.npz") as recorded:
    LOGITS = dict(zip(tiny.POSITIONS, recorded["llama"].astype(float), strict=True))


def greedy(llm, prompt=PROMPT, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 24} | settings)
    return llm.generate(prompt, params)[0].outputs[0]


def exact(logits, prompt, output=(), **settings):
    """The next token's distribution, by the textbook."""
    logits, window = logits.astype(float), settings.get("repeat_last_n", 10**6)
    for token, bias in settings.get("logit_bias", {}).items():
        logits[token] += bias
    for token in set([*prompt, *output][::-1][:window]):
        factor = settings.get("repetition_penalty", 1)
        logits[token] *= 1 / factor if logits[token] > 0 else factor
    for token, count in Counter(output[::-1][:window]).items():
        logits[token] -= settings.get("presence_penalty", 0)
        logits[token] -= settings.get("frequency_penalty", 0) * count
    if len(output) < settings.get("min_tokens", 0):
        logits[[1, *settings.get("stop_token_ids", ())]] = -np.inf
    probs = softmax(logits / settings.get("temperature", 1))
    probs[probs < settings.get("min_p", 0) * probs.max()] = 0
    order = np.argsort(-probs)
    probs[order[settings.get("top_k", len(probs)) :]] = 0
    before = np.cumsum(probs[order]) - probs[order]
    probs[order[before >= settings.get("top_p", 2) * probs.sum()]] = 0
    return probs / probs.sum()


def assert_follows(tokens, probs):
    counts, expected = np.bincount(tokens, minlength=len(probs)), len(tokens) * probs
    assert not counts[probs == 0].any()
    common, rare = expected >= 5, (expected < 5) & (probs > 0)
    cells = [(x[common], [x[rare].sum()] * bool(rare.any())) for x in (counts, expected)]
    assert common.sum() > 2
    assert chisquare(*map(np.concatenate, cells)).pvalue > 0.001


LIKELY = np.argsort(-LOGITS[70])[:3].tolist()
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 8},
    {"top_p": 0.7},
    {"min_p": 0.1, "temperature": 1.3},
    {"logit_bias": {LIKELY[0]: -100, LIKELY[2]: 0.8, 4: 2.5}},
    {"repetition_penalty": 3},
    {"repetition_penalty": 0.4, "repeat_last_n": 9},
    {"min_tokens": 1, "stop_token_ids": LIKELY},
    {"temperature": 1.4, "min_p": 0.02, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.5},
]


@pytest.mark.slow_cases("*", but=["logit_bias", "min_tokens*", "temperature+*"])
@pytest.mark.parametrize("settings", FILTERS, ids=lambda settings: "+".join(settings))
def test_draws_follow_the_exact_distribution(llm, settings):
    """Over seeds, and over the samples of each."""
    prompt = tiny.TOKENS[:71]
    params = [SamplingParams(max_tokens=1, n=100, seed=seed, **settings) for seed in range(30)]
    tokens = [o.token_ids[0] for r in llm.generate([prompt] * 30, params) for o in r.outputs]
    assert_follows(tokens, exact(LOGITS[70], prompt, **settings))


@pytest.fixture(scope="module")
def logits_after(checkpoint):
    model, params = load(checkpoint, "xla")
    return lambda tokens: all_logits(model, params, tokens, step=len(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_draws_after_a_repeated_token_follow_the_exact_distribution(llm, logits_after, name):
    settings = {name: 1.5, "logit_bias": {9: 9}}
    params = [SamplingParams(max_tokens=3, n=128, seed=seed, **settings) for seed in range(30)]
    outputs = [o.token_ids for r in llm.generate([[5]] * 30, params) for o in r.outputs]
    tokens = [output[2] for output in outputs if output[:2] == [9, 9]]
    assert_follows(tokens, exact(logits_after([5, 9, 9])[-1], [5], [9, 9], **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"presence_penalty": -0.9, "frequency_penalty": 0.3},
        {"frequency_penalty": -2, "repetition_penalty": 2.5, "repeat_last_n": 7},
    ],
)
def test_greedy_takes_the_best_token_after_the_penalties(llm, logits_after, settings):
    tokens = greedy(llm, max_tokens=60, ignore_eos=True, **settings).token_ids
    logits = logits_after(PROMPT + tokens)[len(PROMPT) - 1 :]
    assert tokens == [exact(logits[i], PROMPT, tokens[:i], **settings).argmax() for i in range(60)]
    assert tokens != greedy(llm, max_tokens=60, ignore_eos=True).token_ids


def test_a_repetition_penalty_gives_the_tokens_of_transformers_unless_it_sees_nothing(llm):
    assert greedy(llm, repetition_penalty=1.7).token_ids == cases.recorded("tiny")["penalized"]
    assert greedy(llm, repetition_penalty=1.7, repeat_last_n=0).token_ids == GREEDY


@pytest.mark.slow_cases("load2")
@pytest.mark.parametrize("load", [{}, {"run_ahead": False}, {"blocks": 5, "seqs": 2}])
def test_beams_equal_transformers_among_ordinary_requests(llm, load):
    prompts, searches = beam_searches(cases.BEAM_PROMPTS, stop_token_ids=cases.BEAM_STOPS)
    scheduler = reschedule(llm, **load)
    ordinary = SamplingParams(temperature=0, max_tokens=24)
    first, *results = llm.generate([PROMPT, *prompts], [ordinary, *searches])
    assert_beams(results, cases.recorded("tiny")["beams"], searches)
    assert first.outputs[0].token_ids == GREEDY
    assert_empty(scheduler)


def test_beams_that_are_preempted_after_they_have_reported_give_the_same_result(checkpoint):
    llm = jaxllm.LLM(
        checkpoint, max_model_len=64, block_size=8, max_num_seqs=16, max_num_batched_tokens=64
    )
    prompt = list(range(45, 62))
    params = SamplingParams(use_beam_search=True, n=4, max_tokens=30)
    (expected,) = llm.generate(prompt, params)
    for blocks in range(8, 14):
        scheduler = reschedule(llm, blocks=blocks, seqs=4)
        assert llm.generate(prompt, params)[0].outputs == expected.outputs
        assert_empty(scheduler)


def test_a_beams_penalties_leave_the_prompts_logprobs_alone(llm):
    search = {"use_beam_search": True, "repetition_penalty": 2, "logit_bias": {17: 50}}
    plain, searched = llm.generate(
        [PROMPT] * 2, [SamplingParams(prompt_logprobs=3, **settings) for settings in ({}, search)]
    )
    assert searched.prompt_logprobs == plain.prompt_logprobs


def test_a_stop_string_ends_a_beam(llm):
    search = {"use_beam_search": True, "n": 4, "length_penalty": 0}
    free = greedy(llm, **search)
    stopped = greedy(llm, stop=(stop := next(c for c in free.text[3:] if c.isascii())), **search)
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", stop)
    assert stop not in stopped.text
    assert len(stopped.token_ids) < len(free.token_ids)


@pytest.mark.parametrize("settings", [{"seed": 0}, {"use_beam_search": True}])
def test_samples_and_beams_compute_and_hold_their_prompt_once(llm, settings):
    scheduler, stats = reschedule(llm, blocks=12 + 8, caching=False), llm._engine.stats
    before = stats.step_tokens.total
    params = SamplingParams(n=8, max_tokens=8, ignore_eos=True, **settings)
    (result,) = llm.generate(tiny.TOKENS[:200], params)
    assert len({tuple(output.token_ids) for output in result.outputs}) == 8
    assert scheduler.num_preemptions == 0
    assert stats.step_tokens.total - before < 200 + 8 * 8


def test_best_of_keeps_the_likeliest_of_the_same_samples(llm):
    one, all_five, best = llm.generate(
        [PROMPT] * 3, [SamplingParams(seed=3, n=n, best_of=m) for n, m in [(1, 1), (5, 5), (2, 5)]]
    )
    assert one.outputs[0] == all_five.outputs[0]
    ranked = sorted(all_five.outputs, key=lambda output: -output.cumulative_logprob)
    assert [(o.index, o.text) for o in best.outputs] == [(0, ranked[0].text), (1, ranked[1].text)]


def test_prompt_logprobs_equal_transformers_even_when_the_prompt_is_cached(llm):
    params = SamplingParams(max_tokens=0, prompt_logprobs=4)
    first, second = (llm.generate(tiny.TOKENS, params)[0] for _ in range(2))
    assert first == second
    assert (len(first.prompt_logprobs), first.prompt_logprobs[0]) == (300, None)
    assert (first.outputs[0].token_ids, first.outputs[0].finish_reason) == ([], "length")
    for position in tiny.POSITIONS[:-1]:
        assert_entries(first.prompt_logprobs[position + 1], tiny.TOKENS[position + 1], position, 4)
    assert len(llm.generate([7] * 512, params)[0].prompt_logprobs) == 512, "it may fill the context"


def test_logprobs_are_the_models_own_whatever_changed_the_draw(llm):
    settings = {"logit_bias": {17: 100}, "top_k": 1, "repetition_penalty": 2, "temperature": 0.5}
    output = greedy(llm, tiny.TOKENS[:71], logprobs=20, max_tokens=1, **settings)
    assert_entries(output.logprobs[0], 17, 70, 20)
    assert output.cumulative_logprob == output.logprobs[0][17].logprob
    assert greedy(llm, logprobs=1).cumulative_logprob == greedy(llm).cumulative_logprob


def assert_entries(entries, token, position, count):
    logprobs, order = log_softmax(LOGITS[position]), np.argsort(-LOGITS[position]).tolist()
    assert list(entries) == list(dict.fromkeys([token, *order[:count]]))
    for token, entry in entries.items():
        assert entry.logprob == pytest.approx(logprobs[token], abs=3e-4)
        assert entry.rank == order.index(token) + 1


def test_stop_tokens_end_an_output_that_ignores_eos_but_not_before_min_tokens(llm, checkpoint):
    decode, stops = jaxllm.load(checkpoint)[2].decode, {"stop_token_ids": [GREEDY[6]]}
    output = greedy(llm, ignore_eos=True, min_tokens=6, **stops)
    assert (output.token_ids, output.stop_reason) == (GREEDY[:7], GREEDY[6])
    assert output.text == decode(GREEDY[:6])
    assert greedy(llm, include_stop_str_in_output=True, **stops).text == decode(GREEDY[:7])
    assert greedy(llm, min_tokens=7, **stops).token_ids[6] != GREEDY[6]
    assert greedy(llm, min_tokens=3, logit_bias={1: 100}).token_ids == [*GREEDY[:3], 1]


def test_stop_strings_can_be_kept_and_wait_for_min_tokens(llm):
    only_a = {"logit_bias": {66: 100}, "stop": "aa"}
    assert (greedy(llm, **only_a).text, greedy(llm, **only_a).stop_reason) == ("", "aa")
    assert greedy(llm, include_stop_str_in_output=True, **only_a).text == "aa"
    late = greedy(llm, min_tokens=5, **only_a)
    assert (len(late.token_ids), late.text) == (6, "aaaa"), "it may begin among the first five"


def test_special_tokens_and_the_prompt_can_be_part_of_the_text(llm):
    only_start = {"logit_bias": {0: 100}, "max_tokens": 2}
    assert greedy(llm, "hi", echo=True, **only_start).text == "hi"
    assert greedy(llm, "hi", skip_special_tokens=False, **only_start).text == "<s><s>"
    assert greedy(llm, [0, 66], echo=True, skip_special_tokens=False, max_tokens=0).text == "<s>a"
