"""Ragged paged attention in Mosaic GPU, for Hopper.

A program is one warpgroup, and runs one task of the plan. The copy engine (TMA) fetches its keys
and values block by block into a ring of buffers in shared memory, while the tensor cores (wgmma)
work on an earlier one. Mosaic has no masked store, so each task writes a whole tile of its own,
and XLA gathers and merges those.
"""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxllm.pallas_kernels import plan, softmax
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from jaxllm.pallas_kernels.plan import Tasks
from jaxllm.pallas_kernels.softmax import AttentionParams

Array = jax.Array

ROWS = 64  # the height of a wgmma
KEYS = ROWS  # per pass, so that a buffer of keys can also hold the result
STAGES = 3  # buffers in the ring; two programs' rings fit in a core
OLDEST_JAX = (0, 11, 2)


def unsupported_reason(
    gpu: GpuInfo, head_dim: int, block_size: int, queries: DTypeLike, cache: DTypeLike
) -> str | None:
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"
    if gpu.capability != 90:
        return f"it is for Hopper, and this GPU has compute capability {gpu.capability / 10}"
    if queries != jnp.bfloat16 or cache != jnp.bfloat16:
        return f"it takes bfloat16 only, not {jnp.dtype(queries)} with a {jnp.dtype(cache)} cache"
    if head_dim not in (64, 128):
        return f"it takes heads of 64 or 128, not {head_dim}"
    if KEYS % block_size:
        return f"it takes blocks of 8, 16, 32 or 64, not {block_size}"
    return None


