"""Speculative decoding with a draft model and with an MTP head."""

import json
from dataclasses import replace

import pytest

from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.ops.cpu import backend as cpu
from jaxllm.runner import drafting
from jaxllm.scheduler.speculation import Speculation
from tests import families, tiny
from tests.engine.test_speculation import PROMPTS, SETTINGS, outputs
from tests.helpers import reschedule

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16}
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(autouse=True)
def _always_confident(monkeypatch):
    """Random weights are sure of nothing. Nor are the drafts' weights rounded here."""
    monkeypatch.setattr(drafting, "LEAST_CONFIDENCE", 0)
    monkeypatch.setattr(drafting, "WORTH_A_TOKEN", 0)
    monkeypatch.setattr(cpu, "POLICY", replace(cpu.POLICY, draft_quantization=None, free_tokens=3))


def drafts_of(llm, monkeypatch):
    """Returns a list that gets the position and the drafts of each chunk that has any."""
    runner, seen = llm._engine.runner, []
    launch = runner.launch

    def recording(step):
        pending = launch(step)
        seen.extend((step.chunks[i].start, step.chunks[i].tokens[1:]) for i in step.drafted)
        return pending

    monkeypatch.setattr(runner, "launch", recording)
    return seen


@pytest.mark.slow_cases("*", but=["lfm2-cpu-1"])
@pytest.mark.parametrize(
    ("name", "backend", "devices"),
    [
        *((name, "cpu", 1) for name in ("llama", "lfm2", "gemma4_text", "nemotron_h")),
        *(("lfm2", backend, 1) for backend in ("xla", "metal")),
        ("qwen3_5_text", "cpu", 2),
    ],
)
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, name, backend, devices):
    """So its cache is right after chunks, drafts, prefix hits and swaps."""
    folder = families.write_checkpoint(tmp_path, name)
    options = {"backend": backend, "tensor_parallel_size": devices, "swap_space": 0.01}
    llm = LLM(folder, speculative_config={"model": str(folder)}, **options, **SIZES)
    for load in ({}, {"blocks": 11, "swap": 40}) if name in ("llama", "lfm2") else [{}]:
        speculation = reschedule(llm, **load).speculation
        for _ in range(2):
            results = llm.generate(families.PROMPTS, GREEDY)
            assert [r.outputs[0].token_ids for r in results] == families.recorded(name)["greedy"]
        assert results[1].num_cached_tokens or load
        assert speculation.num_accepted == speculation.num_drafted > 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "draft"), [("llama", "gemma2"), ("llama", "qwen3_5_text"), ("qwen3_5_text", "gpt2")]
)
def test_a_poor_draft_model_changes_no_bit(tmp_path, name, draft):
    folder, other = (families.write_checkpoint(tmp_path / own, own) for own in (name, draft))
    config = json.dumps({"model": str(other), "num_speculative_tokens": 3, "quantization": "int4"})
    llm = LLM(folder, speculative_config=config, **SIZES)
    for settings in SETTINGS.values():
        params = SamplingParams(seed=3, max_tokens=25, **settings)
        reschedule(llm, speculation=Speculation())
        plain = outputs(llm, PROMPTS, params)
        speculation = reschedule(llm).speculation
        assert outputs(llm, PROMPTS, params) == plain
        assert speculation.num_accepted < speculation.num_drafted


@pytest.mark.slow_cases("*", but=["deepseek_v3-1"])
@pytest.mark.parametrize(
    ("name", "devices"), [*((n, 1) for n in families.WITH_MTP), ("qwen3_next", 2)]
)
def test_an_mtp_heads_drafts_equal_those_of_transformers(tmp_path, monkeypatch, name, devices):
    folder, recorded = families.write_with_mtp(tmp_path, name), families.recorded(name)
    config = {"method": "mtp", "num_speculative_tokens": 3}
    llm = LLM(folder, speculative_config=config, tensor_parallel_size=devices, **SIZES)
    seen = drafts_of(llm, monkeypatch)
    (result,) = llm.generate(families.PROMPTS[0], GREEDY)
    assert result.outputs[0].token_ids == recorded["greedy"][0]
    assert len(seen) > 15
    for start, drafts in seen:
        assert drafts == recorded["drafts"][start - len(families.PROMPTS[0])][: len(drafts)]
    assert len(seen[0][1]) == 3


@pytest.mark.parametrize(("threshold", "most"), [("LEAST_CONFIDENCE", 1), ("WORTH_A_TOKEN", 2)])
def test_drafting_stops_when_the_draft_is_unsure(checkpoint, monkeypatch, threshold, most):
    llm = LLM(checkpoint, speculative_config={"model": str(checkpoint)}, **SIZES)
    monkeypatch.setattr(drafting, threshold, 1)
    seen = drafts_of(llm, monkeypatch)
    llm.generate(PROMPTS[0], GREEDY)
    assert max(len(drafts) for _, drafts in seen) == most


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle3"}, "has the method 'eagle3'; it must be ngram, draft_model or mtp"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "disable_logprobs": True}, "'disable_logprobs' is not supported"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "it must be from 1 to 64"),
        ({"method": "mtp", "num_speculative_tokens": "two"}, "Expected `int | null`"),
        ("{method: mtp}", "--speculative-config: Expecting property name"),
        ({"method": "deepseek_mtp"}, "none is supported in this model"),
    ],
)
def test_a_config_that_cannot_work_is_refused(checkpoint, config, message):
    with pytest.raises(JaxllmError, match=message):
        LLM(checkpoint, speculative_config=config)


def test_a_draft_that_does_not_fit_the_model_is_refused(checkpoint, tmp_path):
    tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "other"), "sentencepiece")
    with pytest.raises(JaxllmError, match="has another tokenizer than the model"):
        LLM(checkpoint, speculative_config={"model": str(tmp_path / "other")})
    folder = families.write_checkpoint(tmp_path / "bare", "glm4_moe_lite")
    with pytest.raises(JaxllmError, match=r"MTP head was asked for, has no tensor layers\.2\."):
        LLM(folder, speculative_config={"method": "mtp"})
