"""Every backend's operations on quantized weights, in every format, against float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from scipy.special import expit

from jaxllm.ops.backend import Routing
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla import quantized as xla_quantized
from jaxllm.quantized import FORMATS, QuantizedWeight
from tests.ops.test_dense import assert_rows, normal
from tests.ops.test_experts import run as run_experts
from tests.quantized_weights import KINDS, quantized, values_of

every_format = pytest.mark.parametrize("name", KINDS)


def exact(rows, features, name=""):
    """Activations that rounding to bytes leaves as they are, and each group's scale its own."""
    most = 21 if name.startswith("IQ4") else 63  # for those, eight sizes may add up to 254
    rng, groups = np.random.default_rng([rows, features]), -(-features // 32)
    x = rng.integers(-most, most + 1, (rows, groups, 32))
    x[..., 0], x[..., 1] = rng.choice([-127, 127], (rows, groups)), 0
    x = x * 2.0 ** rng.integers(-9, -5, (rows, groups, 1))
    return x.reshape(rows, -1)[:, :features].astype(np.float32)


@pytest.mark.slow_cases("xla-1-*", "portable-1-*", but=["*Q4_K", "*FP8"])
@every_format
@pytest.mark.parametrize(("rows", "live", "features", "out"), [(1, 1, 577, 65), (64, 51, 300, 130)])
def test_linear(backend, name, rows, live, features, out):
    x, bias, (weight, matrix) = (
        exact(rows, features, name),
        normal(out),
        quantized(name, out, features),
    )
    linear = jax.jit(lambda weight: backend.linear(x, [weight], np.int32(live), [bias])[0])
    assert_rows(linear(backend.prepare(weight)), x @ matrix.T + bias, live)


def test_one_call_takes_several_formats_and_floats(backend):
    x, plain = exact(3, 40), normal(7, 40)
    pairs = [quantized("Q4_K", 5, 40), (plain, plain), *(quantized("Q8_0", n, 40) for n in (9, 70))]
    weights, matrices = zip(*pairs, strict=True)
    results = jax.jit(lambda weights: backend.linear(x, weights, np.int32(3)))(weights)
    for result, matrix in zip(results, matrices, strict=True):
        assert_rows(result, x.astype(float) @ matrix.T, 3)


@pytest.mark.slow_cases("xla-*", "portable-*", but=["*Q4_K", "*FP8"])
@every_format
def test_embed_reads_the_stored_values(backend, name):
    (table, matrix), ids = quantized(name, 101, 300), np.array([100, 0, 17, 17, 64, 5], np.int32)
    result = jax.jit(backend.embed)(backend.prepare(backend.prepare(table)), ids, np.int32(5))
    # With a float32 scale and a zero point, the kernels may round two products and not one.
    tolerance = 1e-6 if name == "INT4-float32" else 0
    assert_rows(result, matrix[ids].astype(np.float32), 5, tolerance=tolerance)


@pytest.mark.parametrize(
    ("names", "reordered"),
    [(["Q4_0", "Q5_K", "Q6_K"], False), (["MXFP4", "NVFP4", "INT4"], False), (["FP8"] * 3, True)],
    ids=["K", "FP4", "reordered"],
)
def test_experts(backend, names, reordered):
    x, logits = exact(21, 70), normal(21, 5)
    shapes = zip(names, [(5, 83, 70), (5, 83, 70), (5, 70, 83)], strict=True)
    pairs = (quantized(name, *shape, reordered=reordered) for name, shape in shapes)
    weights, (gate, up, down) = zip(*pairs, strict=True)
    best = logits.argmax(axis=1)
    gates, ups = (np.einsum("ri,roi->ro", x, matrix[best]) for matrix in (gate, up))
    inner = gates * expit(gates) * ups
    result = run_experts(backend, x, logits, weights, Routing(1, True), 20)
    # `cpu` rounds the inner activations, each by at most half a step.
    steps = abs(inner).max(axis=1, keepdims=True) / 127 * (backend.name == "cpu" and not reordered)
    error = abs(result - np.einsum("ri,roi->ro", inner, down[best]))
    assert (error < 1e-5 + steps / 2 * np.linalg.norm(down[best], axis=2) * 3)[:20].all()


def test_what_is_not_finite_shows_in_its_row_alone(backend):
    x = normal(6, 70)
    x[0, 0], x[2, 69], x[3, 40], x[4], x[5] = np.nan, -np.nan, -np.inf, 0, 1e-37
    weights = [quantized(name, 20, 70)[0] for name in ("Q8_0", "Q4_K", "FP8")]
    for result in jax.jit(backend.linear)(x, weights, np.int32(6)):
        assert np.isfinite(result).sum(axis=1).tolist() == [0, 20, 0, 0, 20, 20]


def test_every_fp8_code_has_its_value_with_few_rows_and_with_many(backend):
    codes = np.flatnonzero(np.isfinite(values_of(FORMATS["FP8"]))).astype(np.uint8)
    codes = codes[:, None].repeat(128, axis=1)
    like = QuantizedWeight.abstract(FORMATS["FP8"], codes.shape, "float32")
    weight = replace(like, planes=(codes,), scales=np.ones((254, 1), np.float32))
    for rows in (2, 9):
        result = backend.logits(np.eye(rows, 128, dtype=np.float32), weight, np.int32(rows))
        np.testing.assert_array_equal(result, codes.view(float8_e4m3fn).astype(float).T[:rows])


def test_a_matrix_in_slices_has_the_right_product_and_gradient(monkeypatch):
    monkeypatch.setattr(xla_quantized, "SLICE", 16 * 70)
    x, cotangents, (weight, matrix) = normal(4, 70), normal(4, 40), quantized("Q5_K", 40, 70)

    @jax.jit
    def both(x):
        y, backward = jax.vjp(lambda x: XlaBackend().logits(x, weight, 4), x)
        return y, *backward(cotangents)

    for result, expected in zip(both(x), (x @ matrix.T, cotangents @ matrix), strict=True):
        assert_rows(result, expected, 4)


def test_xla_never_holds_many_widened_matrices():
    """Not ahead of a loop, not ahead of the layers, and not for the backward pass."""
    weights = [QuantizedWeight.abstract(FORMATS["Q4_0"], (512, 512), "float32")] * 8

    def layers(x, weights):
        for weight in weights:
            x = jnp.tanh(XlaBackend().logits(x, weight, 2))
        return x

    def looped(x, weights):
        return jax.lax.while_loop(lambda x: x.sum() > 0, lambda x: layers(x, weights), x)

    for function in (looped, jax.grad(lambda *arguments: layers(*arguments).sum())):
        compiled = jax.jit(function).lower(normal(2, 512), weights).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 4 * 512 * 512 * 4
