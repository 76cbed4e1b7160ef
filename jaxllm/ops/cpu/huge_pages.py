"""Keeps weights in huge pages on a CPU, interleaved over its NUMA nodes.

A decode step reads every weight once. From ordinary pages, it spends much of that time
translating addresses. Most tensors are too small for a huge page of their own, so they share.
"""

import contextlib
import math
import mmap
import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from jaxllm.cpu_kernels import library

ALIGNMENT = 64  # JAX uses host memory without copying it, if it is aligned like this
REGION_BYTES = 256 << 20  # only the part that is written costs memory


class HugePages:
    def __init__(self, platform: str) -> None:
        self._helps = platform == "cpu" and sys.platform == "linux"
        self._rest = np.empty(0, np.uint8)

    def adopt(self, tree: Any) -> Any:
        """Moves the arrays to huge pages, if that helps. A region lasts while an array uses it."""
        return jax.tree.map(self._move, tree) if self._helps else tree

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        """Allocates an array that JAX can use without a copy."""
        count = math.prod(shape) * np.dtype(dtype).itemsize
        size = count + -count % ALIGNMENT
        if size > len(self._rest):
            region = mmap.mmap(-1, max(size, REGION_BYTES), flags=mmap.MAP_PRIVATE)
            self._rest = np.frombuffer(region, np.uint8)
            with contextlib.suppress(library.KernelsUnavailableError):
                library.load().place(self._rest.ctypes.data, len(self._rest))
        home, self._rest = self._rest[:count], self._rest[size:]
        return np.ndarray(shape, dtype, home)

    def _move(self, array: jax.Array) -> jax.Array:
        if not isinstance(array.sharding, NamedSharding):
            return self._copy(array)
        parts = [self._copy(shard.data, shard.device) for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)

    def _copy(self, array: jax.Array, device: Any = None) -> jax.Array:
        home = self.zeros(array.shape, array.dtype)
        home.reshape(-1).view(np.uint8)[:] = np.asarray(array).reshape(-1).view(np.uint8)
        moved: jax.Array = jax.device_put(home, device)
        return moved
