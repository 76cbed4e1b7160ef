"""What the compilers make of the kernels for each card. Nothing here is run."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

from jaxllm.batch import Batch
from jaxllm.models.families import build_model
from jaxllm.ops.backend import Routing
from jaxllm.ops.gpu.backend import PallasBackend
from jaxllm.runner.programs import Programs
from tests import tiny
from tests.gpu.toolchain import TARGETS, build
from tests.helpers import sizes_of
from tests.ops import conformance
from tests.ops.conformance import E4M3, E5M2, shape

every_card = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
HOPPER = TARGETS[-1]
EXTRAS = {"window": 4096, "soft_cap": 30.0, "alibi": True}
# One for each choice of tiles. The step below has the commonest, 128 wide in bfloat16.
SHAPES = [
    shape(9, 3, 64, 16, "bfloat16"),
    shape(56, 8, 80, 8, "float16", **EXTRAS),
    shape(16, 8, 256, 32, "bfloat16", **EXTRAS),
    shape(32, 1, 112, 16, "float16", E5M2),
    shape(8, 4, 256, 16, "bfloat16", E4M3),
    shape(32, 8, 128, 16, "bfloat16", "int8"),
    shape(32, 32, 96, 32, "float32", **EXTRAS),
    shape(8, 4, 256, 16, "float32"),
]


def compile_ops(target, shape, num_blocks=1000, dialect="triton"):
    """A write, a copy and an attention over 2,048 tokens, with the pool donated."""
    backend, spec = PallasBackend("gpu", gpu=target.gpu, dialect=dialect), shape.block
    assert backend.unsupported_reason(shape) is None

    def operations(blocks, queries, keys, batch):
        live, pairs = batch.num_tokens, batch.block_tables[:2]
        blocks = backend.reshape_and_cache(blocks, spec.dtype, keys, keys, batch.slots, live)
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


def compile_step(target, tokens, dialect="triton"):
    backend = PallasBackend("gpu", gpu=target.gpu, dialect=dialect)
    model = build_model(tiny.LLAMA_3_8B | {"num_hidden_layers": 2}, backend)
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "bfloat16"), model.param_shapes())
    sizes = sizes_of(model.cache_layout(16, jnp.bfloat16), 30_000, 131_072, 256, 2048)
    programs = Programs(model, params, sizes)
    forward = build(target, *programs.forward(tokens))
    head = build(target, *programs.head("plain", min(tokens, sizes.max_num_seqs)))
    return forward, head, 30_001 * 16 * 2 * 8 * 128 * 2


def check_kernels(target, program, names, scaled=False):
    assert {re.sub(r"_+\d+$", "", kernel.name) for kernel in program.kernels} == names
    for kernel in program.kernels:
        assert kernel.spilled_bytes == 0, kernel.name
        assert kernel.shared_bytes <= target.shared_bytes, kernel.name
        if kernel.name.startswith("paged_attention"):
            assert kernel.shared_bytes > 0, "the launch must have been found"
            assert re.search(r"\bHG?MMA\.", kernel.sass), "no tensor-core instruction"
            # The only other loads in the loop are of the block table, 32 bits each, and of an int8
            # cache's sizes: two for each of a thread's 16 keys or fewer.
            loads = {op for op in kernel.loop if op.startswith(("LDG.", "LDGSTS."))}
            if scaled:
                assert 0 < kernel.loop.count("LDG.E.U16") <= 32
                loads.remove("LDG.E.U16")
            assert {op for op in loads if op not in ("LDG.E", "LDGSTS.E")} in WIDE_LOADS, loads
        elif kernel.name != "merge_parts":
            assert "LDG.E.128" in kernel.sass or "LDG.E.64" in kernel.sass, kernel.name


WIDE_LOADS = [{"LDGSTS.E.BYPASS.128"}, {"LDG.E.128"}]
ALL = {"write_slots", "copy_pairs", "paged_attention", "merge_parts"}


@every_card
@pytest.mark.parametrize("shape", SHAPES, ids=conformance.name)
def test_kernels_fit_the_card_and_use_it_well(target, shape):
    check_kernels(target, compile_ops(target, shape), ALL, shape.block.dtype == jnp.int8)


@every_card
@pytest.mark.parametrize("tokens", [1, 2048])
def test_a_step_of_llama_3_8b(target, tokens):
    forward, head, layer_bytes = compile_step(target, tokens)
    check_kernels(target, forward, ALL - {"copy_pairs"})
    if target is HOPPER and tokens > 1:
        assert any("HGMMA" in kernel.sass for kernel in forward.kernels)
    check_step(forward, tokens, layer_bytes)
    check_kernels(target, head, {"sample_row"})
    assert not [line for line in head.launches if "kWhile" in line or "kConditional" in line]
    assert head.compiled.memory_analysis().temp_size_in_bytes < 128_256 * 4096 * 2, "copied weights"


def compile_experts(target, tokens, form):
    """With Qwen3-30B-A3B's shapes. `form` gives an abstract weight for a shape and a type."""
    backend, routing = PallasBackend("gpu", gpu=target.gpu), Routing(8, True, "silu")
    shapes = [(128, 768, 2048), (128, 768, 2048), (128, 2048, 768)]
    return build(
        target,
        lambda x, logits, weights, live: backend.experts(x, logits, weights, routing, live),
        (
            jax.ShapeDtypeStruct((tokens, 2048), "float32"),
            jax.ShapeDtypeStruct((tokens, 128), "float32"),
            [form(shape, "bfloat16") for shape in shapes],
            jax.ShapeDtypeStruct((), "int32"),
        ),
    )


