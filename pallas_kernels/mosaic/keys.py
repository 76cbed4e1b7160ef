"""Brings a pass's keys and values from their cache blocks into a stage of attention's ring.

Keys that a task does not read may hold NaN, which a zero weight would not cancel. Each way of
fetching leaves zeros in their values' place.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels import slots
from jaxllm.pallas_kernels.integers import divide
from jaxllm.pallas_kernels.mosaic import tensor_cores, tiles
from jaxllm.pallas_kernels.mosaic.launch import Ref, Target, plgpu, warpgroup
from jaxllm.pallas_kernels.mosaic.tiles import ROWS, Tile

Array = jax.Array
KEYS, VALUES = 0, 1
MOST_VALUES = 256  # features whose sums a warpgroup has the registers for


class Span(NamedTuple):
    """The keys of one pass."""

    seq: Array
    kv_head: Array
    start: Array  # the position of the first
    first_key: Array  # the task reads those from here
    end_key: Array  # up to here


class Refs(NamedTuple):
    pool: Ref  # [slots, the words of a slot]
    tables: Ref
    keys: Ref  # [stages, pieces, keys, width]
    values: Ref


@dataclass(frozen=True)
class Cache:
    """The shape of a layer's cache, and the type that attention multiplies in."""

    block_size: int
    kv_heads: int
    head_dim: int
    dtype: Any
    query_dtype: Any
    latent_dim: int | None = None
    values: range | None = None  # the features of the values that a launch mixes, if not all

    def by_values(self) -> list[Self]:
        """Wide values take several launches, each of which computes all the scores."""
        size = self.latent_dim or self.head_dim
        starts = range(0, size, MOST_VALUES)
        return [replace(self, values=range(at, min(at + MOST_VALUES, size))) for at in starts]

    def size(self, which: int) -> int:
        """How many features of a head's keys, or of its values, a launch reads."""
        return len(self.values) if which == VALUES and self.values else self.head_dim

    def width(self, which: int) -> int:
        """Those features with their padding."""
        return self.size(which) + -self.size(which) % 64

    def column(self, which: int, kv_head: Array) -> Array:
        """Where they start in a slot of 16 or 32 bits."""
        first = self.values.start if which == VALUES and self.values else 0
        return (2 * kv_head + (0 if self.latent_dim else which)) * self.head_dim + first

    @property
    def matmul_dtype(self) -> Any:
        is_narrow = self.dtype == self.query_dtype or self.dtype.itemsize == 1
        return self.query_dtype if is_narrow else jnp.dtype(jnp.float32)

    @property
    def is_direct(self) -> bool:
        """Whether the tensor cores can read the keys as they are stored."""
        is_same = self.dtype == self.matmul_dtype and self.dtype.itemsize == 2
        is_whole = all(self.size(which) == self.width(which) for which in (KEYS, VALUES))
        return bool(is_same and is_whole and self.block_size % 8 == 0)


