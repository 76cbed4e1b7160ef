"""The engine on the `metal` backend, on the CPU, with every index checked to be in range."""

import dataclasses
import functools
import logging

import jax
import numpy as np
import pytest
from jax.experimental import checkify

import jaxllm
from jaxllm.metal_plugin import tasks
from jaxllm.metal_plugin.plugins import STAND_IN
from jaxllm.ops.metal import memory, passes
from jaxllm.ops.metal import select as apple
from jaxllm.runner import runner
from tests import families, pooling, tiny, vision
from tests.engine.test_llm import GREEDY, PARAMS, PROMPTS, tokens_of
from tests.helpers import all_logits, padded, reschedule
from tests.models import test_pooling, test_vision
from tests.models.test_families import every_family, expected_logits

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64}

metal_families = functools.partial(every_family, names=families.WITHOUT_LOOPS)


@pytest.fixture
def compiled(monkeypatch):
    """The keys of the programs that have been asked for. Each is compiled when it is first run."""
    keys = []

    def checked(program):
        call = jax.jit(checkify.checkify(program.function, checkify.index_checks))

        def run(*arguments):
            error, results = call(*arguments)
            error.throw()
            return results

        return run

    def compile_lazily(_, programs):
        keys.extend(programs)
        return {key: checked(program) for key, program in programs.items()}

    monkeypatch.setattr(runner.Programs, "compile", compile_lazily)
    monkeypatch.setattr(runner.Runner, "warm_up", lambda _: None)
    return keys


@pytest.fixture(autouse=True)
def _no_self_check(monkeypatch):
    monkeypatch.setattr(apple, "_find_fault", lambda *_: None)


@pytest.mark.parametrize("name", metal_families(["gemma2", "bloom", "qwen3_moe", "lfm2", "t5"]))
def test_a_family_gives_the_tokens_of_transformers(tmp_path, compiled, name):
    folder = families.write_checkpoint(tmp_path, name)
    budget = 132 if "t5" in name else 32
    llm = jaxllm.LLM(folder, backend="metal", max_num_seqs=3, max_num_batched_tokens=budget)
    assert tokens_of(llm.generate(families.PROMPTS, GREEDY)) == families.recorded(name)["greedy"]


@pytest.mark.slow_cases("*", but=["mpnet"])
@pytest.mark.parametrize("name", pooling.EMBEDDERS)
def test_a_model_embeds_as_sentence_transformers_does(tmp_path, compiled, name):
    llm = test_pooling.start(tmp_path, name, backend="metal")
    vectors = test_pooling.vectors(llm, test_pooling.TEXTS)
    np.testing.assert_allclose(vectors, test_pooling.expected(name, "plain"), atol=2e-5, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "mistral3"])
def test_a_vision_model_gives_the_tokens_of_transformers(tmp_path, compiled, name):
    llm = jaxllm.LLM(vision.write_checkpoint(tmp_path, name), backend="metal", **SMALL)
    test_vision.assert_right(llm.chat(vision.CHATS, test_vision.GREEDY), name)


def test_a_model_with_the_delta_rule_is_refused_or_left_to_the_cpu(tmp_path, monkeypatch, caplog):
    folder = families.write_checkpoint(tmp_path, "qwen3_5")
    with pytest.raises(jaxllm.JaxllmError, match=r"metal is unavailable.*gated delta rule"):
        jaxllm.load(folder, backend="metal")
    monkeypatch.setattr(apple, "expected_plugin", lambda name: STAND_IN)
    assert jaxllm.load(folder)[0].backend.name == "cpu"
    assert "(the gated delta rule) needs loops inside a step. It runs on the CPU" in caplog.text


@pytest.mark.parametrize("name", metal_families(["t5", "mixtral"]))
def test_ones_own_loop_gives_the_logits_of_transformers(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), backend="metal")
    logits = all_logits(model, params, families.tokens(name), step=142 if "t5" in name else 90)
    np.testing.assert_allclose(logits[families.positions(name)], expected_logits(name), atol=2e-4)


@pytest.mark.new_jax
@pytest.mark.parametrize("name", metal_families(["mixtral"]))
def test_generate_runs_on_a_plugin_that_has_loops(tmp_path, monkeypatch, name):
    monkeypatch.setenv("JAXLLM_METAL_PLUGIN", "jax-graft")
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), backend="metal")
    out = jaxllm.generate(model, params, *padded(families.PROMPTS), max_tokens=24, stop_ids=())
    assert out.tokens.tolist() == families.recorded(name)["greedy"]


