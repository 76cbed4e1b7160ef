"""Finds the sequences of a caller's Batch that the model cannot compute.

Under `jax.jit` nothing can be raised, and an index out of range is clamped, which gives plausible
numbers. So such a sequence gets NaN instead, and indices that every backend's kernels can take.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.batch import Batch
from jaxllm.cache.paged import PagedKVCache
from jaxllm.errors import ArgumentError
from jaxllm.layers.config import Config


def validate(
    batch: Batch, cache: PagedKVCache, config: Config, num_adapters: int
) -> tuple[Batch, jax.Array]:
    """A batch that is safe to run, and which of its tokens belong to an invalid sequence."""
    size = cache.block_size
    if batch.block_size != size:
        raise ArgumentError(
            f"the batch has blocks of {batch.block_size} tokens, and the cache of {size}; make the "
            "batch with the cache's block_size"
        )
    own: Any = jax.tree.map(jnp.asarray, batch)
    counts, owners = jnp.diff(own.query_starts), batch.owners
    real = jnp.arange(len(owners)) < own.num_tokens
    tables, lacks_blocks = _block_tables(own, cache.num_blocks, config)
    invalid = lacks_blocks | (own.context_lens < counts)

    known = _within(own.tokens, 0, config.vocab_size)
    placed = _within(own.positions, 0, config.context_length)
    stored = _within(own.slots, size, cache.num_blocks * size)
    faults = (real & ~(known & placed & stored)).astype(jnp.int32)
    invalid |= jnp.zeros_like(counts).at[owners].add(faults) > 0

    adapters = None
    if batch.adapters is not None:
        adapters, unknown = validate_adapters(batch.adapters, len(counts), num_adapters)
        invalid |= unknown
    safe = replace(
        batch,
        tokens=jnp.where(known, own.tokens, 0),
        positions=jnp.where(placed, own.positions, 0),
        slots=jnp.where(stored, own.slots, 0),
        context_lens=jnp.maximum(jnp.minimum(own.context_lens, tables.shape[1] * size), counts),
        block_tables=tables,
        adapters=adapters,
    )
    return safe, real & invalid[owners]


def validate_adapters(chosen: Any, rows: int, num_adapters: int) -> tuple[jax.Array, jax.Array]:
    """Indices that are safe to use, and which rows' own are not in the stack."""
    ids = jnp.asarray(chosen)
    if ids.shape != (rows,) or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ArgumentError(f"adapters is {ids.dtype}{list(ids.shape)}; expected int[{rows}]")
    known = _within(ids.astype(jnp.int32), -1, num_adapters)
    return jnp.where(known, ids.astype(jnp.int32), -1), ~known


def _block_tables(batch: Any, num_blocks: int, config: Config) -> tuple[jax.Array, jax.Array]:
    """Tables with only the pool's blocks, and which sequences lack a block that they read."""
    size, (seqs, width) = batch.block_size, batch.block_tables.shape
    # The kernels need a column for every query, even in a chunk that is longer than its table.
    columns = max(width, -(-len(batch.tokens) // (seqs * size)))
    tables = jnp.pad(batch.block_tables, ((0, 0), (0, columns - width)))
    present, starts = _within(tables, 1, num_blocks), jnp.arange(columns) * size
    read = starts < batch.context_lens[:, None]
    windows = [kind.attention.window or 0 for kind in config.kinds]
    if all(windows):  # blocks behind every layer's window may have been freed
        first = batch.context_lens - jnp.diff(batch.query_starts) + 1 - max(windows)
        read &= starts + size > first[:, None]
    lacks = (read & ~present).any(axis=1) | (batch.context_lens > width * size)
    return jnp.where(present, tables, 0), lacks


def _within(x: jax.Array, first: int, end: int) -> jax.Array:
    return (x >= first) & (x < end)
