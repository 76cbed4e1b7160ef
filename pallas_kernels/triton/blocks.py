"""The kernels that write cache blocks. Both work in place: their result aliases the pool."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.triton import language

Array = jax.Array
PIECE = 2048  # the most elements that a program of four warps moves


def reshape_and_cache(
    blocks: Array, rows: Array, slots: Array, live: Array, *, interpret: bool = False
) -> Array:
    """Writes rows[i] to slots[i] of `blocks`, for the first `live` rows."""
    if rows.shape[1:] != blocks.shape[2:] or rows.dtype != blocks.dtype:
        raise ValueError(f"cannot write {rows.dtype}{rows.shape} to {blocks.dtype}{blocks.shape}")
    width = math.prod(rows.shape[1:])

    def write_slots(live_ref: Any, slots_ref: Any, rows_ref: Any, _: Any, pool_ref: Any) -> None:
        row, columns = pl.program_id(0), _columns(width)

        @pl.when(row < live_ref[0])
        def write() -> None:
            _move(rows_ref, row, pool_ref, slots_ref[row], columns)

    operands = live.reshape(1), slots, rows.reshape(-1, width)
    return _in_place(write_slots, len(rows), width, operands, blocks, interpret)


def copy_blocks(blocks: Array, sources: Array, targets: Array, *, interpret: bool = False) -> Array:
    """Copies block sources[i] to targets[i]. A block may be both only in a pair with itself."""
    width = math.prod(blocks.shape[1:])

    def copy_pairs(sources_ref: Any, targets_ref: Any, _: Any, pool_ref: Any) -> None:
        pair, columns = pl.program_id(0), _columns(width)
        source, target = sources_ref[pair], targets_ref[pair]
        pl.when(source != target)(lambda: _move(pool_ref, source, pool_ref, target, columns))

    return _in_place(copy_pairs, len(sources), width, (sources, targets), blocks, interpret)


def _in_place(
    kernel: Any, rows: int, width: int, operands: tuple[Array, ...], blocks: Array, interpret: bool
) -> Array:
    pool = blocks.reshape(-1, width)
    grid = rows, pl.cdiv(width, PIECE)
    warps = max(_piece(width) * 4 // PIECE, 1)
    (pool,) = language.launch(
        kernel, grid, operands, updates=[pool], warps=warps, interpret=interpret
    )
    return pool.reshape(blocks.shape)


def _piece(width: int) -> int:
    return min(PIECE, pl.next_power_of_2(width))


def _columns(width: int) -> Array:
    return pl.program_id(1) * PIECE + jnp.arange(_piece(width), dtype=jnp.int32)


def _move(from_ref: Any, source: Array, to_ref: Any, target: Array, columns: Array) -> None:
    inside = columns < to_ref.shape[1]
    language.store(
        to_ref, (target, columns), language.load(from_ref, (source, columns), inside), inside
    )
