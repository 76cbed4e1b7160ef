"""PagedKVCache: every sequence's keys, values and other state, as an immutable pytree of blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxllm.errors import ArgumentError
from jaxllm.ops.backend import Backend, BlockSpec, StateSpec

Specs = Sequence[BlockSpec | StateSpec]  # by layer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKVCache:
    """One array per layer. Axis 0 is the block; the layout inside a block is the backend's.

    Block 0 is the null block: padding may write to it, and no sequence owns it. Updates return a
    new cache, and happen in place when the old one is donated to `jax.jit`.
    """

    layers: tuple[jax.Array, ...]
    backend: Backend = field(metadata={"static": True})
    block_size: int = field(metadata={"static": True})
    dtype: DTypeLike = field(metadata={"static": True})  # of its values, however they are stored

    @classmethod
    def create(cls, backend: Backend, specs: Specs, num_blocks: int, lazy: bool = False) -> Self:
        """A cache of `num_blocks` blocks, the null block included.

        A lazy one has undefined contents, and on a CPU takes memory only as it is written.
        """
        blocks, first = _layouts(backend, specs), keys_and_values(specs)
        allocate: Any = backend.allocate if lazy else jnp.zeros
        layers = tuple(allocate((num_blocks, *block.shape), block.dtype) for block in blocks)
        return cls(layers, backend, first.block_size, first.dtype)

    @property
    def num_blocks(self) -> int:
        return self.layers[0].shape[0]

    def copy_blocks(self, sources: ArrayLike, targets: ArrayLike) -> Self:
        """The cache with block targets[i] holding what sources[i] held, in every layer."""
        pairs = jnp.asarray(sources, jnp.int32), jnp.asarray(targets, jnp.int32)
        for name, ids in zip(("sources", "targets"), pairs, strict=True):
            if isinstance(ids, jax.core.Tracer):
                continue
            if wrong := [i for i in ids.tolist() if not 0 <= i < self.num_blocks]:
                last = self.num_blocks - 1
                raise ArgumentError(f"{name} has block {wrong[0]}; the cache has 0 to {last}")
        layers = tuple(self.backend.copy_blocks(layer, *pairs) for layer in self.layers)
        return replace(self, layers=layers)


def keys_and_values(specs: Specs) -> BlockSpec:
    """The first attention layer's."""
    return next(spec for spec in specs if isinstance(spec, BlockSpec))


def bytes_per_block(backend: Backend, specs: Specs) -> int:
    """What one block costs over all layers."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in _layouts(backend, specs))


def _layouts(backend: Backend, specs: Specs) -> list[jax.ShapeDtypeStruct]:
    return [
        backend.block_layout(spec)
        if isinstance(spec, BlockSpec)
        else jax.ShapeDtypeStruct(spec.shape, jnp.float32)
        for spec in specs
    ]
