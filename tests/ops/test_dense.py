"""The kernels that do not touch the cache, each alone against float64."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, ndtr

DTYPES = [jnp.float32, jnp.float16, jnp.bfloat16]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_rows(actual, expected, live, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual[:live], expected[:live], rtol=tolerance, atol=tolerance)
    assert np.isfinite(actual).all()


@pytest.mark.slow_cases("xla-*-float16", "xla-*-float32", but=["xla-13-*"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "live", "features", "outs"),
    [
        (1, 1, 1, [1]),
        (1, 1, 577, [65, 16, 200]),
        (4, 0, 8, [8]),
        (13, 13, 31, [129]),
        (256, 203, 2051, [70, 3]),
    ],
)
def test_linear(backend, dtype, rows, live, features, outs):
    # Inputs that the weights' type holds exactly, since `xla` rounds them to it.
    x = normal(rows, features, dtype=dtype).astype(np.float32)
    weights = [(normal(out, features) / features**0.5).astype(dtype) for out in outs]
    results = backend.linear(x, [backend.prepare(w) for w in weights], np.int32(live))
    for result, weight in zip(results, weights, strict=True):
        assert_rows(result, x.astype(float) @ weight.astype(float).T, live)


def test_linear_at_every_tile_height(backend):
    x, weight, bias = normal(26, 43), normal(150, 43), normal(150)
    for live in range(27):
        plain, biased = backend.linear(x, [weight] * 2, np.int32(live), [None, bias])
        assert_rows(plain, x.astype(float) @ weight.astype(float).T, live)
        assert_rows(biased, x.astype(float) @ weight.astype(float).T + bias, live)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_reads_the_stored_values(backend, dtype):
    table, ids = normal(101, 37, dtype=dtype), np.array([100, 0, 17, 17, 64, 5], np.int32)
    table[17, :3] = 2**-20, -(2**-24), 65504  # at float16's limits
    result = backend.embed(backend.prepare(backend.prepare(table)), ids, np.int32(5))
    assert_rows(result, table.astype(float)[ids], 5, tolerance=0)


@pytest.mark.parametrize("centred", [False, True], ids=["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(("rows", "parts", "width"), [(1, 1, 1), (3, 5, 17), (90, 1, 577)])
def test_norm(backend, rows, parts, width, centred):
    x = normal(rows + 1, parts * width) * 0.01 + 0.03
    gain, bias = normal(2, width, dtype=jnp.bfloat16)
    wide = x.astype(float).reshape(-1, width)
    wide -= centred * wide.mean(-1, keepdims=True)
    expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-4) * gain.astype(float)
    expected = (expected + centred * bias.astype(float)).reshape(x.shape)
    result = backend.norm(x, gain, bias if centred else None, 1e-4, np.int32(rows))
    assert_rows(result, expected, rows)


@pytest.mark.parametrize(("head_dim", "half"), [(2, 1), (64, 32), (100, 50), (96, 19)])
def test_rotate(backend, head_dim, half):
    inputs, angles = (normal(7, 6, head_dim), normal(7, 2, head_dim)), normal(7, half)
    results = backend.apply_rope(*inputs, np.cos(angles), np.sin(angles), np.int32(5))
    for result, x in zip(results, inputs, strict=True):
        real, imaginary, rest = np.split(x.astype(float), [half, 2 * half], axis=-1)
        turned = (real + 1j * imaginary) * np.exp(1j * angles.astype(float))[:, None]
        assert_rows(result, np.concatenate([turned.real, turned.imag, rest], axis=-1), 5)


ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu": lambda x: x * ndtr(x),
    "relu": lambda x: x * (x > 0),
    "sigmoid": expit,
}


@pytest.mark.parametrize(("rows", "width"), [(2, 5), (70, 333)])
def test_elementwise_operations(backend, rows, width):
    x, y, live = normal(rows, width) * 8, normal(width, rows).T.copy(), np.int32(rows - 1)
    x[0, :3] = -200, 200, 0
    wide = x.astype(float)
    for kind, function in ACTIVATIONS.items():
        assert_rows(backend.activate(kind, x, None, live), function(wide), live, 2e-6)
        assert_rows(backend.activate(kind, x, y, live), function(wide) * y, live, 2e-6)
        assert np.isnan(backend.activate(kind, x * np.nan, None, live)[0]).all()
    assert_rows(backend.soft_cap(x, 7.0, live), 7 * np.tanh(wide / 7), live, 2e-6)
    assert_rows(backend.add(x, y, live), wide + y, live, 1e-7)
