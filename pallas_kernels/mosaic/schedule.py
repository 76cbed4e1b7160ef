"""Plans a step's attention for persistent programs: its tasks, and the merges that follow them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels import plan
from jaxllm.pallas_kernels.integers import quotient
from jaxllm.pallas_kernels.plan import Tasks, Tiles

Array = jax.Array
MOST_PARTS = 64  # of one tile, which the merge reads all at once
MOST_LAPS = 4  # split-K aims at this many tasks for each program at most,
LAP_PASSES = 6  # and beyond the first, at tasks of at least this many passes


class Sequences(NamedTuple):
    """The step's layout, as in a Batch, and its KeyRange."""

    query_starts: Any
    context_lens: Any
    firsts: Array | None
    ends: Array | None


class Merges(NamedTuple):
    """Each field has an entry for each row of a split tile."""

    row: Array  # among all rows of the step
    tile_row: Array
    first_partial: Array
    parts: Array


class Schedule(NamedTuple):
    tasks: Array  # [fields of Tasks, max_tasks], the longest first
    merges: Array  # [fields of Merges, max_merges]
    counts: Array  # [2] how many of each are real


def most_partials(programs: int, kv_heads: int) -> int:
    return max(MOST_LAPS * programs // kv_heads, 2)


def make(
    sequences: Sequences,
    *,
    tokens: int,
    group: int,
    kv_heads: int,
    window: int | None,
    rows: int,
    keys: int,
    programs: int,
    split: bool,
) -> Schedule:
    """Tiles have `rows` rows, and passes `keys` keys. Without `split`, there is no split-K."""
    tiles = _cut(sequences, tokens, group, window, rows)
    lengths, parts = _passes(tiles, keys), jnp.where(tiles.num_rows > 0, 1, 0)
    extra = most_partials(programs, kv_heads) if split else 0
    if split:
        total = jnp.maximum(lengths.sum(), 1)
        laps = jnp.clip(quotient(total * kv_heads, programs * LAP_PASSES), 1, MOST_LAPS)
        shares = quotient(lengths * quotient(laps * programs, kv_heads), total)
        parts = jnp.maximum(parts, jnp.minimum(shares, jnp.minimum(lengths, MOST_PARTS)))
    tasks = plan.split_tiles(tiles, parts, keys=keys, max_tasks=len(parts) + extra)
    order = _descending(jnp.where(tasks.num_rows > 0, _passes(tasks, keys), -1))

    merged = jnp.where(parts > 1, tiles.num_rows, 0)
    tile, row, _ = plan.spread(merged, max(min(tokens * group, extra // 2 * rows), 1))
    merges = Merges(tiles.first_row[tile] + row, row, plan.first_partials(parts)[tile], parts[tile])
    counts = jnp.stack([parts.sum(), merged.sum()])
    return Schedule(jnp.stack(tasks)[:, order], jnp.stack(merges), counts)


def _cut(sequences: Sequences, tokens: int, group: int, window: int | None, rows: int) -> Tiles:
    """The step's padding is one more sequence, which sees no key and so comes out as zeros."""
    seqs = len(sequences.context_lens)
    tiles = plan.cut_tiles(
        jnp.append(sequences.query_starts, tokens),
        jnp.append(sequences.context_lens, 0),
        jnp.ones(seqs + 1, bool),
        group=group,
        rows=rows,
        window=window,
        max_tiles=tokens * group // rows + min(seqs + 1, tokens),
    )
    first_key, end_key = tiles.first_key, tiles.end_key
    if sequences.firsts is not None:
        first_key = jnp.maximum(first_key, sequences.firsts[tiles.seq])
    if sequences.ends is not None:
        end_key = sequences.ends[tiles.seq]
    has_keys = (tiles.seq < seqs) & (tiles.num_rows > 0) & (end_key > first_key)
    first_key, end_key = (jnp.where(has_keys, key, 0) for key in (first_key, end_key))
    return tiles._replace(first_key=first_key, end_key=end_key)


def _passes(spans: Tiles | Tasks, keys: int) -> Array:
    return jnp.asarray(pl.cdiv(spans.end_key, keys) - quotient(spans.first_key, keys))


def _descending(values: Array) -> Array:
    """An argsort by comparing all pairs, which for a few hundred is quicker to run and compile."""
    index = jnp.arange(len(values))
    distinct = values * len(values) - index
    ranks = (distinct > distinct[:, None]).sum(axis=1)
    return jnp.where(ranks == index[:, None], index, 0).sum(axis=1)
