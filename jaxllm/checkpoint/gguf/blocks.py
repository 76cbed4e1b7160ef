"""Moves the bits of GGUF's blocks into a QuantizedWeight's arrays. No value changes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf.quants import Q4_K
from numpy.typing import NDArray

from jaxllm.checkpoint.gguf import grids
from jaxllm.checkpoint.gguf.grids import fields
from jaxllm.quantized import FORMATS, to_planes

Array = NDArray[Any]
# It takes an array of blocks, and gives a QuantizedWeight's leaves in their order.
Split = Callable[[Array], list[Array]]

# Q5_0 has feature i in bit i. This is where the eight that share its first byte go in a plane.
_SCATTERED = sum(
    (np.arange(256, dtype=np.uint32) >> i & 1) << (i % 4 * 8 + i // 4) for i in range(8)
)


def split_blocks(data: Array, name: str) -> list[Array]:
    """Splits whole blocks into the leaves of a QuantizedWeight, each as flat bytes."""
    dtype, split = BLOCKS[name]
    blocks = data.reshape(-1).view(dtype)
    leaves = split(blocks)
    if "low" not in (dtype.names or ()):  # its first leaf has a byte for each code
        leaves[:1] = to_planes(leaves[0].reshape(len(blocks), -1), FORMATS[name])
    return [np.ascontiguousarray(leaf).reshape(-1).view(np.uint8) for leaf in leaves]


def _in_groups(blocks: Array) -> list[Array]:
    """For the types whose blocks of 32 already have their low bits as a plane has."""
    names, leaves = blocks.dtype.fields or (), [blocks["low"]]
    if "high" in names:
        parts = [np.take(_SCATTERED, blocks["high"][:, i]) << 2 * i for i in range(4)]
        leaves.append(np.bitwise_or.reduce(parts))
    return [*leaves, blocks["scale"], *([-blocks["least"]] if "least" in names else [])]


def _q4_k_or_q5_k(blocks: Array) -> list[Array]:
    high = [_regroup(blocks["high"], 1, 8)] if "high" in (blocks.dtype.fields or ()) else []
    factors, floors = Q4_K.get_scale_min(blocks["six_bits"])
    low = _regroup(blocks["low"], 4, 8)
    return [low, *high, blocks["scale"], factors, blocks["floor_scale"], floors]


def _q6_k(blocks: Array) -> list[Array]:
    planes = _regroup(blocks["low"], 4, 16), _regroup(blocks["high"], 2, 8)
    return [*planes, blocks["scale"], blocks["factors"]]


def _q3_k(blocks: Array) -> list[Array]:
    factors = fields(blocks["factors"], 4, 8) | fields(blocks["high_factors"], 2, 4) << 4
    planes = _regroup(blocks["low"], 2, 8), _regroup(blocks["high"], 1, 8)
    return [*planes, blocks["scale"], factors - 32]


def _q2_k(blocks: Array) -> list[Array]:
    low, both = _regroup(blocks["low"], 2, 8), blocks["factors"]
    return [low, blocks["scale"], both & 15, blocks["floor_scale"], both >> 4]


def _iq4_xs(blocks: Array) -> list[Array]:
    factors = fields(blocks["factors"], 4) | fields(blocks["high_factors"], 2) << 4
    return [blocks["low"], blocks["scale"], factors - 32]


def _tq1_0(blocks: Array) -> list[Array]:
    """A byte is a fraction in base three, whose leading digits are the codes."""
    powers, codes = 3 ** np.arange(5, dtype=np.uint8)[:, None], []
    for first, end, digits in (0, 32, 5), (32, 48, 5), (48, 52, 4):
        fractions = blocks["trits"][:, None, first:end] * powers[:digits]
        codes.append((fractions.astype(np.uint16) * 3 >> 8).reshape(len(blocks), -1))
    return [np.concatenate(codes, axis=1).astype(np.uint8), blocks["scale"]]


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


def _block(split: Split, *parts: Any) -> tuple[np.dtype[Any], Split]:
    return np.dtype(list(parts)), split


def _words(name: str, count: int) -> tuple[str, str, int]:
    """Codes are moved four bytes at a time."""
    return name, "<u4", count


def _bytes(name: str, count: int) -> tuple[str, str, int]:
    return name, "u1", count


SCALE, FLOOR_SCALE, LEAST = ("scale", "<f2"), ("floor_scale", "<f2"), ("least", "<f2")
NIBBLES, FIFTH_BITS = _words("low", 4), _bytes("high", 4)
K_HEAD = SCALE, FLOOR_SCALE, _bytes("six_bits", 12)

# Each type's block, field by field. `low` and `high` hold a code's two planes.
BLOCKS = {
    "Q8_0": _block(
        lambda b: [b["low"] ^ np.uint32(0x80808080), b["scale"]], SCALE, _words("low", 8)
    ),
    "Q5_0": _block(_in_groups, SCALE, FIFTH_BITS, NIBBLES),
    "Q5_1": _block(_in_groups, SCALE, LEAST, FIFTH_BITS, NIBBLES),
    "Q4_0": _block(_in_groups, SCALE, NIBBLES),
    "Q4_1": _block(_in_groups, SCALE, LEAST, NIBBLES),
    "IQ4_NL": _block(_in_groups, SCALE, NIBBLES),
    "MXFP4": _block(_in_groups, ("scale", "u1"), NIBBLES),
    "Q2_0": _block(lambda b: [fields(b["codes"], 2), b["scale"]], SCALE, _bytes("codes", 16)),
    "Q1_0": _block(lambda b: [fields(b["signs"], 1) << 1, b["scale"]], SCALE, _bytes("signs", 16)),
    "TQ2_0": _block(lambda b: [_regroup(b["low"], 2, 8), b["scale"]], _words("low", 16), SCALE),
    "TQ1_0": _block(_tq1_0, _bytes("trits", 52), SCALE),
    "Q6_K": _block(_q6_k, _words("low", 32), _words("high", 16), _bytes("factors", 16), SCALE),
    "Q5_K": _block(_q4_k_or_q5_k, *K_HEAD, _words("high", 8), _words("low", 32)),
    "Q4_K": _block(_q4_k_or_q5_k, *K_HEAD, _words("low", 32)),
    "Q3_K": _block(
        _q3_k,
        *(_words("high", 8), _words("low", 16)),
        *(_bytes("factors", 8), _bytes("high_factors", 4), SCALE),
    ),
    "Q2_K": _block(_q2_k, _bytes("factors", 16), _words("low", 16), SCALE, FLOOR_SCALE),
    "IQ4_XS": _block(
        _iq4_xs, SCALE, _bytes("high_factors", 2), _bytes("factors", 4), _words("low", 32)
    ),
    "IQ3_S": _block(
        grids.iq3_s,
        *(SCALE, _bytes("points", 64), _bytes("high_points", 8)),
        *(_bytes("signs", 32), _bytes("factors", 4)),
    ),
    "IQ3_XXS": _block(grids.iq3_xxs, SCALE, _bytes("points", 64), _words("signs", 8)),
    "IQ2_S": _block(
        grids.iq2_s,
        *(SCALE, _bytes("points", 32), _bytes("signs", 32)),
        *(_bytes("high_points", 8), _bytes("factors", 8)),
    ),
    "IQ2_XS": _block(grids.iq2_xs, SCALE, ("points", "<u2", 32), _bytes("factors", 8)),
    "IQ2_XXS": _block(grids.iq2_xxs, SCALE, ("groups", [_bytes("points", 4), ("signs", "<u4")], 8)),
    "IQ1_M": _block(
        grids.iq1_m, _bytes("points", 32), _bytes("high_points", 16), ("factors", "<u2", 4)
    ),
    "IQ1_S": _block(grids.iq1_s, SCALE, _bytes("points", 32), ("groups", "<u2", 8)),
}
