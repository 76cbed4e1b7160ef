"""The `xla` backend's cache blocks: their layout, writing to them and attending over them.

Attention loops over tiles of queries and spans of keys. The trip counts come from the batch, so
its cost follows the blocks in use, and neither the pool's size nor the block tables' width.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.batch import Batch, Ints
from jaxllm.ops.backend import BlockSpec

SPAN = 128  # keys per pass
PREFILL_TILE = 64  # queries of one sequence per pass
DECODE_GROUP = 8  # single-token sequences per pass

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # top score, sum of weights, weighted values


def matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum that adds in float32, and does not round float32 inputs on any device."""
    return jnp.einsum(
        subscripts, a, b, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
    )


def block_layout(spec: BlockSpec) -> jax.ShapeDtypeStruct:
    """[block_size, 2 * kv_heads, head_dim], with each head's key and value side by side."""
    # bfloat16 is kept as its bits: XLA:CPU converts a whole array to scatter one bfloat16 into it.
    dtype = jnp.uint16 if spec.dtype == jnp.bfloat16 else spec.dtype
    return jax.ShapeDtypeStruct((spec.block_size, 2 * spec.kv_heads, spec.head_dim), dtype)


def _value_dtype(blocks: jax.Array) -> jnp.dtype:
    return jnp.dtype(jnp.bfloat16) if blocks.dtype == jnp.uint16 else blocks.dtype


def write(blocks: jax.Array, keys: jax.Array, values: jax.Array, slots: Ints) -> jax.Array:
    rows = jnp.stack([keys, values], axis=2).reshape(len(keys), *blocks.shape[2:])
    block, offset = jnp.divmod(slots, blocks.shape[1])
    return blocks.at[block, offset].set(rows.astype(_value_dtype(blocks)).view(blocks.dtype))


def attend(queries: jax.Array, blocks: jax.Array, batch: Batch) -> jax.Array:
    """Decodes go in groups and longer chunks in tiles, so that neither is mostly padding."""
    counts = jnp.diff(batch.query_starts)
    out = jnp.zeros((len(queries) + 1, *queries.shape[1:]), queries.dtype)  # the last row is spare
    group = min(DECODE_GROUP, len(counts))
    out = _attend_tiles(out, queries, blocks, batch, jnp.where(counts == 1, 1, 0), 1, group)
    if len(queries) > 1:
        tile = min(PREFILL_TILE, len(queries))
        out = _attend_tiles(out, queries, blocks, batch, jnp.where(counts > 1, counts, 0), tile, 1)
    return out[:-1]


def _attend_tiles(
    out: jax.Array,
    queries: jax.Array,
    blocks: jax.Array,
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
        visible = jnp.where(real, (batch.context_lens - counts)[seq, None] + query + 1, 0)
        result = _attend_spans(queries[rows], blocks, batch.block_tables[seq], visible)
        return out.at[jnp.where(real, rows, len(queries))].set(result)

    filled: jax.Array = lax.fori_loop(0, -(-ends[-1] // group), attend_group, out)
    return filled


def _attend_spans(
    queries: jax.Array,  # [group, tile, heads, head_dim]
    blocks: jax.Array,
    tables: jax.Array,  # [group, max_blocks]
    visible: jax.Array,  # [group, tile] how many keys each query sees
) -> jax.Array:
    """Online softmax, one span of keys at a time."""
    group, tile, _, head_dim = queries.shape
    block_size, kv_heads = blocks.shape[1], blocks.shape[2] // 2
    span_blocks = max(SPAN // block_size, 1)
    span = span_blocks * block_size
    q = queries.reshape(group, tile, kv_heads, -1, head_dim).swapaxes(1, 2)

    def add_span(index: jax.Array, state: Softmax) -> Softmax:
        top, total, mixed = state
        columns = jnp.minimum(index * span_blocks + jnp.arange(span_blocks), tables.shape[1] - 1)
        kv = blocks[tables[:, columns]].view(_value_dtype(blocks)).astype(jnp.float32)
        kv = kv.reshape(group, span, kv_heads, 2, head_dim)
        seen = index * span + jnp.arange(span) < visible[:, :, None]  # [group, tile, span]

        scores = matmul("ghtqd,gshd->ghtqs", q, kv[:, :, :, 0])
        scores = jnp.where(seen[:, None, :, None], scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        # Unused slots may hold NaN, which a zero weight would not cancel.
        values = jnp.where(seen.any(axis=1)[:, :, None, None], kv[:, :, :, 1], 0)
        return (
            new_top,
            total * decay + weights.sum(axis=-1, keepdims=True),
            mixed * decay + matmul("ghtqs,gshd->ghtqd", weights, values),
        )

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = zeros + np.finfo(np.float32).min, zeros, jnp.zeros(q.shape, jnp.float32)
    _, total, mixed = lax.fori_loop(0, -(-visible.max() // span), add_span, start)
    result: jax.Array = mixed / jnp.where(total > 0, total, 1)
    return result.swapaxes(1, 2).reshape(queries.shape).astype(queries.dtype)
