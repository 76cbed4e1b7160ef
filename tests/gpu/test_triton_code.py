"""What the compilers make of the Triton kernels for each card. Nothing here is run."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

from tests.gpu.programs import check_step, compile_experts, compile_ops, compile_step
from tests.gpu.toolchain import HOPPER, TARGETS
from tests.ops import conformance
from tests.ops.conformance import E4M3, E5M2, shape

every_card = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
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
    shape(64, 8, 64, 16, "bfloat16", sinks=True),
    shape(16, 2, 512, 16, "bfloat16"),
    shape(128, 1, 576, 16, "bfloat16", latent_dim=512),
]


def check_kernels(target, program, names, scaled=False, latent=False):
    assert {re.sub(r"_+\d+$", "", kernel.name) for kernel in program.kernels} == names
    for kernel in program.kernels:
        assert kernel.spilled_bytes == 0, kernel.name
        assert kernel.shared_bytes <= target.shared_bytes, kernel.name
        if kernel.name.startswith("paged_attention"):
            assert kernel.shared_bytes > 0, "the launch must have been found"
            assert re.search(r"\bHG?MMA\.", kernel.sass), "no tensor-core instruction"
            # The only other loads in the loop are of the block table, 32 bits each, and of an int8
            # cache's sizes: two for each of a thread's 16 keys or fewer.
            loads = {op for op in kernel.loops[-1] if op.startswith(("LDG.", "LDGSTS."))}
            if scaled:
                assert 0 < kernel.loops[-1].count("LDG.E.U16") <= 32
                loads.remove("LDG.E.U16")
            if latent:  # a pass has only 8 bytes of rotated features for each thread
                loads.remove("LDGSTS.E.64")
            assert {op for op in loads if op not in ("LDG.E", "LDGSTS.E")} in WIDE_LOADS, loads
        elif kernel.name != "merge_parts":
            assert "LDG.E.128" in kernel.sass or "LDG.E.64" in kernel.sass, kernel.name


WIDE_LOADS = [{"LDGSTS.E.BYPASS.128"}, {"LDG.E.128"}]
ALL = {"write_slots", "copy_pairs", "paged_attention", "merge_parts"}


@every_card
@pytest.mark.parametrize("shape", SHAPES, ids=conformance.name)
def test_kernels_fit_the_card_and_use_it_well(target, shape):
    is_scaled = shape.block.dtype == jnp.int8
    check_kernels(target, compile_ops(target, shape), ALL, is_scaled, shape.block.is_latent)


@every_card
@pytest.mark.parametrize("tokens", [16, 2048])
def test_a_step_of_llama_3_8b(target, tokens):
    forward, head, layer_bytes = compile_step(target, tokens)
    check_kernels(target, forward, ALL - {"copy_pairs"})
    if target is HOPPER and tokens > 16:
        assert any("HGMMA" in kernel.sass for kernel in forward.kernels)
    check_step(forward, tokens, layer_bytes)
    check_kernels(target, head, {"sample_row"})
    assert not [line for line in head.launches if "kWhile" in line or "kConditional" in line]
    assert head.compiled.memory_analysis().temp_size_in_bytes < 128_256 * 4096 * 2, "copied weights"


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
