"""Attention over a flat list of tasks: two batched matmuls, and a scatter that merges the tasks.

This is split-K attention: a tile's keys are divided among several tasks.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.metal_plugin.tasks import TaskList

# These are finite, because Metal's fast math promises nothing about infinities.
UNSEEN, FLOOR = -2e30, -1e30


def attend(
    queries: jax.Array,  # [tokens, heads, head_dim]
    keys: jax.Array,  # float32 [tasks, keys, kv_heads, head_dim]
    values: jax.Array,
    tasks: TaskList,
    *,
    scale: float,
    soft_cap: float | None = None,
    slopes: jax.Array | None = None,  # [heads]
    biases: jax.Array | None = None,  # [heads, 2 * farthest + 1]
    sinks: jax.Array | None = None,  # [heads]
    sdpa: Callable[..., jax.Array] | None = None,  # a plugin's fused attention
) -> jax.Array:
    (count, tile, span), (_, heads, head_dim) = tasks.seen.shape, queries.shape
    # The query heads of a KV head share its matmuls, so keys are never repeated.
    q = queries.astype(jnp.float32)[tasks.rows].swapaxes(1, 2)
    q = q.reshape(count, keys.shape[2], -1, head_dim)
    # Unused slots may hold NaN, which a zero weight would not cancel.
    k, v = keys.swapaxes(1, 2), jnp.where(tasks.used[..., None, None], values, 0).swapaxes(1, 2)

    is_plain = k.shape == v.shape and all(x is None for x in (soft_cap, slopes, biases, sinks))
    if sdpa and count == tile == 1 and is_plain:
        mixed = sdpa(q, k, v, scale=scale, mask=tasks.seen[:, None])
    else:
        scores = _matmul(q * scale, k, 3).reshape(count, heads, tile, span)
        if soft_cap is not None:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        if slopes is not None:
            scores -= slopes[:, None, None] * tasks.distances[:, None].astype(jnp.float32)
        if biases is not None:
            farthest = biases.shape[1] // 2
            columns = farthest - tasks.distances.clip(-farthest, farthest)
            scores += biases.T[columns].transpose(0, 3, 1, 2)
        mixed = _mix(jnp.where(tasks.seen[:, None], scores, UNSEEN), v, tasks, sinks)

    rows = mixed.reshape(-1, heads, tile, v.shape[3]).swapaxes(1, 2).reshape(-1, heads, v.shape[3])
    return jnp.where(tasks.real[:, None, None], rows[tasks.places], 0).astype(queries.dtype)


def _mix(
    scores: jax.Array, values: jax.Array, tasks: TaskList, sinks: jax.Array | None
) -> jax.Array:
    """Returns the softmax-weighted values [tiles, heads, queries, head_dim].

    A tile's tasks first agree on its top score, and then add up.
    """
    count, num_tiles = len(scores), len(tasks.counts)
    floor = FLOOR if sinks is None else sinks[:, None, None]
    top = tops = jnp.maximum(scores.max(axis=-1, keepdims=True), floor)
    if count > 1:
        tops = jnp.full((num_tiles, *top.shape[1:]), FLOOR, jnp.float32).at[tasks.tiles].max(top)
        top = tops[tasks.tiles]
    weights = jnp.exp(scores - top)
    mixed = _matmul(weights.reshape(*values.shape[:2], -1, scores.shape[3]), values, 2)
    mixed, total = mixed.reshape(*scores.shape[:3], -1), weights.sum(axis=-1, keepdims=True)
    if count > 1:
        mixed, total = (
            jnp.zeros((num_tiles, *x.shape[1:]), jnp.float32).at[tasks.tiles].add(x)
            for x in (mixed, total)
        )
    if sinks is not None:
        total += jnp.exp(jnp.minimum(floor - tops, 0))  # an unused tile has no top
    return mixed / jnp.maximum(total, 1)  # the top score alone weighs 1


def _matmul(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
    """Contracts a's last axis with one of b's, for each task and KV head."""
    return lax.dot_general(a, b, (((3,), (axis,)), ((0, 1), (0, 1))), lax.Precision.HIGHEST)
