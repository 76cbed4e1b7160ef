"""Rounds a matrix to a QuantizedWeight, a few rows at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.quantized import Format, QuantizedWeight, to_planes

PIECE = 1 << 20  # weights that are rounded at once
# A run's largest weight gets the lowest code, give or take these. Most runs gain from clipping it.
NUDGES = (0.0, -0.5, 0.5, 1.0)


def quantize(weight: Any, like: QuantizedWeight) -> QuantizedWeight:
    """In `like`'s format, as numpy arrays."""
    matrix = np.asarray(weight).reshape(-1, like.in_features)
    # Blocks are rounded alone, so one compiled shape serves every matrix.
    width = like.format.block
    if like.in_features % width:
        matrix = np.pad(matrix, [(0, 0), (0, -like.in_features % width)])
    blocks, count = matrix.reshape(-1, width), PIECE // width
    wanted, tree = jax.tree.flatten(like)
    results = [np.empty(leaf.shape, leaf.dtype) for leaf in wanted]
    for first in range(0, len(blocks), count):
        piece = blocks[first : first + count]
        padded = piece if len(piece) == count else np.pad(piece, [(0, count - len(piece)), (0, 0)])
        for result, part in zip(results, _round(padded, like.format), strict=True):
            result.reshape(len(blocks), -1)[first : first + count] = np.asarray(part)[: len(piece)]
    rounded: QuantizedWeight = jax.tree.unflatten(tree, results)
    return rounded


@functools.partial(jax.jit, static_argnums=1)
def _round(blocks: jax.Array, format: Format) -> list[jax.Array]:
    """The planes, the scales and any factors of [blocks, format.block]."""
    runs = blocks.astype(jnp.float32).reshape(len(blocks), -1, format.run or format.block)
    steps = _best_steps(runs, format.zero)
    if format.run:
        scales = (abs(steps).max(axis=1, keepdims=True) / 127).astype(jnp.float16)
        factors = _codes(steps, scales.astype(jnp.float32), 128)
        steps, arrays = factors * scales.astype(jnp.float32), [scales, factors.astype(jnp.int8)]
    else:
        scales = steps.astype(jnp.float16)
        steps, arrays = scales.astype(jnp.float32), [scales]
    codes = (_codes(runs, steps, format.zero) + format.zero).astype(jnp.uint8)
    return [*to_planes(codes.reshape(blocks.shape), format), *(x[..., 0] for x in arrays)]


def _best_steps(runs: jax.Array, zero: int) -> jax.Array:
    """For each run, the step between codes that leaves the least squared error, of a few tried."""
    high, low = runs.max(axis=-1, keepdims=True), runs.min(axis=-1, keepdims=True)
    largest = jnp.where(high > -low, high, low)
    best, most = largest / -zero, jnp.zeros_like(largest)
    for nudge in NUDGES:
        codes = _codes(runs, largest / -(zero + nudge), zero)
        overlap = (codes * runs).sum(axis=-1, keepdims=True)
        step = overlap / jnp.maximum((codes * codes).sum(axis=-1, keepdims=True), 1)
        explained = step * overlap
        best, most = jnp.where(explained > most, step, best), jnp.maximum(explained, most)
    return best


def _codes(x: jax.Array, step: jax.Array, zero: int) -> jax.Array:
    return jnp.rint(x * jnp.where(step == 0, 0, 1 / step)).clip(-zero, zero - 1)
