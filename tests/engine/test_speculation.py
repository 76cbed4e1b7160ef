"""Draft tokens change the number of steps, and no bit of any result."""

import pytest

from jaxllm import LLM, JaxllmError, SamplingParams, StructuredOutputsParams
from jaxllm.scheduler.speculation import Speculation
from jaxllm.spec_decode.ngram import NgramProposer
from tests import families, tiny
from tests.helpers import assert_empty, reschedule

PROMPTS = [tiny.TOKENS[:21], tiny.TOKENS[30:33], tiny.TOKENS[40:56]]
SETTINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.9, "top_p": 0.8, "n": 2},
    "penalized": {"temperature": 0.5, "repetition_penalty": 1.2, "frequency_penalty": 0.4},
    "detailed": {"logprobs": 3, "prompt_logprobs": 1, "presence_penalty": 1, "min_tokens": 20},
    "stopped": {"stop_token_ids": list(range(2, 300, 20)), "stop": ["bc"]},
}


def outputs(llm, prompts, params):
    results = llm.generate(prompts, params)
    assert_empty(llm._engine.scheduler)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def draft_from(monkeypatch, prompts, results):
    """Has the lookup know the answers, with every seventh token wrong."""
    pairs = zip(prompts, results, strict=True)
    answers = [prompt + output.token_ids for prompt, (own, _) in pairs for output in own]

    def draft(_, tokens, known, skipped, most):
        answer = next((a for a in answers if a[:known] == tokens[:known]), [])
        spoilt = [token ^ (at % 7 == 0) for at, token in enumerate([*answer, 5, 6, 7])]
        return spoilt[known + skipped :][:most]

    monkeypatch.setattr(NgramProposer, "propose", draft)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "load", [{}, {"run_ahead": False, "seqs": 1}, {"blocks": 6, "swap": 9}, {"budget": 8}], ids=str
)
def test_right_and_wrong_drafts_give_the_plain_results(llm, monkeypatch, settings, load):
    params = SamplingParams(seed=3, max_tokens=45, **SETTINGS[settings])
    reschedule(llm, speculation=Speculation())
    plain = outputs(llm, PROMPTS, params)
    draft_from(monkeypatch, PROMPTS, plain)
    scheduler = reschedule(llm, speculation=Speculation(8, 64), **load)
    assert outputs(llm, PROMPTS, params) == plain
    assert 0 < scheduler.speculation.num_accepted < scheduler.speculation.num_drafted


def test_drafts_in_a_step_whose_last_layer_skips_tokens(checkpoint, monkeypatch):
    llm = LLM(checkpoint, max_num_seqs=16, max_num_batched_tokens=128)
    params = SamplingParams(seed=3, max_tokens=45, n=5)
    reschedule(llm, speculation=Speculation())
    plain = outputs(llm, PROMPTS, params)
    draft_from(monkeypatch, PROMPTS, plain)
    reschedule(llm, speculation=Speculation(8, 512))
    assert outputs(llm, PROMPTS, params) == plain


def test_by_default_repeated_text_takes_few_steps(llm):
    params = SamplingParams(max_tokens=100, logit_bias={7: 100})
    steps = sum(llm._engine.stats.step_tokens.counts)
    assert llm.generate([5, 6], params)[0].outputs[0].token_ids == [7] * 100
    assert sum(llm._engine.stats.step_tokens.counts) - steps < 20
    again = llm.generate([5, 6, *[7] * 80], SamplingParams(max_tokens=1))[0]
    assert again.num_cached_tokens == 80


@pytest.mark.parametrize(
    "settings",
    [
        {"use_beam_search": True, "n": 2, "logit_bias": {7: 100}},
        {"structured_outputs": StructuredOutputsParams(regex="x{30}")},
    ],
    ids=["beams", "grammar"],
)
def test_what_depends_on_the_host_is_not_drafted(llm, settings):
    llm.generate([7] * 20, SamplingParams(max_tokens=20, **settings))
    assert llm._engine.scheduler.speculation.num_drafted == 0


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("flan-t5", "cpu"),
        *(pytest.param("llama", b, marks=pytest.mark.slow) for b in ("xla", "metal")),
    ],
)
def test_other_models_and_backends_give_transformers_tokens(tmp_path, monkeypatch, name, backend):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 144 if "t5" in name else 4}
    llm = LLM(
        families.write_checkpoint(tmp_path, name), backend=backend, speculative_tokens=3, **sizes
    )
    expected, prompt = families.recorded(name)["greedy"][1], families.PROMPTS[1]
    first = len(prompt) + ("t5" in name)

    def draft(_, tokens, known, skipped, most):
        spoilt = [token ^ (at % 7 == 0) for at, token in enumerate(expected)]
        return spoilt[known + skipped - first :][:most]

    monkeypatch.setattr(NgramProposer, "propose", draft)
    params = SamplingParams(temperature=0, max_tokens=len(expected), ignore_eos=True)
    assert llm.generate(prompt, params)[0].outputs[0].token_ids == expected
    assert llm._engine.scheduler.speculation.num_accepted > len(expected) / 2


@pytest.mark.slow_cases("*", but=["qwen3_5_text-cpu"])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text", "nemotron_h"])
def test_a_recurrent_model_undoes_rejected_drafts(tmp_path, monkeypatch, name, backend):
    folder = families.write_checkpoint(tmp_path, name)
    llm = LLM(
        folder, backend=backend, max_num_seqs=4, max_num_batched_tokens=16, speculative_tokens=8
    )
    params = SamplingParams(temperature=0, max_tokens=45, ignore_eos=True)
    reschedule(llm, speculation=Speculation())
    plain = outputs(llm, PROMPTS, params)
    draft_from(monkeypatch, PROMPTS, plain)
    scheduler = reschedule(llm, speculation=Speculation(8, 16))
    drafted = outputs(llm, PROMPTS, params)
    assert [own[0].token_ids for own, _ in drafted] == [own[0].token_ids for own, _ in plain]
    assert drafted == plain or backend != "cpu"
    assert 0 < scheduler.speculation.num_accepted < scheduler.speculation.num_drafted
    (next_turn,) = llm.generate(PROMPTS[0] + plain[0][0][0].token_ids, params)
    assert next_turn.num_cached_tokens >= 48


@pytest.mark.parametrize("count", [-1, 65, 1.5])
def test_a_count_out_of_range_is_refused(checkpoint, count):
    with pytest.raises(JaxllmError, match=r"--speculative-tokens is .*; it must be from 0 to 64"):
        LLM(checkpoint, speculative_tokens=count)
