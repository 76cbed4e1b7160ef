import dataclasses
import functools
import os
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.ops.xla import XlaBackend
from tests import tiny
from tests.fixtures import cases
from tests.helpers import reschedule

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
SMALL = {"max_num_seqs": 16, "max_num_batched_tokens": 16}
# Several share a prefix, one is whole blocks, and one is longer than an attention span.
PROMPTS = [tiny.TOKENS[a:b] for a, b in [(0, 50), (0, 64), (0, 290), (7, 8), (9, 42), (100, 220)]]
PARAMS = [
    dataclasses.replace(GREEDY, temperature=t, top_k=k, top_p=p, seed=seed, max_tokens=40 - seed)
    for seed, (t, k, p) in enumerate([(0, 0, 1), (1, 0, 1), (0.7, 20, 0.9)] * 2)
]


@pytest.fixture(scope="module")
def start(checkpoint):
    @functools.cache
    def start(**options):
        with pytest.MonkeyPatch.context() as patch:  # fewer programs to compile
            patch.setattr(XlaBackend, "buckets", lambda _, largest: sorted({1, largest}))
            return LLM(checkpoint, **options)

    return start


@pytest.fixture(scope="module", params=["cpu", "xla"])
def backend(request):
    return request.param


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


@pytest.mark.slow
def test_xla_under_load_gives_the_tokens_of_cpu_and_of_transformers(start, llm):
    penalised = dataclasses.replace(PARAMS[1], n=2, frequency_penalty=0.5, logit_bias={7: 3})
    prompts, params = [*PROMPTS, PROMPTS[0]], [*PARAMS, penalised]
    expected = tokens_of(llm.generate(prompts, params))
    assert expected[0][:24] == cases.recorded("tiny")["llama"]
    xla = start(backend="xla", block_size=8, swap_space=0.01, **SMALL)
    for load in ({}, {"blocks": 42, "budget": 13, "run_ahead": False}, {"blocks": 42, "swap": 60}):
        scheduler = reschedule(xla, **load)
        assert tokens_of(xla.generate(prompts, params)) == expected
        assert (scheduler.num_preemptions > 0) == bool(load)


@pytest.mark.slow_cases("xla")
def test_every_program_updates_the_cache_in_place(start, backend):
    options = {"num_blocks": 20_000, "max_num_batched_tokens": 4, "swap_space": 0.01}
    llm = start(backend=backend, dtype="bfloat16", **options)
    runner = llm._engine.runner
    layers = runner.state.cache.layers
    for (name, _), program in runner.compiled.items():
        memory = program.memory_analysis()
        assert memory.temp_size_in_bytes < layers[0].nbytes / 10
        if name in ("forward", "copy_blocks", "write_blocks"):
            assert memory.alias_size_in_bytes >= sum(layer.nbytes for layer in layers)
    addresses = [layer.unsafe_buffer_pointer() for layer in layers]
    llm.generate(PROMPTS[0], GREEDY)
    assert layers[0].is_deleted()
    assert [layer.unsafe_buffer_pointer() for layer in runner.state.cache.layers] == addresses


@pytest.mark.interpreted
def test_the_interpreted_gpu_kernels_give_the_tokens_of_transformers(start, llm):
    expected, llm = tokens_of(llm.generate(PROMPTS, PARAMS)), start(backend="pallas-interpret")
    assert llm._engine.runner.state.cache.backend.name == "pallas-interpret"
    assert expected[0][:24] == cases.recorded("tiny")["llama"]
    assert tokens_of(llm.generate(PROMPTS, PARAMS)) == expected


@pytest.mark.slow_cases("fp8_e5m2")
@pytest.mark.parametrize("kv_cache_dtype", ["fp8_e5m2", "fp8_e4m3"])
def test_an_8_bit_cache_is_a_quarter_the_size_and_rounds_alike_everywhere(start, kv_cache_dtype):
    options = {"num_blocks": 8, "max_num_batched_tokens": 1}
    exact, cpu, xla = (
        start(backend=backend, kv_cache_dtype=dtype, **options)
        for backend, dtype in (("cpu", "auto"), ("cpu", kv_cache_dtype), ("xla", kv_cache_dtype))
    )
    assert (
        4 * cpu._engine.runner.sizes.pools.block_bytes[0]
        == exact._engine.runner.sizes.pools.block_bytes[0]
    )
    exact, cpu, xla = (
        llm.generate(PROMPTS[0], dataclasses.replace(GREEDY, max_tokens=1))[0].outputs[0]
        for llm in (exact, cpu, xla)
    )
    assert cpu.cumulative_logprob == pytest.approx(xla.cumulative_logprob, abs=1e-3)
    assert 1e-3 < abs(cpu.cumulative_logprob - exact.cumulative_logprob) < 1


