"""Rounds a matrix to a QuantizedWeight, on the host.

numpy does this many times faster than XLA:CPU, in pieces that stay in the processor's cache.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm import host
from jaxllm.errors import ArgumentError
from jaxllm.quantized import QuantFormat, QuantizedWeight, to_planes

PIECE = 1 << 17  # weights that a thread rounds at once
# How many steps wider than the codes a run's range is first taken to be.
NUDGES = (0.0, -0.5, 0.5, 1.0)

Array = NDArray[Any]


def can_round(format: QuantFormat) -> bool:
    needs_tool = format.table or format.has_zero_points or format.is_reordered
    return not needs_tool and (format.is_float8 or not format.is_float)


def quantize(weight: Any, like: QuantizedWeight) -> QuantizedWeight:
    """Quantizes a matrix to the format of `like`. The result holds numpy arrays."""
    if not can_round(like.format):
        raise ArgumentError(
            f"weights cannot be rounded to {like.format}, which takes a tool of its own; give "
            "weights that are in that format already"
        )
    matrix, block = np.asarray(weight).reshape(-1, like.in_features), like.format.block
    wanted, tree = jax.tree.flatten(like)
    results = [np.empty(leaf.shape, leaf.dtype) for leaf in wanted]
    round_blocks = _round_float8 if like.format.is_float8 else _round
    count = max(PIECE // like.in_features, 1)

    def round_rows(first: int) -> None:
        rows = matrix[first : first + count].astype(np.float32)
        if like.in_features % block:
            rows = np.pad(rows, [(0, 0), (0, -like.in_features % block)])
        with np.errstate(all="ignore"):  # a value that is not finite ends up in the scales
            parts = round_blocks(rows.reshape(-1, block), like.format)
        for result, part in zip(results, parts, strict=True):
            result.reshape(len(matrix), -1)[first : first + count] = part.reshape(len(rows), -1)

    with ThreadPoolExecutor(host.available_cores()) as pool:
        list(pool.map(round_rows, range(0, len(matrix), count)))
    rounded: QuantizedWeight = jax.tree.unflatten(tree, results)
    return rounded


def is_rounding_of(weight: QuantizedWeight, matrix: Array) -> bool:
    """Whether quantizing explains how the two differ. One retrained row is enough to tell.

    Rounding moves a weight by at most half of the step between two codes, and by 0.29 of it on
    average. That leaves room for the few weights that a quantizer clips to get a finer step.
    """
    errors, limits = _errors_and_limits(weight, matrix)
    return bool((errors <= limits).all())


@jax.jit
def _errors_and_limits(weight: QuantizedWeight, matrix: Array) -> tuple[jax.Array, jax.Array]:
    def row_rms(rows: Any) -> jax.Array:
        return jnp.sqrt(jnp.square(rows).mean(axis=-1))

    format = weight.format
    values = jnp.sort(format.decode(jnp.arange(2**format.bits)))
    wide = weight.map_scales(lambda array, _, widen: widen(array))
    steps, multiples = wide.scales * jnp.diff(values).max(), 2**format.bits
    if format.run:
        steps = steps.repeat(format.block // format.run, axis=-1) * wide.factors
        multiples *= 64
    underflow = multiples * 2**-25  # the scale of a row that is nearly zero is lost in float16
    return row_rms(weight.dequantize() - matrix), jnp.maximum(row_rms(steps) / 2, underflow)


def _round_float8(blocks: Array, format: QuantFormat) -> list[Array]:
    """Each block's largest weight gets the largest code."""
    scales = abs(blocks).max(axis=1, keepdims=True) / np.float32(448)
    values = np.clip(blocks / np.maximum(scales, np.float32(1e-37)), -448, 448)
    return [values.astype(jnp.float8_e4m3fn).view(np.uint8), scales]


def _round(blocks: Array, format: QuantFormat) -> list[Array]:
    """Returns the arrays of a QuantizedWeight with one block in each row."""
    # Runs lie along the first axis, so that sums over them vectorize.
    runs = blocks.reshape(-1, format.run or format.block).T.copy()
    arrays: list[Array] = []

    def store(values: Array) -> Array:
        """Adds the arrays that hold a value for each run, and gives what they stand for."""
        values = values.reshape(len(blocks), -1)
        scales = abs(values).max(axis=1, keepdims=True) / 127 if format.run else values
        arrays.append(scales.astype(jnp.dtype(format.scale_dtype)))
        kept = arrays[-1].astype(np.float32)
        if format.run:
            arrays.append(_nearest(values, kept, -127, 127).astype(np.int8))
            kept = kept * arrays[-1]
        return kept.ravel()

    steps, floors = _fit(runs, format)
    steps = store(steps)
    if format.has_floors:
        runs += store(floors)
    codes = (_nearest(runs, steps, *_limits(format)) + format.zero).astype(np.uint8)
    return [*to_planes(codes.T.reshape(blocks.shape), format), *arrays]


def _fit(runs: Array, format: QuantFormat) -> tuple[Array, Array]:
    """Finds each run's step between codes, and its floor, with the least squared error.

    Each of a few trial steps fixes the codes, and least squares give their best step and floor.
    """
    high, low, (least, most) = runs.max(axis=0), runs.min(axis=0), _limits(format)
    mean = runs.mean(axis=0) if format.has_floors else np.zeros_like(high)
    centred, fits = runs - mean if format.has_floors else runs, []
    for nudge in NUDGES:
        if format.has_floors:
            guess = (high - low) / (most + nudge)
            codes = _nearest(runs - (high + low - guess * most) / 2, guess, least, most)
        else:  # the largest gets the lowest code, which has no opposite
            codes = _nearest(runs, np.where(high > -low, high, low) / (least - nudge), least, most)
        middle = codes.mean(axis=0) if format.has_floors else mean
        overlap = np.einsum("rn,rn->n", codes, centred)
        spread = np.einsum("rn,rn->n", codes, codes) - len(runs) * middle**2
        step = overlap / np.maximum(spread, 0.5)
        fits.append((step * overlap, step, step * middle - mean))
    explained, steps, floors = np.stack(fits, axis=1)
    best = explained.argmax(axis=0), np.arange(len(high))
    return steps[best], floors[best]


def _limits(format: QuantFormat) -> tuple[int, int]:
    return -format.zero, 2**format.bits - 1 - format.zero


def _nearest(x: Array, step: Array, least: int, most: int) -> Array:
    codes: Array = x * np.where(abs(step) < 1e-30, 0, 1 / step)
    return np.clip(np.rint(codes, out=codes), least, most, out=codes)
