"""Ragged paged attention in Pallas-Triton.

One kernel is launched with two tilings. Wide tiles take the prefills, and keep the tensor cores
busy. Narrow tiles take the rest, which is bound by memory; they use split-K (flash decoding)
on long contexts so that even one sequence fills the chip, and a second kernel merges the parts.

The output overwrites the queries. A row's queries are read by its own tasks only, and it is
written by its one task or by the merge, so there is no race.

In latent attention a key is read once, in two parts: the features that are also its value, and the
rest. Its cache must have 16 or 32 bits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxllm.pallas_kernels import plan, slots, softmax
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from jaxllm.pallas_kernels.integers import divide, quotient
from jaxllm.pallas_kernels.plan import Tasks, Tiles
from jaxllm.pallas_kernels.softmax import AttentionParams
from jaxllm.pallas_kernels.triton import keys, language
from jaxllm.pallas_kernels.triton.language import arange
from jaxllm.pallas_kernels.triton.tuning import AttentionTiling, Tuning, matmul_dtype

Array = jax.Array
MERGED = 32  # partial results that the merge reads at once


def paged_attention(
    queries: Array,  # [tokens, heads, head_dim]
    blocks: Array,  # [blocks, block_size, 2 * kv_heads, head_dim]; see ../slots.py for 8-bit types
    query_starts: Array,
    context_lens: Array,
    block_tables: Array,
    *,
    kv_dtype: DTypeLike,
    params: AttentionParams,
    gpu: GpuInfo,
    tuning: Tuning,
    interpret: bool = False,
) -> Array:
    tokens, heads, head_dim = queries.shape
    kv_heads = slots.count_heads(blocks.shape[2], head_dim, jnp.dtype(kv_dtype))
    group, seqs = heads // kv_heads, min(len(context_lens), tokens)
    narrow, wide = tuning.narrow, tuning.wide

    by_head = [
        x if x is None else jnp.asarray(x, jnp.float32) for x in (params.slopes, params.sinks)
    ]
    shared = block_tables, by_head, blocks
    attend = functools.partial(_attend, jnp.dtype(kv_dtype), params, group, gpu, interpret)
    cut = functools.partial(
        plan.cut_tiles, query_starts, context_lens, group=group, window=params.window
    )
    out = jnp.where(jnp.arange(tokens)[:, None, None] < query_starts[-1], queries, 0)

    # Wide tiles pay when a sequence fills half of one, and there are enough to occupy the chip.
    rows, least_rows = jnp.diff(query_starts) * group, gpu.cores // 4 * wide.rows // kv_heads
    is_wide = jnp.zeros(len(rows), bool)
    if tokens * group > max(least_rows, wide.rows // 2):
        is_wide = rows > wide.rows // 2
        is_wide &= jnp.where(is_wide, rows, 0).sum() > least_rows
        most = tokens * group // wide.rows + min(seqs, tokens * group // (wide.rows // 2))
        tiles = cut(is_wide, rows=wide.rows, max_tiles=most)
        # A prompt's last tiles are its longest, so they start first.
        tasks = Tasks._make([*(field[::-1] for field in tiles), None])
        (out,) = attend(wide, tasks, *shared, out, 0)

    most = min(tokens * group, tokens * group // narrow.rows + seqs)
    shares = pl.cdiv(tuning.programs_per_core * gpu.cores, kv_heads)
    tiles = cut(~is_wide, rows=narrow.rows, max_tiles=most)
    parts = plan.count_parts(tiles, shares=shares, least_keys=tuning.least_keys)
    tasks = plan.split_tiles(tiles, parts, keys=narrow.keys, max_tasks=most + shares)
    out, means, logs = attend(narrow, tasks, *shared, out, 2 * shares)
    out = _merge(tiles, parts, min(most, shares), means, logs, out, interpret)
    return out[..., : params.latent_dim]


def _attend(
    kv_dtype: jnp.dtype,
    params: AttentionParams,
    group: int,
    gpu: GpuInfo,
    interpret: bool,
    tiling: AttentionTiling,
    tasks: Tasks,
    block_tables: Array,
    by_head: list[Array | None],  # the slopes and the sinks
    blocks: Array,
    queries: Array,
    num_partials: int,
) -> list[Array]:
    _, heads, key_dim = queries.shape
    kv_heads, block_size, head_dim = heads // group, blocks.shape[1], params.latent_dim or key_dim
    # Shapes that Triton can multiply.
    width, rest_width = (max(pl.next_power_of_2(n), 16) for n in (head_dim, key_dim - head_dim))
    dtype, scaled = matmul_dtype(queries.dtype, kv_dtype), kv_dtype == jnp.int8
    dot = functools.partial(language.dot, interpret=interpret)
    exp2 = jnp.exp2 if interpret else language.exp2

    def paged_attention(*refs: Any) -> None:
        task, kv_head = divide(pl.program_id(0), kv_heads)
        pl.when(refs[0].num_rows[task] > 0)(lambda: run_task(task, kv_head, *refs))

    def run_task(
        task: Array,
        kv_head: Array,
        tasks: Any,
        tables_ref: Any,
        by_head: Any,
        pool_ref: Any,
        _: Any,
        out_ref: Any,
        *partial_refs: Any,
    ) -> None:
        seq, first_key, end_key = tasks.seq[task], tasks.first_key[task], tasks.end_key[task]
        row, feature = arange(tiling.rows), arange(width)[None]
        token, member = divide(tasks.first_row[task] + row, group)
        head, position = kv_head * group + member, token + tasks.shift[task]
        place = token[:, None], head[:, None], feature
        real = (row < tasks.num_rows[task])[:, None] & (feature < head_dim)
        q = language.load(out_ref, place, real).astype(dtype)
        row_slopes, sinks = (None if ref is None else ref[head] for ref in by_head)
        if params.latent_dim:
            rest, is_row = head_dim + arange(rest_width)[None], row < tasks.num_rows[task]
            q_rest = language.load(out_ref, (*place[:2], rest), is_row[:, None] & (rest < key_dim))

        def add_pass(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, mixed = state
            start = index * tiling.keys
            key = start + arange(tiling.keys)
            # Other slots may hold NaN, which a zero weight would not cancel: they read as zero.
            wanted = (key >= first_key) & (key < end_key)
            column, offset = divide(key, block_size)
            slot = language.load(tables_ref, (seq, column), wanted) * block_size + offset
            mask = wanted[:, None] & (feature < head_dim)
            if params.latent_dim:
                k = v = language.load(pool_ref, (slot[:, None], feature), mask)
            elif scaled:
                k, v = keys.read_codes(pool_ref, slot[:, None], kv_head * head_dim + feature, mask)
                sizes = kv_heads * head_dim + 2 * kv_head
                key_sizes, value_sizes = keys.read_sizes(pool_ref, slot, sizes, wanted)
            else:
                k, v = keys.read(pool_ref, slot[:, None], kv_head, feature, mask, kv_dtype, gpu)
            products = dot(q, k.astype(dtype).T)
            if params.latent_dim:
                in_rest = wanted[:, None] & (rest < key_dim)
                k_rest = language.load(pool_ref, (slot[:, None], rest), in_rest)
                products += dot(q_rest.astype(dtype), k_rest.astype(dtype).T)
            if scaled:
                products *= (key_sizes * slots.STEP)[None]
            scores = softmax.score(products, params)
            own, others = (position - start)[:, None], arange(tiling.keys)[None]
            if row_slopes is not None:
                distances = (own - others).astype(jnp.float32)
                scores -= (row_slopes * softmax.LOG2_E)[:, None] * distances
            seen = others <= own
            if params.window is not None:
                seen &= others > own - params.window
            scores = jnp.where(seen, scores, -jnp.inf)
            weights, decay, top, total = softmax.weigh(scores, top, total, exp2)
            if scaled:  # the step comes last, or small weights would underflow in float16
                weights *= value_sizes[None]
            return top, total, mixed * decay[:, None] + dot(weights.astype(dtype), v.astype(dtype))

        zeros = jnp.zeros(tiling.rows, jnp.float32)
        top, total = zeros + softmax.LOWEST, zeros
        if sinks is not None:
            top, total = softmax.start_at_sinks(sinks, position, first_key, end_key)
        start = top, total, jnp.zeros(q.shape, jnp.float32)
        passes = quotient(first_key, tiling.keys), quotient(end_key - 1, tiling.keys) + 1
        top, total, mixed = lax.fori_loop(*passes, add_pass, start)
        mean, log = softmax.finish(mixed * slots.STEP if scaled else mixed, top, total)

        if not partial_refs:
            return language.store(out_ref, place, mean, real)
        partial, (means_ref, logs_ref) = tasks.partial[task], partial_refs
        pl.when(partial < 0)(lambda: language.store(out_ref, place, mean, real))

        @pl.when(partial >= 0)
        def store_partial() -> None:
            language.store(means_ref, (partial, kv_head, row[:, None], feature), mean, real)
            language.store(logs_ref, (partial, kv_head, row), log, row < tasks.num_rows[task])

    shape = num_partials, kv_heads, tiling.rows
    partials = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((*shape, head_dim), shape)]
    pool = blocks.reshape(-1, *((key_dim,) if params.latent_dim else blocks.shape[2:]))
    return language.launch(
        paged_attention,
        (len(tasks.seq) * kv_heads,),
        (tasks, block_tables, by_head, pool),
        updates=[queries],
        results=partials if num_partials else (),
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )


def _merge(
    tiles: Tiles,
    parts: Array,
    most: int,
    means: Array,
    logs: Array,
    out: Array,
    interpret: bool,
) -> Array:
    """Writes each row of the split tiles as the weighted mean of its partial results."""
    _, kv_heads, rows, head_dim = means.shape
    group = out.shape[1] // kv_heads
    tile, _, real = plan.spread(jnp.where(parts > 1, 1, 0), most)
    num_rows = jnp.where(real, tiles.num_rows[tile], 0)
    splits = num_rows, tiles.first_row[tile], plan.first_partials(parts)[tile], parts[tile]

    def merge_parts(splits: Any, means_ref: Any, logs_ref: Any, _: Any, out_ref: Any) -> None:
        split, kv_head, row = map(pl.program_id, range(3))
        num_rows, first_row, first, count = (ref[split] for ref in splits)
        feature = arange(pl.next_power_of_2(head_dim))

        def add_parts(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, mixed = state
            part = index * MERGED + arange(MERGED)
            log = language.load(logs_ref, (first + part, kv_head, row), part < count, -jnp.inf)
            mask = (part < count)[:, None] & (feature < head_dim)[None]
            place = (first + part)[:, None], kv_head, row, feature[None]
            weights, decay, top, total = softmax.weigh(log[None], top, total)
            added = (weights.T * language.load(means_ref, place, mask)).sum(axis=0, keepdims=True)
            return top, total, mixed * decay[:, None] + added

        @pl.when(row < num_rows)
        def merge_row() -> None:
            zero = jnp.zeros(1, jnp.float32)
            start = zero + softmax.LOWEST, zero, jnp.zeros((1, len(feature)), jnp.float32)
            top, total, mixed = lax.fori_loop(0, quotient(count - 1, MERGED) + 1, add_parts, start)
            token, member = divide(first_row + row, group)
            place = token, kv_head * group + member, feature[None]
            mean, _ = softmax.finish(mixed, top, total)
            language.store(out_ref, place, mean, feature[None] < head_dim)

    grid = most, kv_heads, min(rows, len(out) * group)
    operands = splits, means, logs
    return language.launch(merge_parts, grid, operands, updates=[out], interpret=interpret)[0]
