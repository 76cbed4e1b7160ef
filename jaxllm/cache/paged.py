"""PagedKVCache: every sequence's keys, values and other state, as an immutable pytree of blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxllm.cache.layout import CacheLayout, Contents
from jaxllm.cache.specs import KeysAndValues, Latent
from jaxllm.errors import ArgumentError
from jaxllm.ops.backend import Backend, BlockSpec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKVCache:
    """Axis 0 of each array is the block. The layout inside a block is the backend's.

    Block 0 is the null block: padding may write to it, and no sequence owns it. Updates return a
    new cache, and happen in place when the old one is donated to `jax.jit`.
    """

    layers: tuple[jax.Array, ...]  # the arrays; `layout` says which are each layer's
    backend: Backend = field(metadata={"static": True})
    layout: CacheLayout = field(metadata={"static": True})

    @classmethod
    def create(
        cls, backend: Backend, layout: CacheLayout, num_blocks: Sequence[int], lazy: bool = False
    ) -> Self:
        """`num_blocks` has the size of each pool, its null block included.

        A lazy cache has undefined contents, and on a CPU takes memory only as it is written.
        """
        allocate: Any = backend.allocate if lazy else jnp.zeros
        blocks = ((_block(backend, layout, contents), pool) for contents, pool in layout.arrays)
        layers = (allocate((num_blocks[pool], *x.shape), x.dtype) for x, pool in blocks)
        return cls(tuple(layers), backend, layout)

    @property
    def num_blocks(self) -> int:
        return len(jax.tree.leaves(self.layers)[0])

    @property
    def block_size(self) -> int:
        return self.layout.block_size

    @property
    def dtype(self) -> Any:
        """The type of its keys and values, however they are stored."""
        return self.layout.dtype

    def pool(self, pool: int) -> Self:
        """The cache with only one pool's arrays, and None in place of the others."""
        pairs = zip(self.layers, self.layout.arrays, strict=True)
        own: Any = tuple(array if place.pool == pool else None for array, place in pairs)
        return replace(self, layers=own)

    def with_pool(self, part: Self) -> Self:
        """The cache with the arrays of `part`, which came from `pool`, in place of its own."""
        pairs = zip(self.layers, part.layers, strict=True)
        return replace(self, layers=tuple(old if new is None else new for old, new in pairs))

    def copy_blocks(self, sources: ArrayLike, targets: ArrayLike) -> Self:
        """The cache with block targets[i] holding what sources[i] held, in every layer."""
        pairs = jnp.asarray(sources, jnp.int32), jnp.asarray(targets, jnp.int32)
        for name, ids in zip(("sources", "targets"), pairs, strict=True):
            if isinstance(ids, jax.core.Tracer):
                continue
            if wrong := [i for i in ids.tolist() if not 0 <= i < self.num_blocks]:
                last = self.num_blocks - 1
                raise ArgumentError(f"{name} has block {wrong[0]}; the cache has 0 to {last}")
        copied: Self = jax.tree.map(lambda x: self.backend.copy_blocks(x, *pairs), self)
        return copied


def block_spec(layout: CacheLayout, spec: KeysAndValues | Latent) -> BlockSpec:
    if isinstance(spec, Latent):
        return BlockSpec(layout.block_size, 1, spec.width, layout.dtype, is_latent=True)
    return BlockSpec(layout.block_size, spec.kv_heads, spec.head_dim, layout.dtype)


def bytes_per_block(backend: Backend, layout: CacheLayout) -> list[int]:
    """What one block of each pool takes, over all of that pool's arrays."""
    totals = [0] * layout.num_pools
    for contents, pool in layout.arrays:
        block = _block(backend, layout, contents)
        totals[pool] += math.prod(block.shape) * block.dtype.itemsize
    return totals


def _block(backend: Backend, layout: CacheLayout, contents: Contents) -> jax.ShapeDtypeStruct:
    if isinstance(contents, KeysAndValues | Latent):
        return backend.block_layout(block_spec(layout, contents))
    return jax.ShapeDtypeStruct(contents.shape, jnp.float32)
