"""The `xla` backend's cache blocks: their layout, which the GPU kernels share, and attention.

Attention loops over tiles of queries and spans of keys. The trip counts come from the batch, so
its cost follows the blocks in use, and neither the pool's size nor the block tables' width.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.ops.backend import AttentionParams, BlockSpec, KeyRange
from jaxllm.ops.xla import int8_cache

SPAN = 128  # keys per pass
PREFILL_TILE = 64  # queries of one sequence per pass
NO_WINDOW = 2**30
DECODE_GROUP = 8  # single-token sequences per pass

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # top score, sum of weights, weighted values


def matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum that adds in float32, and does not round float32 inputs on any device."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def block_layout(spec: BlockSpec) -> jax.ShapeDtypeStruct:
    width = spec.head_dim // 2 if spec.is_latent else spec.head_dim
    head = jax.ShapeDtypeStruct((spec.block_size, spec.kv_heads, width), jnp.float32)
    layout = jax.eval_shape(functools.partial(encode, dtype=spec.dtype), head, head)
    return jax.ShapeDtypeStruct(layout.shape, layout.dtype)


def encode(keys: jax.Array, values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Makes each row's slot: [2 * kv_heads, head_dim], with a head's key and value side by side.

    With an 8-bit float it is int16 [kv_heads, head_dim], with keys in the high bytes.
    """
    if jnp.dtype(dtype) == jnp.int8:
        return int8_cache.encode(keys, values)
    if jnp.dtype(dtype).itemsize > 1:
        return jnp.stack([keys, values], axis=2).reshape(len(keys), -1, keys.shape[2]).astype(dtype)
    most = float(jnp.finfo(dtype).max)
    k, v = (jnp.clip(x.astype(jnp.float32), -most, most).astype(dtype) for x in (keys, values))
    return k.view(jnp.int8).astype(jnp.int16) << 8 | v.view(jnp.uint8).astype(jnp.int16)


