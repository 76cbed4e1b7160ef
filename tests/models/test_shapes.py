"""Large models by their published shapes alone, and what a step does with the pool."""

import jax
import pytest

from jaxllm import JaxllmError
from jaxllm.models.families import build_model
from jaxllm.ops.select import select_backend
from jaxllm.options import EngineOptions
from jaxllm.runner.memory import plan_memory
from jaxllm.runner.programs import Programs
from tests import families
from tests.fixtures import cases
from tests.helpers import sizes_of

KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
PUBLISHED = {  # the type, those keys, KV heads, and the number of parameters
    "Llama 2 7B": ("llama", (4096, 11008, 32, 32), 32, 6_738_415_616),
    "Llama 2 13B": ("llama", (5120, 13824, 40, 40), 40, 13_015_864_320),
    "Llama 2 70B": ("llama", (8192, 28672, 80, 64), 8, 68_976_648_192),
    "Mistral 7B": ("mistral", (4096, 14336, 32, 32), 8, 7_241_732_096),
    "Mixtral 8x7B": ("mixtral", (4096, 14336, 32, 32), 8, 46_702_792_704),
}


def programs(model, sizes):
    stored = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, model.dtype), model.param_shapes()
    )
    params = jax.eval_shape(lambda tree: jax.tree.map(model.backend.prepare, tree), stored)
    return Programs(model, params, sizes)


@pytest.mark.slow_cases("*", but=["Llama 2 7B-cpu", "Mixtral*-xla"])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_shapes_lower_and_have_their_parameter_counts(name, backend):
    model_type, sizes, kv_heads, count = PUBLISHED[name]
    config = {"model_type": model_type, "vocab_size": 32_000, "num_key_value_heads": kv_heads}
    config |= dict(zip(KEYS, sizes, strict=True))
    model = build_model(config, select_backend(backend)).clone(dtype="bfloat16")
    plan = plan_memory(model, EngineOptions(max_model_len=2048), 200 * 10**9)
    assert (plan.num_params, plan.weight_bytes) == (count, 2 * count)
    step = programs(model, plan)
    assert len(step.forward(512).lower().out_info[0].cache.layers) == sizes[2]
    assert step.head(model.backend.policy.heads[-1], 256).lower().out_info[1].shape == (256, 2)


# Configs as published, less any quantization_config. `parameters` counts what transformers stores
# for the text model.
CURRENT = cases.recorded("published")
H100S = {  # how many are needed in bfloat16, and the bytes of cache that each has for a token
    "Qwen/Qwen3-VL-2B-Instruct": (1, 28 * 8 * 128 * 4),
    "Qwen/Qwen3.5-27B": (1, 16 * 4 * 256 * 4),
    "Qwen/Qwen3.5-35B-A3B": (1, 10 * 2 * 256 * 4),
    "google/gemma-4-26B-A4B": (1, 5 * 2 * 512 * 4),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (1, 6 * 2 * 128 * 4),
    "openai/gpt-oss-20b": (1, 12 * 8 * 64 * 4),
    "deepseek-ai/DeepSeek-V3": (32, 61 * 576 * 2),
    "moonshotai/Kimi-K2-Instruct": (32, 61 * 576 * 2),
}


@pytest.mark.slow_cases("*", but=["*gemma*", "*Nemotron*"])
@pytest.mark.parametrize("name", CURRENT)
def test_a_published_config_has_its_parameter_count_and_fits_its_gpus(monkeypatch, name):
    monkeypatch.setattr(jax.sharding.AbstractMesh, "local_devices", [None])
    model = build_model(CURRENT[name]["config"], select_backend("xla")).clone(dtype="bfloat16")
    count, token_bytes = H100S[name]

    def plan_for(count, context=32_768):
        mesh = jax.sharding.AbstractMesh((count,), ("model",)) if count > 1 else None
        options = EngineOptions(max_model_len=context, max_num_seqs=8)
        return plan_memory(model.with_mesh(mesh), options, int(0.9 * 85e9))

    plan = plan_for(count)
    assert plan.num_params == CURRENT[name]["parameters"]
    assert 2 * plan.num_params <= count * plan.weight_bytes < 2.1 * plan.num_params
    short, long = (plan.pools.cost(plan.pools.one_sequence(n)) for n in (16_384, 32_768))
    assert long - short == 16_384 * token_bytes
    if count > 1:
        with pytest.raises(JaxllmError):
            plan_for(count // 2)


@pytest.mark.slow_cases("t5-xla")
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "t5"])
def test_other_state_is_updated_in_place_too(name, backend):
    model = build_model(families.CONFIGS[name], select_backend(backend))
    blocks = 10**6
    step = programs(model, sizes_of(model.cache_layout(16, "float32"), blocks, 512, 4, 16))
    assert step.forward(16).lower().compile().memory_analysis().temp_size_in_bytes < 4 * blocks