@every_card
@pytest.mark.parametrize("tokens", [1, 2048])
def test_experts_are_read_in_place_with_no_wait_for_the_host(target, tokens):
    program = compile_experts(target, tokens, jax.ShapeDtypeStruct)
    assert program.kernels
    for kernel in program.kernels:
        assert (kernel.spilled_bytes, kernel.shared_bytes <= target.shared_bytes) == (0, True)
        assert re.search(r"\bHG?MMA\.", kernel.sass), "no tensor-core instruction"
        # The only other loads are of the count and the tile's expert.
        assert set(re.findall(r"\bLDG(?:STS)?\.[\w.]+", kernel.sass)) - {"LDG.E"} in WIDE_LOADS
    assert not [line for line in program.launches if "kWhile" in line or "kConditional" in line]
    assert program.compiled.memory_analysis().temp_size_in_bytes < 2e6 + 160_000 * tokens


def check_step(forward, tokens, layer_bytes):
    memory = forward.compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * layer_bytes
    # Less than a weight matrix for a decode, and a few activations for a prefill.
    assert memory.temp_size_in_bytes < 20e6 + 100_000 * tokens < layer_bytes / 4
    assert not [line for line in forward.launches if "kWhile" in line or "kConditional" in line]


@every_card
@pytest.mark.parametrize("gibibytes", [3.9, 6])
def test_offsets_into_a_large_8_bit_cache_do_not_overflow(target, gibibytes):
    """Offsets count elements, and are signed: 32 bits reach only 2**31 of them."""
    large = shape(32, 8, 128, 16, "bfloat16", E4M3)
    program = compile_ops(target, large, int(gibibytes * 2**30) // (16 * 8 * 2 * 128))
    check_kernels(target, program, ALL)
    pool = program.compiled.args_info[0][0]
    assert math.prod(pool.shape) * pool.dtype.itemsize > 2**31
    users = [module for module in program.triton_modules if "merge_parts" not in module]
    assert len(users) == 4
    for module in users:
        widths = re.findall(r"tt\.addptr .*!tt\.ptr<i16>>?, (?:tensor<[\dx]+x)?i(\d+)", module)
        assert math.prod(pool.shape) <= 2 ** (max(map(int, widths)) - 1)
        if math.prod(pool.shape) > 2**31:  # only write_slots has other words to read: its rows
            assert widths.count("32") == ("write_slots" in module)


@pytest.mark.parametrize(
    "shape",
    [shape(9, 3, 64, 8, "bfloat16"), shape(56, 8, 128, 32, "bfloat16", **EXTRAS)],
    ids=conformance.name,
)
def test_the_mosaic_kernel_fits_hopper(shape):
    check_mosaic(compile_ops(HOPPER, shape, dialect="mosaic"))


@pytest.mark.parametrize("tokens", [1, 2048])
def test_a_step_of_llama_3_8b_with_mosaic(tokens):
    forward, _, layer_bytes = compile_step(HOPPER, tokens, "mosaic")
    check_mosaic(forward)
    check_step(forward, tokens, layer_bytes)


def check_mosaic(program):
    assert program.kernels
    for kernel in program.kernels:
        assert "mosaic" in kernel.name
        assert kernel.spilled_bytes == 0
        assert 0 < 2 * kernel.shared_bytes < HOPPER.shared_bytes, "two programs must share a core"
        assert {"HGMMA", "UTMALDG"} <= {op.split(".")[0] for op in kernel.loop}