@pytest.mark.slow_cases("xla")
def test_nothing_compiles_after_start(checkpoint, backend):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    llm = LLM(
        checkpoint,
        backend=backend,
        max_num_batched_tokens=3,
        max_num_seqs=2,
        num_blocks=21,
        swap_space=0.01,
    )
    assert any("compile" in name for name in events), "the listener must be able to see one"
    events.clear()
    llm.generate(PROMPTS, PARAMS)
    llm.chat(cases.CHATS[0], SamplingParams(n=3, prompt_logprobs=2, repetition_penalty=1.2))
    llm.generate(PROMPTS[0], SamplingParams(use_beam_search=True, best_of=3))
    assert llm._engine.scheduler.num_swap_outs
    assert not events


def test_a_second_start_reads_its_programs_from_disk(checkpoint, monkeypatch):
    before = dict(jax.config.values)
    LLM(checkpoint, max_num_batched_tokens=3)
    folder = Path(os.environ["JAXLLM_CACHE_DIR"])
    stored = set(folder.iterdir())
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("it compiled"))
    LLM(checkpoint, max_num_batched_tokens=3)
    assert set(folder.iterdir()) == stored
    assert jax.config.values == before


def test_seeds_fix_the_draws_and_no_seed_does_not(llm):
    params = [
        SamplingParams(seed=s, ignore_eos=True) for s in (1, 1, 2**32 + 1, -2, -1, -1, None, None)
    ]
    runs = [tuple(result.outputs[0].token_ids) for result in llm.generate(["a"] * 8, params)]
    assert runs[0] == runs[1]
    assert len(set(runs)) == 7


def test_any_of_the_checkpoints_end_tokens_stops_and_its_defaults_apply(tmp_path):
    tokens = cases.recorded("tiny")["llama"]
    tiny.write_checkpoint(tmp_path)
    defaults = {"eos_token_id": [tokens[5]], "top_k": 1, "repetition_penalty": 1.7}
    tiny.write_json(tmp_path / "generation_config.json", defaults | {"max_new_tokens": 24})
    llm = LLM(tmp_path, **SMALL)
    params = [
        SamplingParams(repetition_penalty=1),
        SamplingParams(repetition_penalty=1, ignore_eos=True),
        SamplingParams(repetition_penalty=1, top_k=0, seed=0),
        SamplingParams(temperature=0, max_tokens=None, ignore_eos=True),
    ]
    stopped, ignored, free, greedy = (r.outputs[0] for r in llm.generate([PROMPTS[0]] * 4, params))
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[:6], "stop")
    assert (ignored.token_ids, ignored.finish_reason) == (tokens[:16], "length")
    assert free.token_ids[:6] != tokens[:6]
    assert greedy.token_ids == cases.recorded("tiny")["penalized"]


def test_output_is_cut_to_the_context_even_when_it_fills_the_pool(start):
    llm = start(num_blocks=2, max_num_batched_tokens=16)
    (result,) = llm.generate(np.array(tiny.TOKENS[:30]), GREEDY)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (2, "length")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["fine", [300]]), "token id 300"),
        (lambda llm: llm.generate([[1.5]]), "list of token ids"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "2 prompts came with 1"),
        (lambda llm: llm.chat(["hello"]), r"messages\[0\] must be an object"),
        (lambda llm: SamplingParams(temperature=float("nan")), "temperature is nan"),
        (lambda llm: SamplingParams(stop=[1]), "stop must be"),
        (lambda llm: SamplingParams(logit_bias={1: float("nan")}), "logit_bias must map"),
        (lambda llm: SamplingParams(stop_token_ids="a"), "stop_token_ids must be"),
        (lambda llm: LLM("unused", swap_space=-1), "--swap-space is -1"),
        (lambda llm: LLM("unused", dtype="int8"), "--dtype is 'int8'"),
        (lambda llm: LLM("unused", block_size=12), "multiple of 8"),
        (lambda llm: LLM("unused", max_num_seqs=0), "positive integer"),
    ],
)
def test_bad_arguments_are_named(llm, call, message):
    with pytest.raises(JaxllmError, match=message):
        call(llm)


def test_the_keywords_of_chat_shape_its_prompt(llm):
    def prompt(**keywords):
        (result,) = llm.chat(cases.turns("Q"), SamplingParams(max_tokens=1), **keywords)
        return llm._engine.requests.tokenizer.decode_all(result.prompt_token_ids)

    assert '{"name": "f", ' in prompt(tools=[{"type": "function", "function": {"name": "f"}}])
    assert prompt(add_generation_prompt=False) == "<s>[user] Q</s>"
    assert (
        prompt(continue_final_message=True, chat_template_kwargs={"bos_token": "!"}) == "![user] Q"
    )


def test_an_engine_does_not_keep_an_interceptor_that_it_was_started_under(llm, checkpoint):
    def silence(method, arguments, keywords, context):
        result = method(*arguments, **keywords)
        return result * 0 if context.method_name == "logits" else result

    with nn.intercept_methods(silence):
        own = LLM(checkpoint, max_num_seqs=16, max_num_batched_tokens=64, swap_space=0.01)
    greedy = SamplingParams(temperature=0, max_tokens=4)
    assert own.generate("Hi", greedy)[0].outputs == llm.generate("Hi", greedy)[0].outputs