@dataclass(frozen=True)
class Fetcher:
    """Loads a cache of any type and shape into registers, and converts it there."""

    target: Target
    cache: Cache
    keys: int  # in a pass

    @property
    def arrivals(self) -> int:
        return 1

    def fetch(self, refs: Refs, span: Span, stage: Array, barrier: Ref) -> None:
        rings = refs.keys, refs.values
        for ring, values in zip(rings, self._decode(refs, span), strict=True):
            for index, piece in enumerate(tensor_cores.pieces(values, self.cache.matmul_dtype)):
                ring[stage, index] = piece
        if self.target.is_hopper:
            plgpu.commit_smem()
            plgpu.barrier_arrive(barrier)

    def clean(self, refs: Refs, span: Span, stage: Array, consumers: int, barrier: Ref) -> None:
        """All consumers call this when a stage has arrived."""

    def _tile(self, which: int) -> Tile:
        return Tile(self.target, (self.keys, self.cache.width(which)), ROWS)

    def _slots(self, refs: Refs, span: Span) -> tuple[Array, Array]:
        """Returns each key's slot, or the nearest that the task reads, and how far away that is."""
        column = self._tile(KEYS).without(1)
        key = span.start + column.iota()
        nearest = jnp.clip(key, span.first_key, span.end_key - 1)
        index, offset = divide(nearest, self.cache.block_size)
        slot = column.load(refs.tables, span.seq, index) * self.cache.block_size + offset
        return slot, key - nearest

    def _decode(self, refs: Refs, span: Span) -> tuple[Array, Array]:
        tile, cache, (slot, distance) = self._tile(KEYS), self.cache, self._slots(refs, span)

        def load(which: int, first: Array) -> Array:
            tile, size = self._tile(which), cache.size(which)
            wanted = tile.repeat(distance, 1) == 0
            if size < cache.width(which):
                wanted &= tile.iota(1) < size
            place, step = (
                (tile.repeat(slot, 1), first + tile.iota(1)),
                math.gcd(size, cache.head_dim),
            )
            return tile.load(refs.pool, *place, wanted, step=step)

        def scale(codes: Array, which: int) -> Array:
            place = cache.kv_heads * cache.head_dim + 2 * span.kv_head + which
            bits = tile.without(1).load(refs.pool, slot, place).astype(jnp.int32) << 16
            steps = lax.bitcast_convert_type(bits, jnp.float32) * slots.STEP
            return codes.astype(jnp.float32) * tile.repeat(steps, 1)

        if cache.dtype.itemsize > 1:
            k, v = (load(which, cache.column(which, span.kv_head)) for which in (KEYS, VALUES))
        elif cache.dtype == jnp.int8:
            k, v = slots.split_codes(load(KEYS, span.kv_head * cache.head_dim))
            k, v = scale(k, 0), scale(v, 1)
        else:
            k, v = slots.split_float8(load(KEYS, span.kv_head * cache.head_dim), cache.dtype)
        return k.astype(jnp.float32), v.astype(jnp.float32)


class AsyncFetcher(Fetcher):
    """Copies each key with cp.async."""

    def fetch(self, refs: Refs, span: Span, stage: Array, barrier: Ref) -> None:
        slot, distance = self._slots(refs, span)
        for which, ring in enumerate((refs.keys, refs.values)):
            tile = self._tile(which)
            columns = self.cache.column(which, span.kv_head) + tile.iota(1)
            rows, wanted = tile.repeat(slot, 1), tile.repeat(distance, 1) == 0
            tiles.gather_in(self.target, refs.pool, rows, columns, wanted, ring.at[stage, 0])


class TmaFetcher(Fetcher):
    """Copies each block with TMA, which cannot leave out a part of one."""

    @property
    def _run(self) -> int:
        """How many keys one copy takes."""
        return math.gcd(self.keys, self.cache.block_size)

    @property
    def arrivals(self) -> int:
        return 2 * self.keys // self._run

    def fetch(self, refs: Refs, span: Span, stage: Array, barrier: Ref) -> None:
        size, run = self.cache.block_size, self._run

        def first_slot(offset: int) -> Array:
            """Where the task has no block, its nearest one stands in."""
            key = jnp.clip(span.start + offset, span.first_key, span.end_key - 1)
            index, place = divide(key & -run, size)
            return jnp.asarray(refs.tables[span.seq, index] * size + place)

        offsets = range(0, self.keys, run)
        for offset, slot in zip(offsets, list(map(first_slot, offsets)), strict=True):
            for which, ring in enumerate((refs.keys, refs.values)):
                column = self.cache.column(which, span.kv_head)
                to = ring.at[stage, 0, pl.ds(offset, run)]
                tiles.copy_in(self.target, refs.pool, slot, column, to, barrier)

    def clean(self, refs: Refs, span: Span, stage: Array, consumers: int, barrier: Ref) -> None:
        @pl.when((span.start < span.first_key) | (span.start + self.keys > span.end_key))
        def _() -> None:
            tile = Tile(self.target, (self.keys // consumers, self.cache.width(VALUES)), ROWS)
            first = warpgroup() * tile.shape[0]
            own = refs.values.at[stage, 0, pl.ds(first, tile.shape[0])]
            key = span.start + first + tile.iota(0)
            wanted = (key >= span.first_key) & (key < span.end_key)
            own[...] = jnp.where(wanted, plgpu.load(own, layout=ROWS), 0)
            plgpu.commit_smem()
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)


def choose_fetcher(target: Target, cache: Cache, keys: int) -> Fetcher:
    direct = TmaFetcher if target.is_hopper else AsyncFetcher
    return (direct if cache.is_direct else Fetcher)(target, cache, keys)
