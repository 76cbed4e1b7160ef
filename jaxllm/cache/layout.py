"""Sorts a model's layers into cache groups, and gives each layer its arrays.

A *group* is some layers that keep the same thing, and so can use one block table. A *pool* is a set
of arrays with one numbering of blocks along axis 0; a recurrent pool's blocks are called slots.

Groups whose blocks look alike, such as full and windowed attention, take them from one pool. The
n-th layer of each group then uses the pool's n-th array, and a block serves whichever group holds
it. So what a window frees is there for any layer of any sequence.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from jaxllm.cache.specs import (
    CacheSpec,
    CrossAttention,
    EncoderOnly,
    GroupSpec,
    KeysAndValues,
    Latent,
    Recurrent,
    SharedWith,
    SlidingWindow,
    StateArray,
    Stateless,
)

MOST_GROUPS = 8  # in one pool. Each costs a block table, on the host and on the device.
UNBOUNDED_COST = 8  # how much worse an unused array is in a group that never frees a block

Contents = KeysAndValues | Latent | StateArray


class Group(NamedTuple):
    spec: GroupSpec
    pool: int


class PoolArray(NamedTuple):
    contents: Contents  # of each of its blocks
    pool: int


class Place(NamedTuple):
    """Where a layer's state is: in one array, or for other than paged attention in a tuple."""

    group: int
    arrays: int | tuple[int, ...]


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    dtype: Any  # of keys and values, however they are stored
    groups: tuple[Group, ...]  # the recurrent ones come last
    arrays: tuple[PoolArray, ...]
    places: tuple[Place, ...]  # of each layer
    # For an encoder-decoder, the array that has the encoder's length in a sequence's first block.
    encoder_lengths: int | None

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], block_size: int, dtype: Any, *, shared: bool) -> Self:
        """Unless arrays are `shared`, each layer has its own, and one table serves all groups."""
        pools: dict[Any, dict[GroupSpec, list[int]]] = defaultdict(lambda: defaultdict(list))
        for layer, spec in enumerate(specs):
            if isinstance(spec, GroupSpec):
                pools[_contents(spec)][spec].append(layer)
        ordered = sorted(pools.items(), key=lambda pool: min(map(_rank, pool[1])))

        groups: list[Group] = []
        arrays: dict[tuple[int, int, int], PoolArray] = {}  # by pool, rank in a group, and part
        homes: dict[int, tuple[int, list[tuple[int, int, int]]]] = {}
        for pool, (contents, layers_by_spec) in enumerate(ordered):
            counts = {spec: len(layers) for spec, layers in layers_by_spec.items()}
            size = _group_size(counts) if shared else len(specs)
            for spec, layers in layers_by_spec.items():
                for index, layer in enumerate(layers):
                    if index % size == 0:
                        groups.append(Group(spec, pool))
                    rank = index % size if shared else layer
                    own = {(pool, rank, i): PoolArray(x, pool) for i, x in enumerate(contents)}
                    arrays |= own
                    homes[layer] = len(groups) - 1, list(own)
        numbers = {name: number for number, name in enumerate(sorted(arrays))}
        listed = [arrays[name] for name in numbers]

        def place(layer: int) -> Place:
            spec = specs[layer]
            if isinstance(spec, Stateless):
                return Place(0, ())
            if isinstance(spec, SharedWith):
                if not (0 <= spec.layer < layer and isinstance(specs[spec.layer], KeysAndValues)):
                    raise ValueError(
                        f"layer {layer} shares the cache of layer {spec.layer}, which is not an "
                        "earlier layer with keys and values of its own"
                    )
                return place(spec.layer)
            group, names = homes[layer]
            own = tuple(numbers[name] for name in names)
            return Place(group, own if isinstance(spec, Recurrent | EncoderOnly) else own[0])

        crossing = [group.pool for group in groups if isinstance(group.spec, CrossAttention)]
        lengths = len(listed) if crossing else None
        listed += [PoolArray(StateArray((1,)), pool) for pool in crossing[:1]]
        places = tuple(map(place, range(len(specs))))
        return cls(block_size, dtype, tuple(groups), tuple(listed), places, lengths)

    def pool_sizes(self, blocks: int, slots: int) -> tuple[int, ...]:
        """The pools that give each attention group these blocks, and each recurrent one slots."""
        recurrent, counts = self.recurrent_pools, self.groups_by_pool.items()
        return tuple(count * (slots if pool in recurrent else blocks) for pool, count in counts)

    @property
    def num_pools(self) -> int:
        return self.groups[-1].pool + 1

    @property
    def recurrent_pools(self) -> set[int]:
        return {group.pool for group in self.groups if isinstance(group.spec, Recurrent)}

    @property
    def groups_by_pool(self) -> Counter[int]:
        return Counter(group.pool for group in self.groups)


def _rank(spec: GroupSpec) -> int:
    """The first pool measures the cache in tokens, so it should be one that keeps them all."""
    return 2 if isinstance(spec, Recurrent) else int(isinstance(spec, SlidingWindow))


def _contents(spec: GroupSpec) -> tuple[Contents, ...]:
    """What one block holds of one layer. Groups can share a pool if this is equal."""
    if isinstance(spec, EncoderOnly):
        return ()
    if isinstance(spec, KeysAndValues):
        return (KeysAndValues(spec.kv_heads, spec.head_dim),)
    return spec.arrays if isinstance(spec, Recurrent) else (spec,)


def _group_size(counts: Mapping[GroupSpec, int]) -> int:
    """The number of layers in a group, which is also the number of the pool's arrays.

    A spec's last group may have fewer, and then leaves some arrays unused in each of its blocks.
    """

    def cost(size: int) -> tuple[bool, int, int]:
        groups = sum(-(-count // size) for count in counts.values())
        unused = sum(
            -count % size * (1 if isinstance(spec, SlidingWindow) else UNBOUNDED_COST)
            for spec, count in counts.items()
        )
        return groups > max(MOST_GROUPS, len(counts)), unused, groups

    return min(range(1, max(counts.values()) + 1), key=cost)


def cache_dtype(kv_cache_dtype: str, weight_dtype: str) -> str:
    """The type that a value of --kv-cache-dtype stands for, by the name that numpy knows."""
    names = {"auto": weight_dtype, "fp8_e5m2": "float8_e5m2", "fp8_e4m3": "float8_e4m3fn"}
    return names.get(kv_cache_dtype, kv_cache_dtype)
