"""The GPU's products with quantized weights against float64: interpreted, or on a card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.ops.xla.experts import ExpertTiles
from tests.gpu.dialects import DIALECTS
from tests.helpers import INTERPRETED, ON_CARD, ON_MOSAIC
from tests.ops.test_dense import normal
from tests.quantized_weights import KINDS, quantized

pytestmark = pytest.mark.parametrize(
    "backend", DIALECTS if ON_CARD or ON_MOSAIC else [INTERPRETED], indirect=True
)


def assert_product(result, x, matrix):
    """Weights are rounded to the activations' type, and nothing is after that but the result."""
    x, weights = x.astype(float), matrix.astype(np.float32).astype(x.dtype).astype(float)
    expected = x @ weights.swapaxes(-1, -2)
    rounding = float(jnp.finfo(result.dtype).eps) / 2
    np.testing.assert_allclose(np.asarray(result, float), expected, rtol=rounding, atol=2e-5)


def assert_float8_product(result, x, matrix):
    """On Hopper, each row of x is rounded to e4m3, and the tensor cores keep 14 bits of a sum."""
    x = x.astype(np.float32)
    scales = abs(x).max(axis=-1, keepdims=True) / np.float32(448)
    x = (x / scales).astype(jnp.float8_e4m3fn).astype(float) * scales
    expected = x @ matrix.swapaxes(-1, -2)
    rounding, truncation = float(jnp.finfo(result.dtype).eps) / 2, 2**-9 * ON_CARD * expected.std()
    np.testing.assert_allclose(
        np.asarray(result, float), expected, rtol=rounding, atol=2e-5 + truncation
    )


def assertion_for(backend, weight):
    is_float8 = backend.kernels.float8 == "mosaic" and weight.format == KINDS["FP8"]
    is_direct = is_float8 and weight.dtype != "float32" and weight.shape[-2] % 8 == 0
    return assert_float8_product if is_direct else assert_product


def inputs(*shape, dtype):
    """Each row's scale in FP8 is a power of two, so that no division decides how a tie rounds."""
    x = normal(*shape).clip(-3, 3)
    x[..., 0] = 3.5
    return (x * 2.0 ** -(np.arange(shape[-2])[:, None] % 3)).astype(dtype)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("rows", "outs", "features", "dtype"),
    [
        (3, 70, 1601, "bfloat16"),  # split unevenly, with a last pass past the end
        (131, 130, 600, "float16"),
        (33, 5, 300, "float32"),
    ],
)
def test_every_format_with_tails_on_every_side(backend, name, rows, outs, features, dtype):
    weight, matrix = quantized(name, outs, features, dtype=dtype)
    x = inputs(rows, features, dtype=dtype)
    assertion_for(backend, weight)(jax.jit(backend.logits)(x, weight, np.int32(rows)), x, matrix)


@pytest.mark.parametrize(("rows", "features"), [(3, 1100), (131, 256)])
def test_fp8_projections_and_their_gate(backend, rows, features):
    pairs = [quantized("FP8", outs, features, dtype="bfloat16") for outs in (136, 72)]
    x, live = inputs(rows, features, dtype="bfloat16"), np.int32(rows)
    results = jax.jit(backend.linear)(x, [weight for weight, _ in pairs], live)
    for result, (weight, matrix) in zip(results, pairs, strict=True):
        assertion_for(backend, weight)(result, x, matrix)
    gated = jax.jit(lambda w: backend.gated_linear(x, [w, w], live, None, "relu"))(pairs[0][0])
    sums = np.asarray(results[0], float)
    np.testing.assert_allclose(np.asarray(gated, float), sums.clip(0) * sums, rtol=2**-6, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "height", "features", "dtype"),
    [
        ("Q4_0", 16, 1100, "bfloat16"),
        ("Q6_K", 64, 300, "float16"),
        ("Q5_K", 64, 70, "float32"),
        ("NVFP4", 16, 300, "bfloat16"),
        ("FP8", 32, 300, "bfloat16"),
    ],
)
def test_each_tile_takes_its_own_expert(backend, name, height, features, dtype):
    weight, matrices = quantized(name, 4, 72 if name == "FP8" else 70, features, dtype=dtype)
    weight.scales[1] = np.nan  # an expert that no tile has
    tiles, owners = inputs(4, height, features, dtype=dtype), np.int32([0, 3, 2, 1])
    plan = ExpertTiles(None, owners, np.int32(3), None, None)
    result = jax.jit(backend.expert_linear)(tiles, weight, plan)
    assertion_for(backend, weight)(result[:3], tiles[:3], matrices[owners[:3]])
