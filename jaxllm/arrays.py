"""Small helpers on arrays. Prefix sums are made of plain sums, since some devices lack `cumsum`."""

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
