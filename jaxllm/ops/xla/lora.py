"""`Backend.add_lora` in plain JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxllm.ops.xla.attention import matmul

Array = jax.Array


def gathered(x: Array, down: Array, up: Array, ids: Array) -> Array:
    """What the adapters add, with each row's own matrices gathered. It suits a few rows."""
    down, up, own = jnp.asarray(down), jnp.asarray(up), jnp.clip(ids, 0, len(down) - 1)
    low = matmul("ti,tri->tr", x.astype(down.dtype), down[own])
    return matmul("tr,tro->to", low.astype(up.dtype), up[own])


def joined(
    x: Array,
    down: Array,
    up: Array,
    ids: Array,
    multiply: Callable[[Array, Array], Array] = lambda x, weight: matmul("ti,oi->to", x, weight),
) -> Array:
    """What the adapters add, with every row going through all of them, joined by rank."""
    (count, rank, _), own = down.shape, jnp.clip(ids, 0, len(down) - 1)
    low = multiply(x.astype(down.dtype), jnp.reshape(down, (count * rank, -1)))
    low = jnp.where(own[:, None] == jnp.arange(count * rank) // rank, low, 0)
    finite = jnp.isfinite(up)  # or the zeros of other adapters' rows would turn NaN
    safe = jnp.where(finite, up, 0).reshape(count * rank, -1)
    return jnp.where(finite.all(axis=1)[own], multiply(low.astype(up.dtype), safe.T), jnp.nan)


def add(y: Array, change: Array, ids: Array, count: int, live: Array) -> Array:
    """Adds the change to the live rows that have one of the `count` adapters."""
    adapted = (ids >= 0) & (ids < count) & (jnp.arange(len(y)) < live)
    return (y + jnp.where(adapted[:, None], change, 0)).astype(y.dtype)
