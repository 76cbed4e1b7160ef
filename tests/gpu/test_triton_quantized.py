"""What the compilers make of the products with quantized weights. Nothing here is run."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jaxllm.ops.backend import Choices, Stack
from jaxllm.quantized import FORMATS, QuantizedWeight
from tests.gpu.programs import backend_for, compile_experts
from tests.gpu.toolchain import TARGETS, build
from tests.quantized_weights import KINDS

# Between them, these have every sort of code, card, type and choice of tiles.
QUICK = {
    ("sm_90a", "Q4_0", 1, "bfloat16"),
    ("sm_80", "Q8_0", 16, "float16"),
    ("sm_89", "Q6_K", 1, "bfloat16"),
    ("sm_80", "Q5_0", 64, "bfloat16"),
    ("sm_90a", "Q4_K", 2048, "bfloat16"),
    ("sm_89", "Q5_K", 2048, "float32"),
    ("sm_90a", "FP8", 2048, "bfloat16"),
    ("sm_80", "FP8", 1, "bfloat16"),
    ("sm_90a", "NVFP4", 16, "float16"),
    ("sm_89", "INT4", 1, "bfloat16"),
    ("sm_80", "IQ2_S", 1, "bfloat16"),
}
SIZES = [(1, "bfloat16"), (16, "float16"), (32, "bfloat16"), (64, "bfloat16"), (2048, "bfloat16")]


def every_case():
    for target, name, size in itertools.product(TARGETS, KINDS, [*SIZES, (2048, "float32")]):
        case = target.arch, name, *size
        marks = () if case in QUICK else pytest.mark.slow
        yield pytest.param(target, name, *size, marks=marks, id="-".join(map(str, case)))


def compile_product(target, name, rows, dtype, shape):
    x = jax.ShapeDtypeStruct((rows, shape[1]), dtype)
    weight = QuantizedWeight.abstract(KINDS[name], shape, dtype)
    return build(target, backend_for(target).dialect("triton").quantized_matmul, (x, weight))


def check_kernel(target, kernel):
    assert kernel.spilled_bytes == 0
    assert 0 < kernel.shared_bytes <= target.shared_bytes
    tensor_cores = "HGMMA" if target.arch == "sm_90a" else "HMMA"
    assert tensor_cores in {op.split(".")[0] for op in kernel.loops[-1]}
    # Codes and activations are fetched ahead of their use, and at least 64 bits at a time. That
    # leaves a few loads for the scales, where one for each weight would make dozens.
    loads = [op for op in kernel.loops[-1] if op.startswith(("LDG.", "LDGSTS."))]
    narrow = [op for op in loads if not re.fullmatch(r"LDGSTS\..*\.(64|128)", op)]
    assert len(narrow) < len(loads)
    assert len(narrow) <= 12, narrow


@pytest.mark.parametrize(("target", "name", "rows", "dtype"), list(every_case()))
def test_a_product_fits_and_fills_the_card_and_expands_no_weight(target, name, rows, dtype):
    """With the shape of Llama-3-8B's o_proj, which has too few rows to fill a card unsplit."""
    program = compile_product(target, name, rows, dtype, (4096, 4096))
    (kernel,) = program.kernels
    check_kernel(target, kernel)
    if rows <= 16:
        assert 2 * kernel.shared_bytes <= target.shared_bytes, "two programs must share a core"
    (launch,) = [line for line in program.launches if kernel.name in line]
    assert programs_of(launch) >= 2 * target.gpu.cores
    assert program.compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 / 2


def programs_of(launch):
    x, y, z = map(int, re.search(r"blocks: \{(\d+), (\d+), (\d+)\}", launch).groups())
    return x * y * z


@pytest.mark.parametrize(("target", "tokens"), [(TARGETS[0], 1), (TARGETS[-1], 2048)])
def test_experts_are_read_in_place_with_no_wait_for_the_host(target, tokens):
    program = compile_experts(target, tokens, partial(QuantizedWeight.abstract, FORMATS["Q4_0"]))
    assert program.kernels
    for kernel in program.kernels:
        check_kernel(target, kernel)
    assert not [line for line in program.launches if "kWhile" in line or "kConditional" in line]
    assert program.compiled.memory_analysis().temp_size_in_bytes < 4e6 + 160_000 * tokens


@pytest.mark.parametrize(("gibibytes", "fused"), [(2, True), (3, False), (5, True)])
def test_a_plane_whose_offsets_would_overflow_is_left_to_xla(gibibytes, fused):
    backend = backend_for(TARGETS[0])
    weight = QuantizedWeight.abstract(FORMATS["Q8_0"], (gibibytes * 64, 4096, 4096), "bfloat16")
    x, choices = jnp.zeros((1, 4096)), Choices(jnp.zeros((1, 1), int), jnp.ones((1, 1)))
    experts = jax.make_jaxpr(backend.experts, static_argnums=(3, 4))
    assert ("pallas_call" in str(experts(x, choices, [Stack(weight)] * 3, "silu", 1))) == fused
