import pytest

from jaxllm import JaxllmError
from jaxllm.metal_plugin.plugins import PLUGINS
from jaxllm.models.families import build_model
from jaxllm.ops.metal.backend import MetalBackend
from jaxllm.ops.xla import XlaBackend
from jaxllm.options import EngineOptions
from jaxllm.runner.memory import plan_memory
from tests import tiny
from tests.tiny import LLAMA_3_8B

GB = 10**9


@pytest.fixture(scope="module")
def plan():
    model = build_model(LLAMA_3_8B, XlaBackend()).clone(dtype="bfloat16")
    return lambda free, **options: plan_memory(model, EngineOptions(**options), int(0.9 * free))


def test_sizes_come_from_the_real_shapes(plan):
    result = plan(64 * GB)
    assert result.weight_bytes == 2 * 8_030_261_248  # the published parameter count
    assert result.pools.block_bytes[0] == 16 * 128 * 1024
    assert 0.75 * 64 * GB < result.weight_bytes + result.cache_bytes < 0.9 * 64 * GB
    assert (
        plan(64 * GB, kv_cache_dtype="float32").pools.block_bytes[0]
        == 2 * result.pools.block_bytes[0]
    )
    assert (
        plan(64 * GB, kv_cache_dtype="fp8_e4m3").pools.block_bytes[0]
        == result.pools.block_bytes[0] // 2
    )


def test_an_accelerator_keeps_room_for_what_the_compiled_step_needs():
    model = build_model(tiny.BASE | {"intermediate_size": 20_000}, XlaBackend("gpu"))

    def pool_bytes(tokens):
        options = EngineOptions(max_num_batched_tokens=tokens, max_num_seqs=16_384)
        plan = plan_memory(model, options, GB)
        return plan.cache_bytes

    activation = 1024 * 20_000 * 4
    assert activation < pool_bytes(2048) - pool_bytes(3072) < 4 * activation


def test_a_little_less_free_memory_gives_the_same_shapes_to_compile(plan):
    for free in (24 * GB, 64 * GB):
        a, b = plan(free), plan(free - GB // 50)
        assert (a.num_blocks, a.max_model_len) == (b.num_blocks, b.max_model_len)


def test_the_pool_is_no_larger_than_the_sequences_can_fill(plan):
    assert plan(64 * GB, max_num_seqs=3, max_model_len=100).num_blocks == (3 * 7,)


def test_the_context_is_lowered_to_what_fits_and_the_log_says_so(plan, caplog):
    result = plan(24 * GB)
    assert result.max_model_len == result.cache_tokens < 131072
    assert f"lowered from 131,072 to {result.max_model_len:,}" in caplog.text


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (8, {}, r"needs 16\.\d+ GB in bfloat16 .* 7\.20 GB is available"),
        (24, {"max_model_len": 100_000}, "--max-model-len is 100,000, and the cache holds"),
        (99, {"max_model_len": 200_000}, "the model's limit is 131,072"),
        (24, {"num_blocks": 50_000}, "--num-blocks 50,000 needs"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_figures(plan, free, options, message):
    with pytest.raises(JaxllmError, match=message):
        plan(free * GB, **options)


def test_a_compiler_that_gives_no_figures_leaves_an_estimate(monkeypatch):
    monkeypatch.setattr("jax.stages.Compiled.memory_analysis", lambda _: None)
    model = build_model(tiny.BASE | {"intermediate_size": 5000}, XlaBackend("gpu"))
    plan = plan_memory(model, EngineOptions(max_num_seqs=2048), 2 * GB // 3)
    assert 0 < plan.cache_bytes < 2 * GB // 3 - 4 * 2048 * 5000 * 4


@pytest.mark.parametrize("plugin", ["jax-mps", "jax-graft"])
def test_a_mac_keeps_room_for_the_pools_copies_or_for_other_programs(plugin):
    backend = MetalBackend("mps", plugin=PLUGINS[plugin])
    model = build_model(LLAMA_3_8B, backend).clone(dtype="bfloat16")
    plan = plan_memory(model, EngineOptions(max_model_len=8192), 48 * GB)
    spare = 48 * GB - plan.weight_bytes
    assert spare / 6 < plan.cache_bytes < spare / 3
    assert plan.first_blocks == ((256,) if plugin == "jax-mps" else plan.num_blocks)


GEMMA_3_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
}
QWEN_3_5_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262_144,
}


@pytest.mark.parametrize(
    ("config", "needed"),
    [
        (GEMMA_3_27B, (10 * 32_768 + 52 * 1024) * 16 * 128 * 2 * 2),
        (QWEN_3_5_27B, 16 * 32_768 * 4 * 256 * 2 * 2 + 48 * (48 * 128 * 128 + 3 * 10_240) * 4),
    ],
)
def test_a_hybrid_model_plans_little_more_than_its_layers_need(config, needed):
    model = build_model(config, XlaBackend()).clone(dtype="bfloat16")
    plan = plan_memory(model, EngineOptions(max_model_len=32_768, max_num_seqs=1), 200 * GB)
    assert needed < plan.cache_bytes < 1.25 * needed
    print(f"{plan.cache_bytes:,} bytes for {needed:,}")


@pytest.mark.parametrize(("plugin", "usable"), [(None, 72), ("jax-mps", 120), ("jax-graft", 120)])
def test_the_default_context_leaves_slots_for_a_batch(plugin, usable, caplog):
    backend = MetalBackend("mps", plugin=PLUGINS[plugin]) if plugin else XlaBackend()
    model = build_model(QWEN_3_5_27B, backend).clone(dtype="bfloat16")
    plan = plan_memory(model, EngineOptions(), usable * GB)
    assert plan.max_num_seqs >= 8
    assert plan.max_model_len >= 32_768
    assert plan.cache_bytes < usable * GB - plan.weight_bytes
    assert f"--max-num-seqs is lowered from 256 to {plan.max_num_seqs}" in caplog.text


def test_where_memory_is_short_states_and_blocks_share_it_and_the_slots_limit_the_batch():
    model = build_model(QWEN_3_5_27B, XlaBackend()).clone(dtype="bfloat16")
    plan = plan_memory(model, EngineOptions(max_model_len=32_768), 72 * GB)
    blocks, states = (n * b for n, b in zip(plan.num_blocks, plan.pools.block_bytes, strict=True))
    assert 0.6 < states / blocks < 1
    assert 13 * GB < plan.cache_bytes < 72 * GB - plan.weight_bytes
    assert plan.max_num_seqs == plan.num_blocks[1] < 256
