"""Lays a step's attention out as a flat list of tasks, which needs no loop to work through.

A task is a tile of one sequence's queries, and a span of the blocks that they see. The list's
length is static, so its cost follows the blocks in use and not sequences times the longest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.arrays import owners, running_total

NARROW, WIDE = 1, 32  # queries in a tile: for decodes, and for longer chunks
SPANS = {NARROW: 64, WIDE: 256}  # keys in a task


def span_blocks(queries: int, block_size: int) -> int:
    return max(SPANS[queries] // block_size, 1)


def tasks_per_tile(queries: int, block_size: int, context: int, window: int | None = None) -> int:
    """The most tasks that a tile needs if its last query has this many keys up to its own."""
    if window:  # the first query's window may start at the end of a block
        context = min(context, window + queries + block_size - 2)
    return -(-context // (span_blocks(queries, block_size) * block_size))


class Tiling(NamedTuple):
    """The static shape of a task list."""

    queries: int  # in a tile
    tasks: int

    @classmethod
    def for_any(cls, tokens: int, seqs: int, block_size: int, context: int) -> "Tiling":
        """Makes room for every batch of this shape, for when the host cannot see the batch."""
        queries = NARROW if tokens <= seqs else WIDE
        tiles = _most_tiles(tokens, seqs, queries)
        return cls(queries, tiles * tasks_per_tile(queries, block_size, context))


class TaskList(NamedTuple):
    """A step's tasks. Every index is in range, and tasks beyond the step's own see no key."""

    rows: jax.Array  # [tasks, queries] each query's index among the step's tokens
    blocks: jax.Array  # [tasks, blocks of a span]
    seen: jax.Array  # [tasks, queries, keys]
    used: jax.Array  # [tasks, keys] whether any query sees it
    distances: jax.Array  # [tasks, queries, keys] a query's position less a key's
    tiles: jax.Array  # [tasks] the tile whose result each adds to
    places: jax.Array  # [tokens] each token's place among the rows of all tiles
    real: jax.Array  # [tokens] whether it is not padding
    counts: jax.Array  # [tiles] how many tasks each has


def plan(
    query_starts: jax.Array,
    context_lens: jax.Array,
    block_tables: jax.Array,
    *,
    block_size: int,
    tokens: int,
    tiling: Tiling,
    window: int | None,
    firsts: jax.Array | None = None,
    ends: jax.Array | None = None,
) -> TaskList:
    """A query sees its own key and the earlier ones in its window, and with `ends` all up to there.

    It never sees those before `firsts`. Both are [seqs].
    """
    (seqs, width), (queries, size) = block_tables.shape, tiling
    num_tiles = min(_most_tiles(tokens, seqs, queries), size)
    reach = window if ends is None else None  # a window limits only how far back a query sees
    size = min(size, num_tiles * tasks_per_tile(queries, block_size, width * block_size, reach))
    span = span_blocks(queries, block_size)
    if num_tiles == 1:  # one long task, which leaves nothing to merge
        size, span = 1, size * span

    lengths = jnp.diff(query_starts)
    seq, nth, first_tiles = _spread(-(-lengths // queries), num_tiles)
    columns = nth[:, None] * queries + jnp.arange(queries)
    is_query = columns < lengths[seq][:, None]
    rows = jnp.where(is_query, query_starts[seq][:, None] + columns, 0)
    positions = (context_lens - lengths)[seq][:, None] + columns
    high = jnp.where(is_query, positions + 1 if ends is None else ends[seq][:, None], 0)
    low = jnp.maximum(positions + 1 - window, 0) if window else jnp.zeros_like(positions)
    if firsts is not None:
        low = jnp.maximum(low, firsts[seq][:, None])

    first_blocks, end_blocks = low[:, 0] // block_size, -(-high.max(axis=1) // block_size)
    counts = -(-jnp.maximum(end_blocks - first_blocks, 0) // span)
    tile, nth, _ = _spread(counts, size)
    starts = (first_blocks[tile] + nth * span)[:, None]
    columns = starts + jnp.arange(span)
    blocks = block_tables[seq[tile][:, None], jnp.minimum(columns, width - 1)]
    keys = (starts * block_size + jnp.arange(span * block_size))[:, None]
    seen = (keys >= low[tile][..., None]) & (keys < high[tile][..., None])

    index, owner = jnp.arange(tokens), owners(query_starts[1:], tokens)
    real = index < query_starts[-1]
    return TaskList(
        rows[tile],
        jnp.where(columns < end_blocks[tile][:, None], blocks, 0),
        seen,
        seen.any(axis=1),
        positions[tile][..., None] - keys,
        tile,
        jnp.where(real, first_tiles[owner] * queries + index - query_starts[owner], 0),
        real,
        counts,
    )


def _most_tiles(tokens: int, seqs: int, queries: int) -> int:
    return min(tokens, (tokens + seqs * (queries - 1)) // queries)


def _spread(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Lays groups of these sizes end to end.

    Returns each item's group, its place in that group, and where each group starts.
    """
    ends = running_total(counts)
    groups, starts = owners(ends, size), ends - counts
    return groups, jnp.arange(size) - starts[groups], starts
