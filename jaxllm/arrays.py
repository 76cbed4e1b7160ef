"""Small helpers on arrays. Prefix sums are made of plain sums, since some devices lack `cumsum`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def running_total(x: jax.Array) -> jax.Array:
    """Like `cumsum` along the last axis, at a cost of its length squared."""
    places = jnp.arange(x.shape[-1])
    return jnp.where(places <= places[:, None], x[..., None, :], 0).sum(axis=-1, dtype=x.dtype)


def owners(ends: jax.Array, count: int) -> jax.Array:
    """Which group each of `count` items is in, given where groups end. The last takes the rest."""
    return (ends[:-1] <= jnp.arange(count)[:, None]).sum(axis=1, dtype=jnp.int32)


def reduce_runs(
    combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, lasts: Any, counts: Any
) -> jax.Array:
    """Combines each run of counts[i] rows of x [rows, width] that ends at row lasts[i].

    A run is put together from windows whose sizes are the bits of its count. So its order depends
    on nothing but that count, on any device, which gives batch invariance. Counts are at least 1.
    """
    result, size = jnp.zeros((len(lasts), x.shape[1]), x.dtype), 1
    while size <= len(x):
        taken = counts % size  # the run's last rows, which smaller windows have covered
        window = x[jnp.maximum(lasts - taken, 0)]
        joined = jnp.where(taken[:, None] > 0, combine(window, result), window)
        result = jnp.where(counts[:, None] // size % 2 > 0, joined, result)
        x = jnp.concatenate([x[:size], combine(x[:-size], x[size:])])
        size *= 2
    return result
