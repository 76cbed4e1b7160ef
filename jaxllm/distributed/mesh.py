"""Runs one device's code on every device of a mesh, with `shard_map`.

A value's type says how it is sharded: ShardedWeights and the cache are divided along the mesh's
model axis, and anything else is replicated. Without a mesh, these functions change nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.cache.paged import PagedKVCache
from jaxllm.distributed.sharding import MODEL, RULES
from jaxllm.ops.backend import Weight
from jaxllm.quantized import QuantFormat, format_of

T = TypeVar("T")
Spec = tuple[str | None, ...]
ROWS = (RULES["batch"],)
SPECS: list[Spec] = [(), ROWS, (MODEL,), (None, MODEL), (None, None, MODEL)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedWeight:
    """A weight as `count` devices read it. Their shards are concatenated along `dim`."""

    weight: Weight
    dim: int | None = field(metadata={"static": True})  # None if it is replicated
    count: int = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})  # of the unsharded weight

    @property
    def dtype(self) -> Any:
        return self.weight.dtype

    @property
    def format(self) -> QuantFormat | None:
        return format_of(self.weight)


class _Rows(NamedTuple):
    tree: Any


def on_mesh(mesh: Mesh | None, function: Callable[..., T]) -> Callable[..., T]:
    """Wraps a function to run on each device, with that device's shard of each argument."""
    if mesh is None:
        return function
    specs = [_sharding(mesh, spec).spec for spec in SPECS]

    @functools.wraps(function)
    def sharded(*arguments: Any, **keywords: Any) -> Any:
        inputs, rebuild_inputs = _by_spec((arguments, keywords))
        rebuilds = []

        def local(*inputs: Any) -> Any:
            given, named = jax.tree.map(_unwrap, rebuild_inputs(inputs), is_leaf=_is_marked)
            outputs, rebuild = _by_spec(function(*given, **named))
            rebuilds.append(rebuild)
            return outputs

        pairs = zip(inputs, SPECS, strict=True)
        placed = [constrain(mesh, arrays, spec) for arrays, spec in pairs]
        outputs = _shard_map(local, mesh, tuple(specs))(*placed)
        return rebuilds[-1](outputs)

    return sharded


def by_rows(mesh: Mesh | None, function: Callable[[Any, Any], T], shared: Any, rows: Any) -> T:
    """Calls `function(shared, rows)` with data parallelism over axis 0 of `rows`.

    The rows are padded with zeros to a multiple of the data axis. The results are replicated.
    """
    if mesh is None:
        return function(shared, rows)
    count = len(jax.tree.leaves(rows)[0])
    more = -count % mesh.shape.get(ROWS[0], 1)
    rows = jax.tree.map(lambda x: jnp.pad(x, [(0, more)] + [(0, 0)] * (x.ndim - 1)), rows)
    results = on_mesh(mesh, lambda *inputs: _Rows(function(*inputs)))(shared, _Rows(rows))
    whole: T = jax.tree.map(lambda x: x[:count], constrain(mesh, results.tree))
    return whole


def as_rows(mesh: Mesh | None, tree: T) -> T:
    """Shards axis 0 of each array over the data axis, if it divides evenly."""
    size = mesh.shape.get(ROWS[0], 1) if mesh else 1

    def place(x: jax.Array) -> jax.Array:
        return constrain(mesh, x, ROWS) if x.ndim and not len(x) % size else x

    placed: T = jax.tree.map(place, tree)
    return placed


def constrain(mesh: Mesh | None, tree: T, spec: Spec = ()) -> T:
    """Reshards arrays to `spec` along the mesh's explicit axes, which JAX does not do itself."""
    explicit = getattr(mesh, "explicit_axes", ())
    if mesh is None or not explicit:
        return tree
    sharding = _sharding(mesh, tuple(axis if axis in explicit else None for axis in spec))
    placed: T = jax.tree.map(lambda x: jax.sharding.reshard(x, sharding), tree)
    return placed


def outside_any_mesh() -> contextlib.AbstractContextManager[Any]:
    """Keeps the mesh of a caller's `jax.set_mesh` out of what is traced."""
    if not hasattr(jax, "set_mesh"):
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def shardings(mesh: Mesh, tree: Any) -> Any:
    """Returns the tree with each leaf's sharding on this mesh."""
    each = [_sharding(mesh, spec) for spec in _specs(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), each)


def abstract(mesh: Mesh | None, tree: T) -> T:
    """Returns ShapeDtypeStructs with the shardings that `on_mesh` takes."""

    def describe(x: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    described: T = jax.tree.map(describe, tree, shardings(mesh, tree)) if mesh else tree
    return described


def assemble(mesh: Mesh, parts: Mapping[Any, T]) -> T:
    """Builds sharded arrays from each local device's shard, without any communication."""

    def join(sharding: NamedSharding, *arrays: Any) -> jax.Array:
        shape = list(arrays[0].shape)
        if MODEL in sharding.spec:
            shape[sharding.spec.index(MODEL)] *= mesh.shape[MODEL]
        placed = list(map(jax.device_put, arrays, parts))
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, placed)

    trees = list(parts.values())
    joined: T = jax.tree.map(join, shardings(mesh, trees[0]), *trees)
    return joined


def on_each(mesh: Mesh | None, make: Callable[[], T]) -> T:
    """Calls `make` on each local device, and assembles the results into sharded arrays."""
    if mesh is None:
        return make()
    parts = {}
    for device in mesh.local_devices:
        with jax.default_device(device):
            parts[device] = make()
    return assemble(mesh, parts)


def _shard_map(function: Any, mesh: Mesh, specs: Any) -> Any:
    """Calls `shard_map` without its replication check, which custom kernels cannot pass."""
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    from jax.experimental.shard_map import shard_map  # an old jax, as Apple's plugin needs

    return shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs, check_rep=False)


def _by_spec(tree: Any) -> tuple[tuple[list[Any], ...], Callable[[Any], Any]]:
    """Sorts the tree's arrays into a list for each of SPECS.

    It also returns a function that rebuilds the tree from such lists.
    """
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, _specs(tree), strict=True)
    groups = [SPECS.index(spec) if hasattr(leaf, "shape") else -1 for leaf, spec in pairs]
    others = [leaf for leaf, group in zip(leaves, groups, strict=True) if group < 0]

    def rebuild(lists: Any) -> Any:
        sources = [iter(group) for group in (*lists, others)]
        return jax.tree.unflatten(structure, [next(sources[group]) for group in groups])

    members = list(zip(leaves, groups, strict=True))
    return tuple([x for x, group in members if group == i] for i in range(len(SPECS))), rebuild


def _specs(tree: Any) -> list[Spec]:
    """Returns the partition spec of each leaf."""

    def spec(node: Any) -> Spec:
        if isinstance(node, ShardedWeight):
            return () if node.dim is None else (*[None] * node.dim, MODEL)
        if isinstance(node, PagedKVCache):  # axis 0 stays the block
            return None, MODEL
        return ROWS if isinstance(node, _Rows) else ()

    nodes = jax.tree.leaves(tree, is_leaf=_is_marked)
    return [spec(node) for node in nodes for _ in jax.tree.leaves(node)]


def _sharding(mesh: Mesh, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(a if a in mesh.shape else None for a in spec)))


def _is_marked(node: Any) -> bool:
    return isinstance(node, ShardedWeight | PagedKVCache | _Rows)


def _unwrap(node: Any) -> Any:
    if isinstance(node, ShardedWeight):
        return node.weight
    return node.tree if isinstance(node, _Rows) else node
