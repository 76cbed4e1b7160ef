"""Cuts a ragged step into tasks, one for each program of an attention kernel.

A KV head's queries are rows: row r is query head r % group of token r // group. A tile is some
consecutive rows of one sequence, and a task is a tile with a range of keys. A tile with more than
its share of the step's keys is split into several tasks (split-K), whose results are then merged.

The plan depends only on the batch, so XLA computes it once for all layers.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.integers import quotient

Array = jax.Array


class Tiles(NamedTuple):
    """Each field is [max_tiles], and tiles past the real ones have no rows and no parts."""

    seq: Array
    first_row: Array  # among all rows of the step
    num_rows: Array
    shift: Array  # a token's position, less its index in the step
    first_key: Array  # the first that its first row sees
    end_key: Array  # just past its last row's own token


class Tasks(NamedTuple):
    """Each field is [max_tasks]. A tile's tasks are consecutive."""

    seq: Array
    first_row: Array
    num_rows: Array  # 0 for a task that is padding
    shift: Array
    first_key: Array
    end_key: Array
    partial: Array  # where a split tile's task leaves its result, and -1 if the tile is whole


def cut_tiles(
    query_starts: Array,
    context_lens: Array,
    chosen: Array,  # [seqs] whether this launch takes the sequence
    *,
    group: int,
    rows: int,
    window: int | None,
    max_tiles: int,
) -> Tiles:
    counts = jnp.where(chosen, jnp.diff(query_starts) * group, 0)
    seq, index, real = spread(pl.cdiv(counts, rows), max_tiles)
    first_row = query_starts[seq] * group + index * rows
    num_rows = jnp.where(real, jnp.minimum(counts[seq] - index * rows, rows), 0)
    shift = context_lens[seq] - query_starts[seq + 1]
    end_key = jnp.where(real, quotient(first_row + num_rows - 1, group) + shift + 1, 0)
    first_key = jnp.zeros_like(end_key)
    if window is not None:
        first_key = jnp.clip(quotient(first_row, group) + shift + 1 - window, 0, end_key)
    return Tiles(seq, first_row, num_rows, shift, first_key, end_key)


def count_parts(tiles: Tiles, *, shares: int, least_keys: int) -> Array:
    """How many tasks each tile needs for none to read more than one share of all the keys.

    That adds fewer than `shares` tasks. So fewer than `shares` tiles are split, into fewer than
    twice as many tasks.
    """
    lengths = tiles.end_key - tiles.first_key
    return pl.cdiv(lengths, jnp.maximum(pl.cdiv(lengths.sum(), shares), least_keys))


def split_tiles(tiles: Tiles, parts: Array, *, keys: int, max_tasks: int) -> Tasks:
    """Tasks meet at multiples of `keys`, so that a pass never straddles two of them."""
    tile, part, real = spread(parts, max_tasks)
    seq, first_row, num_rows, shift, first_key, end_key = (field[tile] for field in tiles)
    first_pass = quotient(first_key, keys)
    passes, count = pl.cdiv(end_key, keys) - first_pass, jnp.maximum(parts[tile], 1)
    start, stop = (
        (first_pass + quotient(passes * edge, count)) * keys for edge in (part, part + 1)
    )
    return Tasks(
        seq,
        first_row,
        jnp.where(real, num_rows, 0),
        shift,
        jnp.maximum(start, first_key),
        jnp.minimum(stop, end_key),
        jnp.where(count > 1, first_partials(parts)[tile] + part, -1),
    )


def first_partials(parts: Array) -> Array:
    """Where each split tile's partial results start."""
    counts = jnp.where(parts > 1, parts, 0)
    return jnp.cumsum(counts) - counts


def spread(counts: Array, size: int) -> tuple[Array, Array, Array]:
    """Gives counts[i] of `size` places to each i.

    Returns each place's owner, its rank among that owner's places, and whether it is taken.
    """
    ends, places = jnp.cumsum(counts), jnp.arange(size, dtype=jnp.int32)
    owner = jnp.minimum((ends <= places[:, None]).sum(axis=1), len(counts) - 1)
    return owner, places - (ends - counts)[owner], places < ends[-1]
