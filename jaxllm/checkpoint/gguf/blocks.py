"""Moves the bits of GGUF's blocks into a QuantizedWeight's arrays. No value changes."""

from typing import Any

import numpy as np
from gguf.quants import Q4_K
from numpy.typing import NDArray

Array = NDArray[Any]

# Codes are moved four bytes at a time. `low` and `high` are their two planes.
_K_SCALES = [("scale", "<f2"), ("floor_scale", "<f2"), ("six_bits", "u1", 12)]
BLOCKS: dict[str, np.dtype[Any]] = {
    "Q8_0": np.dtype([("scale", "<f2"), ("low", "<u4", 8)]),
    "Q4_0": np.dtype([("scale", "<f2"), ("low", "<u4", 4)]),
    "Q5_0": np.dtype([("scale", "<f2"), ("high", "u1", 4), ("low", "<u4", 4)]),
    "Q4_K": np.dtype([*_K_SCALES, ("low", "<u4", 32)]),
    "Q5_K": np.dtype([*_K_SCALES, ("high", "<u4", 8), ("low", "<u4", 32)]),
    "Q6_K": np.dtype(
        [("low", "<u4", 32), ("high", "<u4", 16), ("factors", "i1", 16), ("scale", "<f2")]
    ),
}
# Q5_0 has feature i in bit i. This is where the eight that share its first byte go in a plane.
_SCATTERED = sum(
    (np.arange(256, dtype=np.uint32) >> i & 1) << (i % 4 * 8 + i // 4) for i in range(8)
)


def split_blocks(data: Array, format: str) -> list[Array]:
    """Splits whole blocks into the leaves of a QuantizedWeight, each as flat bytes."""
    blocks = data.reshape(-1).view(BLOCKS[format])
    low, scales = blocks["low"], blocks["scale"]
    if format == "Q8_0":
        leaves = [low ^ np.uint32(0x80808080), scales]  # from signed codes
    elif format == "Q4_0":
        leaves = [low, scales]
    elif format == "Q5_0":
        parts = (np.take(_SCATTERED, blocks["high"][:, i]) << 2 * i for i in range(4))
        leaves = [low, sum(parts), scales]
    elif format == "Q6_K":
        leaves = [_regroup(low, 4, 16), _regroup(blocks["high"], 2, 8), scales, blocks["factors"]]
    else:
        high = [_regroup(blocks["high"], 1, 8)] if format == "Q5_K" else []
        factors, floors = Q4_K.get_scale_min(blocks["six_bits"])
        leaves = [_regroup(low, 4, 8), *high, scales, factors, blocks["floor_scale"], floors]
    return [np.ascontiguousarray(leaf).reshape(-1).view(np.uint8) for leaf in leaves]


def _regroup(words: Array, bits: int, span: int) -> Array:
    """Reorders GGUF's codes into a plane [blocks, words].

    Both put consecutive features in the same bits of a run of words, and then move to higher bits.
    GGUF's run is `span` words long, and a plane's is `bits` words.
    """
    count, mask = len(words), np.uint32(0x01010101 * ((1 << bits) - 1))
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    across = np.ascontiguousarray(words.T)  # numpy is quick only along a long last axis
    fields = across.reshape(-1, 1, span, count) >> shifts
    fields &= mask
    fields = fields.reshape(-1, len(shifts), bits, count)
    fields <<= shifts
    plane: Array = np.bitwise_or.reduce(fields, axis=1).reshape(-1, count).T
    return plane