def decode(slots: jax.Array, dtype: DTypeLike, head_dim: int) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 keys and values, each [..., kv_heads, head_dim]."""
    if jnp.dtype(dtype) == jnp.int8:
        return int8_cache.decode(slots, head_dim)
    if jnp.dtype(dtype).itemsize > 1:
        k, v = (lax.slice_in_dim(slots, first, None, 2, slots.ndim - 2) for first in (0, 1))
    else:
        k, v = (slots >> 8).astype(jnp.int8), slots.astype(jnp.int8)
    return k.view(dtype).astype(jnp.float32), v.view(dtype).astype(jnp.float32)


def read(
    slots: jax.Array,
    dtype: DTypeLike,
    head_dim: int,
    params: AttentionParams,
    decode: Callable[..., tuple[jax.Array, jax.Array]] = decode,
) -> tuple[jax.Array, jax.Array]:
    """Like `decode`, for a latent cache too, whose slots have a key in two halves."""
    if params.latent_dim is None:
        return decode(slots, dtype, head_dim)
    keys = jnp.concatenate(decode(slots, dtype, head_dim // 2), axis=-1)
    return keys, keys[..., : params.latent_dim]


def attend(
    queries: jax.Array,
    blocks: jax.Array,
    dtype: DTypeLike,
    batch: Batch,
    params: AttentionParams,
    key_range: KeyRange,
) -> jax.Array:
    """Decodes go in groups and longer chunks in tiles, so that neither is mostly padding."""
    spans = functools.partial(_attend_spans, blocks, dtype, batch.block_tables, params, key_range)
    counts = jnp.diff(batch.query_starts)
    rows, heads, head_dim = queries.shape
    out = jnp.zeros((rows + 1, heads, params.latent_dim or head_dim), queries.dtype)  # one is spare
    group = min(DECODE_GROUP, len(counts))
    out = _attend_tiles(out, queries, spans, batch, jnp.where(counts == 1, 1, 0), 1, group)
    if len(queries) > 1:
        tile = min(PREFILL_TILE, len(queries))
        out = _attend_tiles(out, queries, spans, batch, jnp.where(counts > 1, counts, 0), tile, 1)
    return out[:-1]


def adjust_scores(
    scores: jax.Array,  # [seqs, kv_heads, queries, heads of a KV head, keys], scaled
    positions: jax.Array,  # [seqs, queries], and -1 for padding
    keys: jax.Array,  # [seqs, keys] their positions
    params: AttentionParams,
    key_range: KeyRange,
    until: jax.Array | None = None,  # [seqs, queries] each also sees the keys before this position
) -> tuple[jax.Array, jax.Array]:
    """Applies the soft cap, the biases and the mask. Also returns which keys each query sees."""
    keys, distances = keys[:, None], positions[:, :, None] - keys[:, None]
    if params.soft_cap is not None:
        scores = params.soft_cap * jnp.tanh(scores / params.soft_cap)
    if params.slopes is not None:
        slopes = jnp.asarray(params.slopes, jnp.float32).reshape(scores.shape[1], 1, -1, 1)
        scores -= slopes * distances[:, None, :, None].astype(jnp.float32)
    if params.biases is not None:
        farthest = params.biases.shape[1] // 2
        biases = params.biases[:, farthest - distances.clip(-farthest, farthest)]
        scores += biases.reshape(scores.shape[1], -1, *distances.shape).transpose(2, 0, 3, 1, 4)
    if key_range.ends is None:
        seen = distances >= 0 if until is None else (distances >= 0) | (keys < until[:, :, None])
    else:
        seen = (keys < key_range.ends[:, None, None]) & (positions[:, :, None] >= 0)
    seen &= distances < (params.window or NO_WINDOW)
    if key_range.firsts is not None:
        seen &= keys >= key_range.firsts[:, None, None]
    return jnp.where(seen[:, None, :, None], scores, -jnp.inf), seen


def _attend_tiles(
    out: jax.Array,
    queries: jax.Array,
    attend_spans: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    batch: Batch,
    counts: jax.Array,
    tile: int,
    group: int,
) -> jax.Array:
    """Fills `out` for counts[s] queries of each sequence s, `group` tiles of `tile` at a time."""
    tiles = -(-counts // tile)
    ends = jnp.cumsum(tiles)

    def attend_group(step: jax.Array, out: jax.Array) -> jax.Array:
        index = step * group + jnp.arange(group)
        seq = jnp.minimum((ends <= index[:, None]).sum(axis=1), len(counts) - 1)
        query = (index - ends[seq] + tiles[seq])[:, None] * tile + jnp.arange(tile)
        real = query < counts[seq, None]  # [group, tile]
        rows = jnp.where(real, batch.query_starts[seq, None] + query, 0)
        positions = jnp.where(real, (batch.context_lens - counts)[seq, None] + query, -1)
        result = attend_spans(queries[rows], seq, positions)
        return out.at[jnp.where(real, rows, len(queries))].set(result)

    filled: jax.Array = lax.fori_loop(0, -(-ends[-1] // group), attend_group, out)
    return filled


def _attend_spans(
    blocks: jax.Array,
    dtype: DTypeLike,
    tables: Ints,
    params: AttentionParams,
    key_range: KeyRange,
    queries: jax.Array,  # [group, tile, heads, head_dim]
    seqs: jax.Array,  # [group]
    positions: jax.Array,  # [group, tile], and -1 for padding
) -> jax.Array:
    """Online softmax, one span of keys at a time. Each tile starts at its window's first block."""
    group, tile, heads, head_dim = queries.shape
    _, block_size, kv_heads, value_dim = read(blocks[:0], dtype, head_dim, params)[1].shape
    span_blocks = max(SPAN // block_size, 1)
    span = span_blocks * block_size
    window = params.window or NO_WINDOW
    firsts, ends = (None if x is None else x[seqs] for x in key_range)
    tables, key_range = tables[seqs], KeyRange(firsts, ends)
    first = jnp.maximum(positions[:, :1] + 1 - window, 0 if firsts is None else firsts[:, None])
    first_block = first // block_size
    last = positions if ends is None else jnp.where(positions >= 0, ends[:, None] - 1, -1)
    q = queries.reshape(group, tile, kv_heads, -1, head_dim).swapaxes(1, 2)
    q = q.astype(jnp.float32) * params.scale

    def add_span(index: jax.Array, state: Softmax) -> Softmax:
        top, total, mixed = state
        columns = first_block + index * span_blocks + jnp.arange(span_blocks)
        chosen = tables[jnp.arange(group)[:, None], jnp.minimum(columns, tables.shape[1] - 1)]
        slots = blocks[chosen].reshape(group, span, *blocks.shape[2:])
        keys, values = read(slots, dtype, head_dim, params)
        places = first_block * block_size + index * span + jnp.arange(span)
        scores = matmul("ghtqd,gshd->ghtqs", q, keys)
        scores, seen = adjust_scores(scores, positions, places, params, key_range)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        # Unused slots may hold NaN, which a zero weight would not cancel.
        values = jnp.where(seen.any(axis=1)[:, :, None, None], values, 0)
        return (
            new_top,
            total * decay + weights.sum(axis=-1, keepdims=True),
            mixed * decay + matmul("ghtqs,gshd->ghtqd", weights, values),
        )

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    top, total = zeros + np.finfo(np.float32).min, zeros
    if params.sinks is not None:
        top, total = zeros + params.sinks.reshape(kv_heads, 1, -1, 1), zeros + 1
    start = top, total, jnp.zeros((*q.shape[:-1], value_dim), jnp.float32)
    count = (last - first_block * block_size).max() // span + 1
    _, total, mixed = lax.fori_loop(0, count, add_span, start)
    result: jax.Array = mixed / jnp.where(total > 0, total, 1)
    return result.swapaxes(1, 2).reshape(group, tile, heads, value_dim).astype(queries.dtype)
