"""Tensor parallelism as one device sees it: which shard it has, and how shards are joined.

Weights name their axes, and RULES says which of those a mesh divides. The layers take their widths
from the weights that they are given, so the same code runs on a whole model and on a shard of it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.errors import ArgumentError
from jaxllm.ops.backend import Weight
from jaxllm.quantized import is_reordered

MODEL, DATA = "model", "data"  # the axes of a mesh
RULES = {
    "batch": DATA,
    "heads": MODEL,  # the features of all query heads
    "mlp": MODEL,  # each expert's too, so that all devices work whichever experts are chosen
    "channels": MODEL,  # of a convolution
    "vocab": MODEL,
    "embed": None,
    "experts": None,  # but see TensorParallel.expert_parallel
}


@dataclass(frozen=True)
class KvHeads:
    """The axis of a layer's KV heads. With more devices than heads, neighbours hold copies."""

    count: int


Axis = str | KvHeads | None  # a string is a name in RULES
Axes = tuple[Axis, ...]  # for each axis of an array


def mesh_axis(axis: Axis) -> str | None:
    return MODEL if isinstance(axis, KvHeads) else axis and RULES[axis]


@dataclass(frozen=True)
class Partition:
    """How an array's axis `dim` is divided: device i has `width` indices from `starts[i]`.

    Indices past `total` are padding, and hold zeros.
    """

    dim: int
    total: int
    width: int
    starts: tuple[int, ...]

    @property
    def is_even(self) -> bool:
        return (
            self.starts == tuple(range(0, self.total, self.width)) and not self.total % self.width
        )

    def span(self, index: int) -> slice:
        start = min(self.starts[index], self.total)
        return slice(start, min(start + self.width, self.total))

    def in_whole_blocks(self, block: int) -> Self:
        """Extends each shard to the whole quantized blocks that it touches."""
        width = max(start % block for start in self.starts) + self.width
        starts = tuple(start - start % block for start in self.starts)
        return replace(self, width=width + -width % block, starts=starts)


@dataclass(frozen=True)
class TensorParallel:
    """Tensor parallelism over `size` devices.

    With more than one device, the methods that take arrays work only inside `on_mesh`.
    """

    size: int = 1
    expert_parallel: bool = False  # whether a device has some whole experts, not a part of each

    def divides(self, axis: Axis) -> bool:
        """Whether the axis is sharded. Of an array's axes, only the first such one is."""
        is_divided = self.expert_parallel if axis == "experts" else mesh_axis(axis) == MODEL
        return self.size > 1 and is_divided

    def parts(self, axis: Axis) -> int:
        """Returns the number of distinct shards."""
        if not self.divides(axis):
            return 1
        return min(self.size, axis.count) if isinstance(axis, KvHeads) else self.size

    def width(self, axis: Axis, total: int) -> int:
        """Returns the width of one shard of an axis of length `total`."""
        return -(-total // self.parts(axis))

    def partition(self, axes: Axes, shape: Sequence[int], unit: int = 1) -> Partition | None:
        """Returns how an array is partitioned, or None if none of its axes is sharded.

        An MLP's shards are a multiple of `unit` wide.
        """
        for dim, axis in enumerate(axes):
            if self.divides(axis):
                width, sharing = self.width(axis, shape[dim]), self.size // self.parts(axis)
                width += -width % unit if axis == "mlp" else 0
                starts = tuple(index // sharing * width for index in range(self.size))
                return Partition(dim, shape[dim], width, starts)
        return None

    def first(self, axis: Axis, width: int) -> jax.Array:
        """Returns the index at which this device's shard starts, if shards are this wide."""
        return lax.axis_index(MODEL) // (self.size // self.parts(axis)) * width

    def own(self, x: jax.Array, axis: Axis, dim: int = 0) -> jax.Array:
        """Slices this device's shard out of a replicated array."""
        if not self.divides(axis):
            return x
        width = self.width(axis, x.shape[dim])
        return lax.dynamic_slice_in_dim(x, self.first(axis, width), width, dim)

    def gather(self, x: jax.Array, axis: Axis, total: int) -> jax.Array:
        """All-gathers the devices' columns into [rows, total]."""
        if not self.divides(axis):
            return x
        parts: jax.Array = lax.all_gather(x, MODEL, axis=1)
        distinct = lax.slice_in_dim(parts, 0, None, self.size // self.parts(axis), axis=1)
        return distinct.reshape(len(x), -1)[:, :total]

    def sum(self, x: jax.Array) -> jax.Array:
        """All-reduces the devices' partial results."""
        total: jax.Array = lax.psum(x, MODEL) if self.size > 1 else x
        return total

    def align(self, x: jax.Array, axis: Axis, weight: Weight) -> jax.Array:
        """Pads an input with zeros, to match a quantized shard that is extended to whole blocks.

        A shard of reordered columns has some of every device's features, and so gets them all.
        """
        if is_reordered(weight):
            return self.gather(x, axis, self.size * x.shape[1])
        if weight.shape[1] == x.shape[1]:
            return x
        offset = self.first(axis, x.shape[1]) % weight.format.block
        zeros = jnp.zeros((len(x), weight.shape[1]), x.dtype)
        return lax.dynamic_update_slice_in_dim(zeros, x, offset, axis=1)


def workable_sizes(counts: Mapping[str, int], kv_heads: Collection[int]) -> list[int]:
    """Returns the tensor-parallel sizes that divide all `counts`, such as that of the query heads.

    Each device also needs the whole KV heads that its query heads read.
    """
    most = math.gcd(*counts.values())
    sizes = (size for size in range(1, most + 1) if not most % size)
    return [size for size in sizes if not any(n % size and size % n for n in kv_heads)]


def check_size(size: int, counts: Mapping[str, int], kv_heads: Collection[int], what: str) -> None:
    if size not in (sizes := workable_sizes(counts, kv_heads)):
        parts = ", ".join(f"{count} {name}" for name, count in counts.items())
        raise ArgumentError(
            f"{what} is {size}, which cannot share out the model's {parts} and "
            f"{' or '.join(map(str, sorted(kv_heads)))} KV heads; sizes that work: "
            f"{', '.join(map(str, sizes))}"
        )