def test_steps_in_many_passes_under_load_give_what_the_cpu_kernels_give(
    checkpoint, monkeypatch, request
):
    detailed = dataclasses.replace(PARAMS[1], n=2, frequency_penalty=0.5, prompt_logprobs=2)
    beams = jaxllm.SamplingParams(use_beam_search=True, n=2, max_tokens=6)
    work = [*PROMPTS, PROMPTS[5], PROMPTS[4]], [*PARAMS, detailed, beams]
    expected = jaxllm.LLM(checkpoint, backend="cpu", **SMALL).generate(*work)
    request.getfixturevalue("compiled")
    monkeypatch.setattr(passes, "MOST_TASKS", {tasks.NARROW: 1, tasks.WIDE: 1})
    llm = jaxllm.LLM(checkpoint, backend="metal", swap_space=0.01, num_blocks=22, **SMALL)
    scheduler = reschedule(llm, swap=60)
    results = llm.generate(*work)
    assert scheduler.num_swap_outs
    for own, right in zip(results, expected, strict=True):
        assert [o.token_ids for o in own.outputs] == [o.token_ids for o in right.outputs]
    for own, right in zip(
        results[6].prompt_logprobs[1:], expected[6].prompt_logprobs[1:], strict=True
    ):
        assert {t: p.logprob for t, p in own.items()} == pytest.approx(
            {t: p.logprob for t, p in right.items()}, abs=1e-4
        )


def test_the_pool_doubles_as_needed_and_shrinks_again_and_only_growth_compiles(
    checkpoint, monkeypatch, compiled, caplog
):
    caplog.set_level(logging.INFO, "jaxllm")
    monkeypatch.setattr(memory, "FIRST_TOKENS", 64)
    llm = jaxllm.LLM(checkpoint, backend="metal", max_num_seqs=1, max_num_batched_tokens=32)
    expected = families.recorded("llama")["greedy"]

    def serve(index):
        before = len(compiled)
        assert tokens_of(llm.generate(families.PROMPTS[index], GREEDY)) == [expected[index]]
        state = llm._engine.runner.state
        assert state.tables[0].max() < state.cache.num_blocks
        return state.cache.num_blocks - 1, len(compiled) > before

    # They need 2 blocks, 5 (the last only in mid-answer) and 10.
    assert [serve(2), serve(0), serve(1)] == [(4, False), (8, True), (16, True)]
    assert [serve(2), serve(2), serve(1)] == [(16, False), (4, False), (16, False)]
    assert "The cache grows: a pool now has 16 blocks" in caplog.text


def test_a_pool_shrinks_only_to_sizes_that_it_has_had(checkpoint, monkeypatch, compiled):
    monkeypatch.setattr(memory, "FIRST_TOKENS", 16)
    llm = jaxllm.LLM(checkpoint, backend="metal", max_num_seqs=2, max_num_batched_tokens=256)
    once = dataclasses.replace(GREEDY, max_tokens=1)
    llm.generate([list(range(1, 129)), list(range(2, 130))], once)  # from 1 block to 16
    before = len(compiled)
    for _ in range(2):
        llm.generate([3] * 20, once)
    assert (llm._engine.scheduler.cache.pools[0].extent, len(compiled)) == (4, before)


@pytest.mark.new_jax
def test_where_donation_is_in_place_serving_compiles_nothing(checkpoint, monkeypatch):
    monkeypatch.setenv("JAXLLM_METAL_PLUGIN", "jax-graft")
    llm = jaxllm.LLM(checkpoint, backend="metal", max_num_seqs=3, max_num_batched_tokens=32)
    layers = llm._engine.runner.state.cache.layers
    addresses = [layer.unsafe_buffer_pointer() for layer in layers]
    monkeypatch.setattr(runner.Programs, "compile", None)
    assert tokens_of(llm.generate(families.PROMPTS, GREEDY)) == families.recorded("llama")["greedy"]
    assert [x.unsafe_buffer_pointer() for x in llm._engine.runner.state.cache.layers] == addresses


@pytest.mark.parametrize(
    ("plugin", "asked", "expected"),
    [
        ("jax-metal", "auto", "float16"),
        ("jax-metal", "bfloat16", "bfloat16"),
        ("jax-mps", "auto", "bfloat16"),
    ],
)
def test_float16_stands_in_for_an_unconfirmed_bfloat16(
    tmp_path, monkeypatch, plugin, asked, expected
):
    monkeypatch.setenv("JAXLLM_METAL_PLUGIN", plugin)
    folder = tiny.write_checkpoint(tmp_path, tiny.BASE | {"torch_dtype": "bfloat16"})
    model, params, _ = jaxllm.load(folder, backend="metal", dtype=asked)
    assert model.dtype == params["norm"]["weight"].dtype == expected

    monkeypatch.setattr(apple, "_find_fault", lambda *_: "it is broken")
    tried = apple.expected_plugin("metal")
    monkeypatch.setattr(apple, "expected_plugin", lambda name: tried)  # as "auto" does on a Mac
    model = jaxllm.load(folder, dtype=asked)[0]
    assert (model.backend.name, model.dtype) == ("cpu", "bfloat16")
