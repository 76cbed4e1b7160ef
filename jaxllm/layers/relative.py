"""The relative-position buckets of T5, which MPNet has too."""

import math

import numpy as np
from numpy.typing import NDArray


def buckets(count: int, farthest: int, *, both_ways: bool) -> NDArray[np.int_]:
    """The bucket of each key, from `farthest` places before its query to as many after it."""
    ahead = np.arange(-farthest, farthest + 1)
    if both_ways:
        return _buckets(abs(ahead), count // 2, farthest) + count // 2 * (ahead > 0)
    return _buckets(np.maximum(-ahead, 0), count, farthest)


def _buckets(distances: NDArray[np.int_], count: int, farthest: int) -> NDArray[np.int_]:
    """Maps distances to relative-position buckets, in float32 as in training.

    Half of the buckets hold one distance each, and the others grow geometrically.
    """
    exact = count // 2
    growth = np.log(np.maximum(distances, exact).astype(np.float32) / np.float32(exact))
    wide = growth / np.float32(math.log(farthest / exact)) * np.float32(count - exact)
    return np.where(distances < exact, distances, np.minimum(exact + wide.astype(int), count - 1))
