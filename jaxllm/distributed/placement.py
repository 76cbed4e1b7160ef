"""Placement: which shard of each weight each device of a mesh has.

Users hold plain weights of the true shapes, which are sharded wherever an axis divides evenly.
Devices read ShardedWeights. Where an axis does not divide evenly, their shards are padded,
repeated, or extended to whole quantized blocks.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import lax
from jax.sharding import Mesh

from jaxllm.distributed.mesh import ShardedWeight, assemble, constrain, shardings
from jaxllm.distributed.sharding import MODEL, Axes, Partition, TensorParallel
from jaxllm.errors import ArgumentError
from jaxllm.ops.backend import Weight
from jaxllm.quantized import QuantizedWeight, format_of, is_reordered

Path = tuple[str, ...]
Tree = dict[str, Any]
# Reads a shard of a weight to the host, given an axis, a range of it, and the shard's spec.
Reader = Callable[[int, slice, Any], Weight]


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    split: TensorParallel
    axes: Mapping[Path, Axes]
    embeddings: Collection[Path]  # the weights whose LoRA matrices are looked up, and so replicated
    weights: Tree  # some or all of the parameters, or their weight specs
    plain: bool = False  # whether it places the weights that users hold, and not ShardedWeights

    def share(self, variables: Mapping[str, Any]) -> Tree:
        """Turns a model's variables into ShardedWeights. It is pure and differentiable."""

        def share(path: Any, weight: Weight) -> ShardedWeight:
            if isinstance(weight, ShardedWeight):
                return weight
            find = self._adapter_partition if path[0] == "adapters" else self.partition
            return self._share(weight, find(path[1:], weight))

        return dict(traverse_util.path_aware_map(share, _plain_dicts(variables)))

    def put_adapters(self, stacks: Tree) -> Tree:
        """Shards stacked LoRA matrices over the mesh. This process must have them whole."""

        def put(path: Any, stack: jax.Array) -> ShardedWeight:
            def read(dim: int, span: slice, _: Any) -> Weight:
                return np.asarray(stack)[(*[slice(None)] * dim, span)]

            return self._load(self._adapter_partition(path, stack), stack, read)

        return dict(traverse_util.path_aware_map(put, stacks))

    def put(self, path: Path, weight: Weight) -> ShardedWeight:
        """Shards a weight over this mesh. It may be whole, or sharded over other devices."""
        if not isinstance(weight, ShardedWeight):
            even = self._wrap(weight, replace(self, plain=True).partition(path, weight), weight)
            weight = jax.device_put(weight, shardings(self.mesh, even).weight)
            weight = self._share(weight, self.partition(path, weight))
        placed: ShardedWeight = jax.device_put(weight, shardings(self.mesh, weight))
        return placed

    def load(self, path: Path, spec: Any, read: Reader) -> ShardedWeight:
        """Reads the shards that this process's devices hold, and reads each only once."""
        return self._load(self.partition(path, spec), spec, read)

    def _load(self, partition: Partition | None, spec: Any, read: Reader) -> ShardedWeight:
        own = partition or Partition(0, spec.shape[0], spec.shape[0], (0,) * self.split.size)
        parts, like = dict[int, ShardedWeight](), _resized(spec, own.dim, own.width)
        places = {device: self._index(device) for device in self.mesh.local_devices}
        for index in places.values():
            if own.starts[index] not in parts:
                span = own.span(index)
                size = span.stop - span.start
                part = read(own.dim, span, _resized(spec, own.dim, size)) if size else None
                parts[own.starts[index]] = self._wrap(_padded(part, like), partition, spec)
        return assemble(self.mesh, {d: parts[own.starts[index]] for d, index in places.items()})

    def partition(self, path: Path, weight: Weight) -> Partition | None:
        """Returns how the weight is partitioned, or None if it is replicated."""
        axes, block = self.axes[path], _block(weight)
        partition = self.split.partition(axes, weight.shape, self._unit)
        if partition is None:
            return None
        inner = partition.dim == len(weight.shape) - 1
        if inner and len(weight.shape) > 2 and is_reordered(weight):
            raise ArgumentError(
                "this checkpoint's experts have an activation order, so devices cannot share one; "
                "add --enable-expert-parallel"
            )
        if not self.plain:
            return partition.in_whole_blocks(block) if inner else partition
        width, rest = divmod(partition.total, self.split.size)
        uneven = rest or (inner and width % block) or is_reordered(weight)
        return (
            None
            if uneven
            else Partition(
                partition.dim, partition.total, width, tuple(range(0, partition.total, width))
            )
        )

    def _adapter_partition(self, path: Path, stack: jax.Array) -> Partition | None:
        """Partitions a LoRA's `down` like its weight's inputs, and `up` like its outputs.

        A tied head has an adapter and no weight, so the head's axes are the default.
        """
        *module, matrix = path
        if (*module, "weight") in self.embeddings:
            return None
        outputs, *_, inputs = self.axes.get((*module, "weight"), ("vocab", None))
        axis = outputs if matrix == "up" else inputs
        return self.split.partition((None, None, axis), stack.shape, self._unit)

    @functools.cached_property
    def _unit(self) -> int:
        """The number of columns that an MLP's shards must be a multiple of.

        It is a whole quantized block, since the experts' kernel cannot pad its input as
        `TensorParallel.align` does.
        """
        flat = traverse_util.flatten_dict(_plain_dicts(self.weights))
        blocks = (_block(w) for path, w in flat.items() if self.axes[path][-1:] == ("mlp",))
        return max(blocks, default=1)

    def _share(self, weight: Weight, partition: Partition | None) -> ShardedWeight:
        if partition is None:
            return self._wrap(weight, partition, weight)
        like, tree = jax.tree.flatten(_resized(weight, partition.dim, partition.width))

        def spread(array: jax.Array, like: Any) -> jax.Array:
            if array is getattr(weight, "order", None) and partition.dim == array.ndim - 2:
                return jnp.concatenate([array] * self.split.size, partition.dim)
            if partition.is_even:
                return array
            width, widths = like.shape[partition.dim], [(0, 0)] * array.ndim
            starts = [start * width // partition.width for start in partition.starts]
            widths[partition.dim] = 0, max(starts[-1] + width - array.shape[partition.dim], 0)
            padded = jnp.pad(constrain(self.mesh, array), widths)
            parts = [lax.slice_in_dim(padded, s, s + width, axis=partition.dim) for s in starts]
            return jnp.concatenate(parts, partition.dim)

        arrays = map(spread, jax.tree.leaves(weight), like)
        return self._wrap(jax.tree.unflatten(tree, list(arrays)), partition, weight)

    def _wrap(self, parts: Weight, partition: Partition | None, whole: Weight) -> ShardedWeight:
        return ShardedWeight(
            parts, partition.dim if partition else None, self.split.size, tuple(whole.shape)
        )

    def _index(self, device: Any) -> int:
        """Returns the device's index along the mesh's model axis."""
        place = np.argwhere(self.mesh.devices == device)[0]
        return int(dict(zip(self.mesh.axis_names, place, strict=True)).get(MODEL, 0))


def as_plain(sharded: ShardedWeight) -> Weight:
    """Unwraps a weight of a plain Placement into what users hold."""
    if isinstance(sharded.weight, QuantizedWeight):
        return replace(sharded.weight, in_features=sharded.shape[-1])
    return sharded.weight


def _block(weight: Weight) -> int:
    format = format_of(weight)
    return format.block if format else 1


def _resized(weight: Weight, dim: int, size: int) -> Any:
    """Returns the weight's spec, with `size` for the axis `dim`."""
    shape = (*weight.shape[:dim], size, *weight.shape[dim + 1 :])
    if isinstance(weight, QuantizedWeight):
        return QuantizedWeight.abstract(weight.format, shape, weight.dtype)
    return jax.ShapeDtypeStruct(shape, weight.dtype)


def _padded(part: Weight | None, spec: Any) -> Weight:
    """Pads a shard with zeros to its spec. A scale of zero makes quantized weights zero."""
    wanted, tree = jax.tree.flatten(spec)
    arrays = jax.tree.leaves(part) or [np.zeros([0] * x.ndim, x.dtype) for x in wanted]

    def pad(array: Any, like: Any) -> Any:
        widths = [(0, size - has) for size, has in zip(like.shape, array.shape, strict=True)]
        return array if array.shape == like.shape else np.pad(array, widths)

    return jax.tree.unflatten(tree, list(map(pad, arrays, wanted)))


def _plain_dicts(tree: Any) -> Any:
    return {k: _plain_dicts(v) for k, v in tree.items()} if isinstance(tree, Mapping) else tree
