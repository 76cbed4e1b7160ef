"""The programs that the tests of machine code compile, with the shapes of real models."""

import jax
import jax.numpy as jnp

from jaxllm.batch import Batch
from jaxllm.models.families import build_model
from jaxllm.ops.backend import Routing
from jaxllm.ops.gpu.backend import Kernels, PallasBackend
from jaxllm.runner.programs import Programs
from tests import tiny
from tests.gpu.dialects import kernels_of
from tests.gpu.toolchain import build
from tests.helpers import mix, sizes_of


def backend_for(target, dialect="triton"):
    return kernels_of(PallasBackend("gpu", gpu=target.gpu, kernels=Kernels()), dialect)


def compile_ops(target, shape, num_blocks=1000, dialect="triton"):
    """A write, a copy and an attention over 2,048 tokens, with the pool donated."""
    backend, spec = backend_for(target, dialect), shape.block

    def operations(blocks, queries, keys, batch):
        live, pairs = batch.num_tokens, batch.block_tables[:2]
        values = None if spec.is_latent else keys
        blocks = backend.reshape_and_cache(blocks, spec.dtype, keys, values, batch.slots, live)
        blocks = backend.copy_blocks(blocks, *pairs)
        return blocks, backend.paged_attention(queries, blocks, spec.dtype, batch, shape.params)

    layout = backend.block_layout(spec)
    blocks = jax.ShapeDtypeStruct((num_blocks, *layout.shape), layout.dtype)
    queries, keys = (
        jax.ShapeDtypeStruct((2048, heads, spec.head_dim), shape.weight_dtype)
        for heads in (shape.heads, spec.kv_heads)
    )
    batch = Batch.from_chunks([], block_size=spec.block_size, tokens=2048, seqs=256, max_blocks=512)
    return build(target, operations, (blocks, queries, keys, batch), donated=0)


def compile_step(target, tokens, dialect="triton", layers=2):
    backend = backend_for(target, dialect)
    model = build_model(tiny.LLAMA_3_8B | {"num_hidden_layers": layers}, backend)
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "bfloat16"), model.param_shapes())
    sizes = sizes_of(model.cache_layout(16, jnp.bfloat16), 30_000, 131_072, 256, 2048)
    programs = Programs(model, params, sizes)
    options = backend.compiler_options()
    forward = build(target, *programs.forward(tokens), options)
    head = build(target, *programs.head("plain", min(tokens, sizes.max_num_seqs)), options)
    return forward, head, 30_001 * 16 * 2 * 8 * 128 * 2


def compile_experts(target, tokens, form, dialect="triton"):
    """With Qwen3-30B-A3B's shapes. `form` gives an abstract weight for a shape and a type."""
    backend, routing = backend_for(target, dialect), Routing(8, True)
    shapes = [(128, 768, 2048), (128, 768, 2048), (128, 2048, 768)]
    return build(
        target,
        lambda x, logits, weights, live: mix(backend, x, logits, weights, routing, live),
        (
            jax.ShapeDtypeStruct((tokens, 2048), "float32"),
            jax.ShapeDtypeStruct((tokens, 128), "float32"),
            [form(shape, "bfloat16") for shape in shapes],
            jax.ShapeDtypeStruct((), "int32"),
        ),
    )


def check_step(forward, tokens, layer_bytes):
    memory = forward.compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * layer_bytes
    # Less than a weight matrix for a decode, and a few activations for a prefill.
    assert memory.temp_size_in_bytes < 20e6 + 100_000 * tokens < layer_bytes / 4
    assert not [line for line in forward.launches if "kWhile" in line or "kConditional" in line]
