import dataclasses
import functools
import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.ops.xla import XlaBackend
from tests import tiny
from tests.fixtures import cases

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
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


@pytest.fixture(scope="module")
def plain(start, backend):
    """Each prompt alone, in one piece, with nothing cached."""
    llm = start(backend=backend, max_num_seqs=1, enable_prefix_caching=False)
    return [llm.generate(prompt, params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def assert_same(results, plain, backend):
    got, expected = ([result.outputs[0] for result in run] for run in (results, plain))
    assert [output.token_ids for output in got] == [output.token_ids for output in expected]
    if backend == "cpu":
        assert got == expected, "the cpu backend also gives the same logprobs, to the bit"


def test_a_plain_run_gives_the_tokens_of_transformers(plain):
    assert plain[0].outputs[0].token_ids[:24] == cases.recorded("tiny")["llama"]


def test_batched_runs_equal_plain_ones(start, backend, plain):
    llm = start(backend=backend, max_num_seqs=8, enable_prefix_caching=False)
    assert_same(llm.generate(PROMPTS, PARAMS), plain, backend)


def test_chunked_runs_equal_plain_ones(start, backend, plain):
    llm = start(backend=backend, max_num_batched_tokens=13, block_size=8)
    assert_same(llm.generate(PROMPTS, PARAMS), plain, backend)


def test_prefix_cached_runs_equal_plain_ones(start, backend, plain):
    llm = start(backend=backend, max_num_batched_tokens=13, block_size=8)
    llm.generate(PROMPTS, PARAMS)
    results = llm.generate(PROMPTS, PARAMS)
    assert [result.num_cached_tokens for result in results] == [48, 56, 288, 0, 32, 112]
    assert_same(results, plain, backend)


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_runs_equal_plain_ones(start, backend, plain, caching):
    options = {"num_blocks": 21, "max_num_batched_tokens": 64, "enable_prefix_caching": caching}
    llm = start(backend=backend, **options)
    assert_same(llm.generate(PROMPTS, PARAMS), plain, backend)
    assert llm._engine.scheduler.num_preemptions > 0
    assert llm._engine.scheduler.pool.num_available == 21


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_compiled_step_updates_the_cache_in_place(start, backend, dtype):
    llm = start(backend=backend, dtype=dtype, num_blocks=20_000, max_num_batched_tokens=4)
    runner = llm._engine.runner
    layers = runner.state.cache.layers
    for step in runner.forwards.values():
        memory = step.memory_analysis()
        assert memory.alias_size_in_bytes == sum(x.nbytes for x in jax.tree.leaves(runner.state))
        assert memory.temp_size_in_bytes < layers[0].nbytes / 10
    addresses = [layer.unsafe_buffer_pointer() for layer in layers]
    llm.generate(PROMPTS[0], GREEDY)
    assert layers[0].is_deleted()
    assert [layer.unsafe_buffer_pointer() for layer in runner.state.cache.layers] == addresses


@pytest.mark.interpreted
def test_the_interpreted_gpu_kernels_give_the_tokens_of_transformers(start):
    llm = start(backend="pallas-interpret")
    assert llm._engine.runner.state.cache.backend.name == "pallas-interpret"
    expected = start().generate(PROMPTS, PARAMS)
    assert expected[0].outputs[0].token_ids[:24] == cases.recorded("tiny")["llama"]
    assert_same(llm.generate(PROMPTS, PARAMS), expected, "pallas-interpret")


@pytest.mark.parametrize("kv_cache_dtype", ["fp8_e5m2", "fp8_e4m3"])
def test_an_8_bit_cache_is_a_quarter_the_size_and_rounds_alike_everywhere(start, kv_cache_dtype):
    options = {"num_blocks": 8, "max_num_batched_tokens": 1}
    exact, cpu, xla = (
        start(backend=backend, kv_cache_dtype=dtype, **options)
        for backend, dtype in (("cpu", "auto"), ("cpu", kv_cache_dtype), ("xla", kv_cache_dtype))
    )
    assert 4 * cpu._engine.runner.sizes.block_bytes == exact._engine.runner.sizes.block_bytes
    exact, cpu, xla = (
        llm.generate(PROMPTS[0], dataclasses.replace(GREEDY, max_tokens=1))[0].outputs[0]
        for llm in (exact, cpu, xla)
    )
    assert cpu.cumulative_logprob == pytest.approx(xla.cumulative_logprob, abs=1e-3)
    assert 1e-3 < abs(cpu.cumulative_logprob - exact.cumulative_logprob) < 1


def test_nothing_compiles_after_start(checkpoint, backend):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    llm = LLM(checkpoint, backend=backend, max_num_batched_tokens=7, max_num_seqs=3)
    assert any("compile" in name for name in events), "the listener must be able to see one"
    events.clear()
    llm.generate(PROMPTS, PARAMS)
    llm.chat(cases.CHATS[0])
    assert not events


def test_a_second_start_reads_its_programs_from_disk(checkpoint):
    before = dict(jax.config.values)
    LLM(checkpoint, max_num_batched_tokens=3)
    folder = Path(os.environ["JAXLLM_CACHE_DIR"])
    stored, events = set(folder.iterdir()), []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    LLM(checkpoint, max_num_batched_tokens=3)
    assert events.count("/jax/compilation_cache/cache_hits") >= 4
    assert set(folder.iterdir()) == stored
    assert jax.config.values == before


def test_seeds_fix_the_draws_and_no_seed_does_not(start):
    params = [
        SamplingParams(seed=s, ignore_eos=True) for s in (1, 1, 2**32 + 1, -2, -1, -1, None, None)
    ]
    runs = [tuple(result.outputs[0].token_ids) for result in start().generate(["a"] * 8, params)]
    assert runs[0] == runs[1]
    assert len(set(runs)) == 7


def test_any_of_the_checkpoints_end_tokens_stops_and_its_defaults_apply(tmp_path):
    tokens = cases.recorded("tiny")["llama"]
    tiny.write_checkpoint(tmp_path)
    tiny.write_json(tmp_path / "generation_config.json", {"eos_token_id": [tokens[5]], "top_k": 1})
    llm = LLM(tmp_path, max_num_batched_tokens=16)
    params = [SamplingParams(), SamplingParams(ignore_eos=True), SamplingParams(top_k=0, seed=0)]
    stopped, ignored, free = (r.outputs[0] for r in llm.generate([PROMPTS[0]] * 3, params))
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[:6], "stop")
    assert (ignored.token_ids, ignored.finish_reason) == (tokens[:16], "length")
    assert free.token_ids[:6] != tokens[:6]


def test_output_is_cut_to_the_context_even_when_it_fills_the_pool(start):
    llm = start(num_blocks=2, max_num_batched_tokens=16)
    (result,) = llm.generate(np.array(tiny.TOKENS[:30]), GREEDY)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (2, "length")


def test_nan_logits_are_an_error_and_poison_no_prefix(tmp_path):
    tensors = tiny.weights(tiny.BASE)
    tensors["model.embed_tokens.weight"][299] = np.nan
    llm = LLM(tiny.write_checkpoint(tmp_path, tensors=tensors), max_num_batched_tokens=32)
    with pytest.raises(JaxllmError, match="NaN"):
        llm.generate([[5, 6], [7] * 16 + [299]], GREEDY)
    assert not llm._engine.busy
    (result,) = llm.generate([7] * 17, SamplingParams(max_tokens=1))
    assert result.num_cached_tokens == 0


def test_ctrl_c_in_mid_step_leaves_the_engine_usable(start, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    llm = start()
    forwards = llm._engine.runner.forwards
    forward = forwards[1]

    def interrupted(*arguments):
        outputs = forward(*arguments)
        signal.raise_signal(signal.SIGINT)
        return outputs

    with monkeypatch.context() as patch:
        patch.setitem(forwards, 1, interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS[0], GREEDY)
    assert (
        llm.generate(PROMPTS[0], GREEDY)[0].outputs[0].token_ids == cases.recorded("tiny")["llama"]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["fine", [300]]), "token id 300"),
        (lambda llm: llm.generate([[1.5]]), "list of token ids"),
        (lambda llm: llm.generate("\ud800"), "surrogate"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "2 prompts came with 1"),
        (lambda llm: llm.chat(["hello"]), r"messages\[0\] must be an object"),
        (lambda llm: SamplingParams(temperature=float("nan")), "temperature is nan"),
        (lambda llm: SamplingParams(stop=[1]), "stop must be"),
        (lambda llm: LLM("unused", dtype="int8"), "--dtype is 'int8'"),
        (lambda llm: LLM("unused", block_size=12), "multiple of 8"),
        (lambda llm: LLM("unused", max_num_seqs=0), "positive integer"),
    ],
)
def test_bad_arguments_are_named(start, call, message):
    with pytest.raises(JaxllmError, match=message):
        call(start())
