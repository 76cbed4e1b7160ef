"""The two ways in which `generate` divides a cache among its prompts and their samples."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.batch import Batch, StateSlots
from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.paged import PagedKVCache
from jaxllm.cache.specs import Recurrent
from jaxllm.distributed.sharding import MODEL
from jaxllm.errors import ArgumentError
from jaxllm.models.decoder import BLOCK_SIZE, Decoder

Array = jax.Array
KeptCache = tuple[Array, ...]  # the cache's arrays, each as [rows, devices, blocks, ...]


@dataclass(frozen=True)
class SharedBlocks:
    """Samples share their prompt's full blocks, and each gets a copy of its last, partial one."""

    model: Decoder
    layout: CacheLayout
    prompts: int
    samples: int
    width: int  # of the prompts
    max_tokens: int

    def start(self) -> tuple[PagedKVCache, Array]:
        """An empty cache, and the prompts' block tables."""
        tables, own = self._tables()
        return _empty(self.model, self.layout, self.prompts, tables.size + own.size), tables

    def fork(self, cache: PagedKVCache, lengths: Array) -> tuple[PagedKVCache, Array]:
        """The cache and the tables of the samples, once prompts of these lengths are computed."""
        tables, own = self._tables()
        lengths, tables = (jnp.repeat(x, self.samples, axis=0) for x in (lengths, tables))
        full, columns = lengths[:, None] // BLOCK_SIZE, jnp.arange(tables.shape[1] + own.shape[1])
        partial = jnp.take_along_axis(tables, full, axis=1, mode="clip")[:, 0]
        for pool in range(self.layout.num_pools):
            if pool in self.layout.recurrent_pools:
                cache = cache.with_pool(_repeat(cache.pool(pool), self.prompts, self.samples))
            else:
                cache = cache.with_pool(cache.pool(pool).copy_blocks(partial, own[:, 0]))
        columns = jnp.where(columns < full, columns, tables.shape[1] + columns - full)
        return cache, jnp.take_along_axis(jnp.hstack([tables, own]), columns, axis=1, mode="clip")

    def keep(self, cache: PagedKVCache) -> None:
        return None

    def _tables(self) -> tuple[Array, Array]:
        """The prompts' blocks, and the samples' own."""
        given = _numbered(self.prompts, self.width)
        own = _numbered(self.prompts * self.samples, self.max_tokens - 1 + BLOCK_SIZE)
        return given, given.size + own


@dataclass(frozen=True)
class OwnBlocks:
    """Each sequence has blocks of its own, so that the rows of a kept state are independent."""

    model: Decoder
    layout: CacheLayout
    prompts: int
    samples: int
    room: int  # for tokens, in each sequence
    kept: KeptCache | None

    def start(self) -> tuple[PagedKVCache, Array]:
        tables = _numbered(self.prompts, self.room)
        cache = _empty(self.model, self.layout, self.prompts, tables.size)
        if self.kept is None:
            return cache, tables
        shards = self.model.num_shards
        expected = [(shards, x.shape[1:], x.dtype) for x in cache.layers]
        if [(x.shape[1], x.shape[3:], x.dtype) for x in self.kept] != expected:
            raise ArgumentError("state is from another model, or from another type of cache")

        def restore(kept: Array, empty: Array) -> Array:
            own = kept[:, lax.axis_index(MODEL) if shards > 1 else 0]
            more = (len(empty) - 1) // self.prompts - own.shape[1]
            own = jnp.pad(own, [(0, 0), (0, more)] + [(0, 0)] * (own.ndim - 2))
            return jnp.concatenate([empty[:1], own.reshape(-1, *empty.shape[1:])])

        return replace(cache, layers=tuple(map(restore, self.kept, cache.layers))), tables

    def fork(self, cache: PagedKVCache, lengths: Array) -> tuple[PagedKVCache, Array]:
        tables = _numbered(self.prompts * self.samples, self.room)
        return _repeat(cache, self.prompts, self.samples), tables

    def keep(self, cache: PagedKVCache) -> KeptCache:
        """The samples' blocks. On a mesh, every device gets the heads of all."""

        def by_row(blocks: Array) -> Array:
            own = blocks[1:].reshape(self.prompts * self.samples, -1, *blocks.shape[1:])
            return lax.all_gather(own, MODEL, axis=1) if self.model.num_shards > 1 else own[:, None]

        return tuple(map(by_row, cache.layers))


def group_tables(batch: Batch, cache: PagedKVCache) -> tuple[StateSlots | None, ...]:
    """Sequence i keeps its recurrent states in slot i + 1. All other groups share one table."""
    slots = 1 + jnp.arange(len(batch.context_lens), dtype=jnp.int32)
    return tuple(
        batch.state_in_slots(slots) if isinstance(group.spec, Recurrent) else None
        for group in cache.layout.groups
    )


def _numbered(seqs: int, tokens: int) -> Array:
    """Block tables that give each sequence room for this many tokens, from block 1 on."""
    each = -(-tokens // BLOCK_SIZE)
    return 1 + jnp.arange(seqs * each, dtype=jnp.int32).reshape(seqs, each)


def _empty(model: Decoder, layout: CacheLayout, seqs: int, blocks: int) -> PagedKVCache:
    sizes = [1 + (seqs if i in layout.recurrent_pools else blocks) for i in range(layout.num_pools)]
    return PagedKVCache.create(model.backend, layout, sizes)


def _repeat(cache: PagedKVCache, seqs: int, samples: int) -> PagedKVCache:
    """Gives each sample a copy of its sequence's blocks, which lie side by side."""

    def repeat(blocks: Array) -> Array:
        own = 1 + jnp.arange(len(blocks) - 1).reshape(seqs, -1)
        return blocks[jnp.append(0, own.repeat(samples, axis=0))]

    repeated: PagedKVCache = jax.tree.map(repeat, cache) if samples > 1 else cache
    return repeated