def paged_attention(
    queries: Array,  # [tokens, heads, head_dim]
    blocks: Array,  # [blocks, block_size, 2 * kv_heads, head_dim]
    query_starts: Array,
    context_lens: Array,
    block_tables: Array,
    *,
    params: AttentionParams,
    gpu: GpuInfo,
    interpret: bool = False,
) -> Array:
    tokens, heads, head_dim = queries.shape
    kv_heads, seqs = blocks.shape[2] // 2, len(context_lens)
    group = heads // kv_heads
    rows = tokens * group

    # The merge reads `most_parts` results for every row, so large steps get fewer.
    most = min(rows, rows // ROWS + min(seqs, tokens))
    shares = pl.cdiv(2 * gpu.cores, kv_heads)
    most_parts = pl.cdiv(shares, pl.cdiv(rows, ROWS))
    tiles = plan.cut_tiles(
        query_starts,
        context_lens,
        jnp.ones(seqs, bool),
        group=group,
        rows=ROWS,
        window=params.window,
        max_tiles=most,
    )
    parts = jnp.minimum(plan.count_parts(tiles, shares=shares, least_keys=2 * KEYS), most_parts)
    tasks = plan.split_tiles(tiles, parts, keys=KEYS, max_tasks=most + shares)

    # A tile may start at any row, and reads past its own last one.
    by_head = queries.reshape(tokens, kv_heads, group, head_dim).swapaxes(0, 1)
    by_head = jnp.pad(by_head.reshape(kv_heads, rows, head_dim), ((0, 0), (0, ROWS), (0, 0)))
    slopes = jnp.asarray([0] * heads if params.slopes is None else params.slopes, jnp.float32)
    slopes = slopes.reshape(kv_heads, group)[:, jnp.arange(group + ROWS) % group]
    means, logs = _attend(tasks, block_tables, slopes, by_head, blocks, group, params, interpret)

    tile, row, real = plan.spread(tiles.num_rows, rows)
    part = jnp.arange(most_parts)
    task = (jnp.cumsum(parts) - parts)[tile, None] + part  # [rows, most_parts]
    taken = (real[:, None] & (part < parts[tile, None]))[..., None]
    place = jnp.where(taken[..., 0], task, 0), slice(None), jnp.where(real, row, 0)[:, None]
    weights = jax.nn.softmax(jnp.where(taken, logs[place] / softmax.LOG2_E, softmax.LOWEST), axis=1)
    out = jnp.where(taken[..., None], weights[..., None] * means[place], 0).sum(axis=1)
    out = out.reshape(tokens, group, kv_heads, head_dim).swapaxes(1, 2)
    return out.reshape(queries.shape).astype(queries.dtype)


def _attend(
    tasks: Tasks,
    block_tables: Array,
    slopes: Array,  # [kv_heads, group + ROWS], by row
    queries: Array,  # [kv_heads, rows + ROWS, head_dim]
    blocks: Array,
    group: int,
    params: AttentionParams,
    interpret: bool,
) -> tuple[Array, Array]:
    """Returns each task's mean values [tasks, kv_heads, ROWS, head_dim], and their log2 weights."""
    plgpu: Any = importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    kv_heads, _, head_dim = queries.shape
    block_size, dtype = blocks.shape[1], blocks.dtype
    matrix, column = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)

    def iota(shape: tuple[int, int], axis: int) -> Any:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=matrix)

    def paged_attention(*refs: Any) -> None:
        task, kv_head = lax.axis_index("task"), lax.axis_index("kv_head")
        fields = Tasks(*(refs[0][index, task] for index in range(len(tasks))))
        pl.when(fields.num_rows > 0)(lambda: run_task(task, kv_head, fields, *refs[1:]))

    def run_task(task: Array, kv_head: Array, own: Tasks, *refs: Any) -> None:
        tables_ref, slopes_ref, q_ref, pool_ref, means_ref, logs_ref = refs[:6]
        k_ring, v_ring, log_buffer, arrived = refs[6:]
        first_pass = own.first_key // KEYS
        passes = pl.cdiv(own.end_key, KEYS) - first_pass

        def fetch(index: Array) -> None:
            """Starts a pass's copies. Where the task has no block, its nearest one stands in."""
            stage = index % STAGES
            for start in range(0, KEYS, block_size):
                key = jnp.clip((first_pass + index) * KEYS + start, own.first_key, own.end_key - 1)
                block = tables_ref[own.seq, key // block_size]
                for half, ring in enumerate((k_ring, v_ring)):
                    source = pool_ref.at[block, :, 2 * kv_head + half]
                    target = ring.at[stage, pl.ds(start, block_size)]
                    plgpu.copy_gmem_to_smem(source, target, arrived.at[stage])

        lax.fori_loop(0, jnp.minimum(passes, STAGES), lambda index, _: fetch(index), None)
        q = plgpu.load(
            q_ref.at[kv_head, pl.ds(own.first_row, ROWS)], layout=matrix, optimized=False
        )
        row_slopes = None
        if params.slopes is not None:
            source = slopes_ref.at[kv_head, pl.ds(own.first_row % group, ROWS)]
            row_slopes = plgpu.load(source, layout=column, optimized=False)
        token = lax.div(iota((ROWS, KEYS), 0) + own.first_row, jnp.int32(group))

        def add_pass(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, mixed = state
            stage, start = index % STAGES, (first_pass + index) * KEYS
            plgpu.barrier_wait(arrived.at[stage])

            @pl.when((start < own.first_key) | (start + KEYS > own.end_key))
            def _() -> None:
                # Other slots may hold NaN, which a zero weight would not cancel.
                key = start + iota((KEYS, head_dim), 0)
                wanted = (key >= own.first_key) & (key < own.end_key)
                v_ring[stage] = jnp.where(wanted, v_ring[stage], 0)
                plgpu.commit_smem()

            def multiply_keys(products: Any) -> Any:
                plgpu.wgmma(products, q, k_ring.at[stage].transpose((1, 0)))
                return products[...]

            products = pl.run_scoped(multiply_keys, plgpu.ACC((ROWS, KEYS), jnp.float32))
            positions, keys = token + (own.shift - start), iota((ROWS, KEYS), 1)
            scores = softmax.score(products, positions, keys, row_slopes, params)
            weights, decay, top, total = softmax.weigh(scores, top, total)
            mixed = pl.run_state(
                lambda sums: plgpu.wgmma(sums, weights.astype(dtype), v_ring.at[stage])
            )(plgpu.ACC.init(mixed * softmax.across(decay, mixed)))
            pl.when(index + STAGES < passes)(functools.partial(fetch, index + STAGES))
            return top, total, mixed

        start = (
            plgpu.layout_cast(jnp.full(ROWS, softmax.LOWEST, jnp.float32), column),
            plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), column),
            plgpu.layout_cast(jnp.zeros((ROWS, head_dim), jnp.float32), matrix),
        )
        top, total, mixed = lax.fori_loop(0, passes, add_pass, start)
        mean, log = softmax.finish(mixed, top, total)
        k_ring[0], log_buffer[...] = mean.astype(dtype), log  # the ring is idle by now
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(k_ring.at[0], means_ref.at[task, kv_head])
        plgpu.copy_smem_to_gmem(log_buffer, logs_ref.at[task, kv_head])
        plgpu.wait_smem_to_gmem(0)

    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    ring = plgpu.SMEM((STAGES, KEYS, head_dim), dtype, transforms=swizzled)
    arrived = plgpu.Barrier(num_arrivals=2 * KEYS // block_size, num_barriers=STAGES)
    shape = len(tasks.seq), kv_heads, ROWS
    means, logs = plgpu.kernel(
        paged_attention,
        out_type=(
            jax.ShapeDtypeStruct((*shape, head_dim), dtype),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ),
        scratch_types=(ring, ring, plgpu.SMEM((ROWS,), jnp.float32), arrived),
        grid=shape[:2],
        grid_names=("task", "kv_head"),
        compiler_params=plgpu.CompilerParams(approx_math=params.soft_cap is None),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(jnp.stack(tasks), block_tables, slopes, queries, blocks)
    return means, logs
