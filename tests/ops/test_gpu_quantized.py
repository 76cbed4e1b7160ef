"""The GPU's products with quantized weights against float64: interpreted, or on a card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.ops.xla.experts import ExpertTiles
from jaxllm.quantized import FORMATS
from tests.gpu.dialects import DIALECTS
from tests.helpers import INTERPRETED, ON_CARD, ON_MOSAIC
from tests.ops.test_dense import normal
from tests.ops.test_quantized import quantized

pytestmark = pytest.mark.parametrize(
    "backend", DIALECTS if ON_CARD or ON_MOSAIC else [INTERPRETED], indirect=True
)


def assert_product(result, x, matrix):
    """Weights are rounded to the activations' type, and nothing is after that but the result."""
    x, weights = x.astype(float), matrix.astype(np.float32).astype(x.dtype).astype(float)
    expected = x @ weights.swapaxes(-1, -2)
    rounding = float(jnp.finfo(result.dtype).eps) / 2
    np.testing.assert_allclose(np.asarray(result, float), expected, rtol=rounding, atol=2e-5)


@pytest.mark.parametrize("name", FORMATS)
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
    x = normal(rows, features, dtype=dtype)
    assert_product(jax.jit(backend.logits)(x, weight, np.int32(rows)), x, matrix)


@pytest.mark.parametrize(
    ("name", "height", "features", "dtype"),
    [("Q4_0", 16, 1100, "bfloat16"), ("Q6_K", 64, 300, "float16"), ("Q5_K", 64, 70, "float32")],
)
def test_each_tile_takes_its_own_expert(backend, name, height, features, dtype):
    weight, matrices = quantized(name, 4, 70, features, dtype=dtype)
    weight.scales[1] = np.nan  # an expert that no tile has
    tiles, owners = normal(4, height, features, dtype=dtype), np.int32([0, 3, 2, 1])
    plan = ExpertTiles(None, owners, np.int32(3), None, None)
    result = jax.jit(backend.expert_linear)(tiles, weight, plan)
    assert_product(result[:3], tiles[:3], matrices[owners[:3]])
