"""The IQ1 to IQ3 types, in which a run of four or eight weights is a point of a grid.

A grid's coordinates take only a few sizes. So each weight becomes a code of its own, which has the
index of its size and then a sign bit. Each function gives codes, scales and factors.
"""

import functools
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

Array = NDArray[Any]

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
SIGNS = _BITS.view(np.uint64).ravel()  # a byte for each of eight bits
# With seven sign bits, the eighth makes their number even.
EVEN_SIGNS = SIGNS[np.arange(128) | _BITS[:128].sum(axis=1, dtype=np.int64) % 2 << 7]


def fields(data: Array, bits: int, span: int = 1, count: int | None = None) -> Array:
    """Splits each element of [blocks, n] into `count` fields, or into as many as it holds.

    Each run of `span` elements gives its lowest fields first, and then the next higher ones.
    """
    shifts = np.arange(count or 8 * data.itemsize // bits, dtype=data.dtype)[:, None] * bits
    split: Array = data.reshape(len(data), -1, 1, span) >> shifts & (1 << bits) - 1
    return split.reshape(len(data), -1)


def iq3_s(blocks: Array) -> list[Array]:
    points = blocks["points"] | fields(blocks["high_points"], 1).astype(np.uint16) << 8
    codes = _sizes("IQ3_S", points) | SIGNS[blocks["signs"]] << 3
    return [codes.view(np.uint8), blocks["scale"], _odd(fields(blocks["factors"], 4))]


def iq3_xxs(blocks: Array) -> list[Array]:
    signs = EVEN_SIGNS[fields(blocks["signs"], 7)]
    codes = _sizes("IQ3_XXS", blocks["points"]) | signs << 3
    return [codes.view(np.uint8), blocks["scale"], _odd(blocks["signs"] >> 28)]


def iq2_s(blocks: Array) -> list[Array]:
    points = blocks["points"] | fields(blocks["high_points"], 2).astype(np.uint16) << 8
    codes = _sizes("IQ2_S", points) | SIGNS[blocks["signs"]] << 2
    return [codes.view(np.uint8), blocks["scale"], _odd(fields(blocks["factors"], 4))]


def iq2_xs(blocks: Array) -> list[Array]:
    codes = _sizes("IQ2_XS", blocks["points"] & 511) | EVEN_SIGNS[blocks["points"] >> 9] << 2
    return [codes.view(np.uint8), blocks["scale"], _odd(fields(blocks["factors"], 4))]


def iq2_xxs(blocks: Array) -> list[Array]:
    points, signs = blocks["groups"]["points"], blocks["groups"]["signs"]
    codes = _sizes("IQ2_XXS", points) | EVEN_SIGNS[fields(signs, 7)] << 2
    return [codes.view(np.uint8), blocks["scale"], _odd(signs >> 28).repeat(2, axis=1)]


def iq1_s(blocks: Array) -> list[Array]:
    """Here and in IQ1_M, the sign is that of a shift, which a whole point shares."""
    groups = blocks["groups"]
    points = blocks["points"] | fields(groups, 3, count=4) << 8
    codes = _sizes("IQ1_S", points) | SIGNS[255 * (groups >> 15)].repeat(4, axis=1) << 2
    return [codes.view(np.uint8), blocks["scale"], _odd(groups >> 12 & 7).repeat(2, axis=1)]


def iq1_m(blocks: Array) -> list[Array]:
    high, words = fields(blocks["high_points"], 4).astype(np.uint16), blocks["factors"]
    codes = _sizes("IQ1_S", blocks["points"] | (high & 7) << 8) | SIGNS[255 * (high >> 3)] << 2
    # The float16 scale lies in the top four bits of each word.
    scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    return [codes.view(np.uint8), scales, _odd(fields(words, 3, count=4))]


def _odd(numbers: Array) -> Array:
    return np.asarray(2 * numbers + 1, np.int8)


def _sizes(name: str, points: Array) -> Array:
    """Returns uint64 [blocks, 32], in which each byte is the index of a weight's size."""
    sizes: Array = np.take(_grid(name), points).reshape(len(points), -1).view(np.uint64)
    return sizes


@functools.cache
def _grid(name: str) -> Array:
    """The gguf library's grid, with an element for each point."""
    kind = getattr(quants, name)
    kind.init_grid()
    indices: Array = np.searchsorted(kind.grid_map, kind.grid).astype(np.uint8)
    return indices.view(f"u{indices.shape[-1]}").ravel()
