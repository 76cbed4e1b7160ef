"""The kernels that treat each row alone: norms, RoPE, and writing and copying cache blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.integers import divide
from jaxllm.pallas_kernels.mosaic.launch import (
    Ref,
    Target,
    launch,
    program,
    wait_for_inputs,
)
from jaxllm.pallas_kernels.mosaic.tiles import ONE_ROW, ROWS, Tile

Array = jax.Array
PIECE = 4096  # the most elements that a program moves


@functools.partial(jax.jit, static_argnames=("target", "eps", "dtype"))
def norm(
    terms: Sequence[Array],
    gain: Array,
    bias: Array | None,
    *,
    target: Target,
    eps: float,
    dtype: Any,
) -> Array:
    """`Backend.norm` of the sum of the terms, in `dtype`."""
    width, shape = len(gain), terms[0].shape
    parts = [term.reshape(-1, width) for term in terms]
    tile = Tile(target, (1, width + -width % 512), ONE_ROW)
    if width <= 256:
        tile = Tile(target, (16, width + -width % 64), ROWS)

    def normalize(inputs: Any, out_ref: Ref, *_: Any) -> None:
        term_refs, gain_ref, bias_ref = inputs
        wait_for_inputs(target)
        rows, columns = program() * tile.shape[0] + tile.iota(0), tile.iota(1)
        inside = (rows < len(parts[0])) & (columns < width)

        def load(ref: Ref, rows: Any) -> Array:
            return tile.load(ref, rows, columns, inside).astype(jnp.float32)

        def mean(x: Array) -> Array:
            return jnp.asarray(x.sum(axis=1) * (1 / width))

        gains = load(gain_ref, 0)
        x = functools.reduce(jnp.add, [load(ref, rows) for ref in term_refs])
        if bias_ref is not None:
            x = jnp.where(inside, x - tile.repeat(mean(x), 1), 0)
        x = x * tile.repeat(lax.rsqrt(mean(x * x) + eps), 1) * gains
        tile.store(out_ref, rows, columns, x if bias is None else x + load(bias_ref, 0), inside)

    inputs = parts, gain[None], None if bias is None else bias[None]
    programs = pl.cdiv(len(parts[0]), tile.shape[0])
    out, _ = launch(
        target, normalize, inputs, jax.ShapeDtypeStruct(parts[0].shape, dtype), programs=programs
    )
    return jnp.reshape(out, shape)


@functools.partial(jax.jit, static_argnames="target")
def rope_and_cache(
    blocks: Array,
    queries: Array,
    keys: Array,
    values: Array,
    cos: Array,
    sin: Array,
    slots: Array,
    *,
    target: Target,
) -> tuple[Array, Array]:
    """`Backend.rope_and_cache`, for a cache of 16 or 32 bits. A program has 16 heads of a token."""
    (tokens, heads, head_dim), kv_heads, half = queries.shape, keys.shape[1], cos.shape[1]
    tile = Tile(target, (16, head_dim + -head_dim % 64), ROWS)
    chunks = pl.cdiv(heads, 16)

    def rotate_and_write(inputs: Any, out_ref: Ref, pool_ref: Ref, _: Any) -> None:
        q_ref, k_ref, v_ref, cos_ref, sin_ref, slots_ref = inputs
        wait_for_inputs(target)
        token, chunk = divide(program(), chunks)
        head, feature, slot = chunk * 16 + tile.iota(0), tile.iota(1), slots_ref[token]
        is_first, turns = feature < half, feature < 2 * half
        angle = jnp.where(is_first, feature, feature - half)
        partner = jnp.where(is_first, feature + half, angle)
        c, s = (tile.load(ref, token, angle, turns, step=half) for ref in (cos_ref, sin_ref))

        def rotate(ref: Ref, row: Array, real: Array) -> Array:
            x = tile.load(ref, row, feature, real).astype(jnp.float32)
            other = tile.load(ref, row, partner, real & turns, step=half).astype(jnp.float32)
            turned = x * c + other * jnp.where(is_first, -s, s)
            return jnp.where(turns, turned, x).astype(ref.dtype)

        is_query, is_key = ((head < count) & (feature < head_dim) for count in (heads, kv_heads))
        q = rotate(q_ref, token * heads + head, is_query)
        k = rotate(k_ref, token * kv_heads + head, is_key)
        v = tile.load(v_ref, token * kv_heads + head, feature, is_key)
        tile.store(out_ref, token * heads + head, feature, q, is_query)
        for which, x in enumerate((k, v)):  # padding has the null slot
            row = (slot * kv_heads + head) * 2 + which
            tile.store(pool_ref, row, feature, x.astype(jnp.float32), is_key & (slot > 0))

    inputs = *(x.reshape(-1, head_dim) for x in (queries, keys, values)), cos, sin, slots
    out, pool = launch(
        target,
        rotate_and_write,
        inputs,
        jax.ShapeDtypeStruct(inputs[0].shape, queries.dtype),
        programs=tokens * chunks,
        updates=blocks.reshape(-1, head_dim),
    )
    return out.reshape(queries.shape), pool.reshape(blocks.shape)


@functools.partial(jax.jit, static_argnames="target")
def reshape_and_cache(
    blocks: Array, rows: Array, slots: Array, live: Array, *, target: Target
) -> Array:
    """Writes rows[i] to slots[i] of `blocks`, for the first `live` rows."""
    index, rows = jnp.arange(len(rows)), rows.reshape(len(rows), -1)
    pool = blocks.reshape(-1, rows.shape[1])
    pool = _move(target, "write_slots", rows, index, pool, jnp.where(index < live, slots, -1))
    return pool.reshape(blocks.shape)


@functools.partial(jax.jit, static_argnames="target")
def copy_blocks(blocks: Array, sources: Array, targets: Array, *, target: Target) -> Array:
    """Copies block sources[i] to targets[i]. A block may be both only in a pair with itself."""
    pool, targets = blocks.reshape(len(blocks), -1), jnp.where(sources == targets, -1, targets)
    return _move(target, "copy_pairs", None, sources, pool, targets).reshape(blocks.shape)


def _move(
    target: Target, name: str, source: Array | None, rows: Array, pool: Array, places: Array
) -> Array:
    """Sets pool[places] to source[rows], but for negative places. No source means the pool."""
    width = pool.shape[1]
    tile = Tile(target, (1, min(width + -width % 512, PIECE)), ONE_ROW)
    pieces = pl.cdiv(width, tile.shape[1])

    def move(inputs: Any, _: Any, pool_ref: Ref, __: Any) -> None:
        source_ref, rows_ref, places_ref = inputs
        wait_for_inputs(target)
        index, piece = divide(program(), pieces)
        row, place = rows_ref[index], places_ref[index]

        @pl.when(place >= 0)
        def move_piece() -> None:
            columns = piece * tile.shape[1] + tile.iota(1)
            ref = pool_ref if source_ref is None else source_ref
            values = tile.load_own(ref, row, columns, columns < width)
            tile.store(pool_ref, place, columns, values, columns < width)

    move.__name__ = name
    inputs = source, rows, places
    moved: Array = launch(target, move, inputs, programs=len(rows) * pieces, updates=pool)[1]
    return moved
