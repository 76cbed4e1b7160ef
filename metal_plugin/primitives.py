"""Stand-ins for the JAX operations that some Metal plugin lacks or gets wrong."""

import jax
import jax.numpy as jnp
from jax import lax


def matmul(x: jax.Array, weight: jax.Array, wide: bool) -> jax.Array:
    """float32 x @ weight.T, over any first axis that they share. Both sides get one type."""
    last = weight.ndim - 1
    axes = ((last,), (last,)), (tuple(range(last - 1)),) * 2
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    result = jnp.float32 if wide else weight.dtype
    y = lax.dot_general(x.astype(weight.dtype), weight, axes, precision, result)
    return y.astype(jnp.float32)


def first_true(flags: jax.Array) -> jax.Array:
    """Finds each row's first true flag, or its last place if there is none.

    `argmax` would reduce two arrays at once, which not every plugin can.
    """
    places = jnp.arange(flags.shape[1], dtype=jnp.int32)
    return jnp.where(flags, places, flags.shape[1] - 1).min(axis=1)


def top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Like `lax.top_k` on [rows, width]. Integers are sorted, which needs no comparator for NaN."""
    bits = lax.stop_gradient(x).view(jnp.int32)
    falling = jnp.where(bits < 0, bits & 0x7FFFFFFF, ~bits)
    index = lax.broadcasted_iota(jnp.int32, x.shape, 1)
    places = lax.sort((falling, index), num_keys=1, is_stable=True)[1][:, :count]
    return x[jnp.arange(len(x))[:, None], places], places


def cumsum_rows(flags: jax.Array) -> jax.Array:
    """`cumsum` along axis 0, as a matmul: zeros and ones multiply exactly at any precision."""
    index = jnp.arange(len(flags))
    earlier = (index <= index[:, None]).astype(jnp.float32)
    return (earlier @ flags.astype(jnp.float32)).astype(jnp.int32)


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU, with erfc from Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    t, series = 1 / (1 + 0.3275911 * 0.5**0.5 * jnp.abs(x)), jnp.zeros_like(x)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    tail = series * jnp.exp(-0.5 * x * x) / 2
    return x * jnp.where(x < 0, tail, 1 - tail)
