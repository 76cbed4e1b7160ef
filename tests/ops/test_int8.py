"""`cpu`'s kernels for int8 weights, alone against float64, on each instruction set."""

import jax
import numpy as np
import pytest

from jaxllm.cpu_kernels import library
from jaxllm.cpu_kernels.packing import pack_int8
from jaxllm.ops.select import select_backend
from tests.ops.test_dense import assert_rows, normal


@pytest.fixture(params=library.load().isas)
def backend(request, kernels):
    kernels.configure(request.param, 3)
    return select_backend("cpu")


def quantized(outs, features):
    """A packed weight, and the float64 matrix that it stands for."""
    rng = np.random.default_rng([outs, features])
    values = rng.integers(-128, 128, (outs, features), np.int8)
    scales = rng.standard_normal((outs, -(-features // 32))) / 74 / features**0.5
    scales = scales.astype(np.float16)  # of both signs, and some subnormal
    return pack_int8(values, scales), values * scales.astype(float).repeat(32, 1)[:, :features]


def steps(x):
    """For each activation, 1/127 of the largest in its group of 32."""
    largest = np.maximum.reduceat(abs(x), np.arange(0, x.shape[1], 32), axis=1)
    return (largest / np.float32(127)).repeat(32, 1)[:, : x.shape[1]]


def rounded(x):
    return np.rint(x / steps(x)).astype(float) * steps(x)


@pytest.mark.parametrize(
    ("rows", "live", "features", "outs"),
    [
        (1, 1, 1, [1]),
        (1, 1, 577, [65, 16, 200]),
        (4, 0, 32, [8]),
        (13, 13, 31, [129]),
        (128, 101, 8200, [70, 3]),  # several row blocks
    ],
)
def test_linear_multiplies_activations_rounded_by_group(backend, rows, live, features, outs):
    x = normal(rows, features)
    weights, matrices = zip(*(quantized(out, features) for out in outs), strict=True)
    results = backend.linear(x, weights, np.int32(live))
    for result, matrix in zip(results, matrices, strict=True):
        assert_rows(result, rounded(x) @ matrix.T, live)


def test_each_activation_is_within_half_of_its_own_group_s_step(backend):
    x = normal(9, 160) * np.float32([1e-30, 1, 0, 1e30, 1e-3]).repeat(32)
    identity = pack_int8(np.eye(160, dtype=np.int8), np.ones((160, 5), np.float16))
    (result,) = backend.linear(x, [identity], np.int32(9))
    assert (abs(np.asarray(result, float) - x) <= steps(x) / 2 + abs(x) * 2.0**-22).all()


def test_the_largest_products_neither_saturate_nor_wrap(backend):
    patterns = (np.arange(16)[:, None] >> np.arange(32) % 4 & 1).astype(bool)
    values, x = np.where(patterns, -128, 127), np.where(patterns, -127, 127)
    weight = pack_int8(values.astype(np.int8), np.ones((16, 1), np.float16))
    (result,) = backend.linear(x.astype(np.float32), [weight], np.int32(16))
    np.testing.assert_array_equal(result, x @ values.T)


def test_a_row_has_the_same_right_bits_in_any_batch(backend, kernels):
    x, bias, (weight, matrix) = normal(26, 107), normal(150), quantized(150, 107)
    kernels.configure(kernels.isa, 1)
    (whole,) = backend.linear(x, [weight], np.int32(26), [bias])
    assert_rows(whole, rounded(x) @ matrix.T + bias, 26)
    for live in range(26):
        kernels.configure(kernels.isa, 1 + live % 4)
        part = np.asarray(backend.linear(np.roll(x, live, 0), [weight], np.int32(live), [bias])[0])
        np.testing.assert_array_equal(part[:live], np.asarray(whole)[26 - live :])
        assert not part[live:].any()


def test_what_is_not_finite_shows_in_its_row_alone(backend):
    x, (weight, _) = normal(6, 70), quantized(20, 70)
    x[0, 3], x[2, 69], x[3, 40], x[4], x[5] = np.nan, -np.nan, -np.inf, 0, 1e-37
    (result,) = backend.linear(x, [weight], np.int32(6))
    assert np.isfinite(result).sum(axis=1).tolist() == [0, 20, 0, 0, 20, 20]


def test_one_jitted_call_takes_int8_and_float_weights(backend):
    x, plain = normal(3, 40), normal(7, 40)
    (first, a), (last, b) = quantized(5, 40), quantized(9, 40)
    linear = jax.jit(lambda weights: backend.linear(x, weights, np.int32(3)))
    results = linear([backend.prepare(first), plain, last])
    expected = rounded(x) @ a.T, x.astype(float) @ plain.T, rounded(x) @ b.T
    for result, wanted in zip(results, expected, strict=True):
        assert_rows(result, wanted, 3)


def test_embed_reads_the_stored_values(backend):
    (table, matrix), ids = quantized(101, 75), np.array([100, 0, 17, 17, 64, 5], np.int32)
    assert_rows(backend.embed(table, ids, np.int32(5)), matrix[ids], 5, tolerance=0)


def test_what_the_kernels_would_misread_is_refused():
    values, scales = np.zeros((4, 33), np.int8), np.zeros((4, 2), np.float16)
    with pytest.raises(TypeError, match="int8 and float32, expected int8 and float16"):
        pack_int8(values, scales.astype(np.float32))
    with pytest.raises(ValueError, match=r"has shape \(4, 1\), expected \(4, 2\)"):
        pack_int8(values, scales[:, :1])
