"""Ragged paged attention: one kernel for prefills and decodes, and one that merges split-K's parts.

`plan.py` says what a task is. Each consumer keeps an online softmax for 64 of its rows.
Passes start at multiples of their length, so without split-K a row's result has the same bits
whichever other rows share its tile or its step.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels import softmax
from jaxllm.pallas_kernels.integers import divide, quotient
from jaxllm.pallas_kernels.mosaic import keys, schedule, tensor_cores, tiles
from jaxllm.pallas_kernels.mosaic.keys import KEYS, VALUES, Cache, Fetcher, Span
from jaxllm.pallas_kernels.mosaic.launch import (
    Ref,
    Target,
    launch,
    plgpu,
    program,
    wait_for_inputs,
    warpgroup,
)
from jaxllm.pallas_kernels.mosaic.pipeline import Loop, Pipeline
from jaxllm.pallas_kernels.mosaic.schedule import Merges, Schedule, Sequences
from jaxllm.pallas_kernels.mosaic.tiles import COLUMNS, MATRIX, ROWS, Tile
from jaxllm.pallas_kernels.mosaic.tuning import AttentionTiling
from jaxllm.pallas_kernels.plan import Tasks
from jaxllm.pallas_kernels.softmax import LOG2_E, AttentionParams

Array = jax.Array
HEIGHT = 64  # a consumer's rows


class Inputs(NamedTuple):
    plan: Any  # a Schedule
    queries: Any  # [tokens * heads, head_dim]
    pool: Any
    tables: Any
    slopes: Any  # [1, heads], or None
    sinks: Any
    biases: Any


class Partials(NamedTuple):
    """The results of the tasks of split tiles, by partial, KV head and row."""

    means: Any  # [those, head_dim]
    logs: Any  # [those, 1] the log2 of the total weight


class Task(NamedTuple):
    own: Tasks  # with scalar fields
    kv_head: Array
    first_pass: Array
    passes: Array


@functools.partial(jax.jit, static_argnames=("target", "cache", "tiling", "split"))
def paged_attention(
    queries: Array,  # [tokens, heads, head_dim]
    blocks: Array,
    sequences: Sequences,
    block_tables: Array,
    params: AttentionParams,
    *,
    target: Target,
    cache: Cache,
    tiling: AttentionTiling,
    split: bool,
) -> Array:
    tokens, heads, head_dim = queries.shape
    group, rows = heads // cache.kv_heads, HEIGHT * tiling.consumers
    programs = tiling.per_core * target.gpu.cores
    plan = schedule.make(
        sequences,
        tokens=tokens,
        group=group,
        kv_heads=cache.kv_heads,
        window=params.window,
        rows=rows,
        keys=tiling.keys,
        programs=programs,
        split=split,
    )
    slopes, sinks = (
        x if x is None else x.astype(jnp.float32)[None] for x in (params.slopes, params.sinks)
    )
    inputs = Inputs(
        plan,
        queries.reshape(-1, head_dim),
        blocks.reshape(len(blocks) * cache.block_size, -1),
        block_tables,
        slopes,
        sinks,
        params.biases,
    )
    count = schedule.most_partials(programs, cache.kv_heads) * cache.kv_heads * rows
    partials = Partials(
        jax.ShapeDtypeStruct((count, cache.size(VALUES)), queries.dtype),
        jax.ShapeDtypeStruct((count, 1), jnp.float32),
    )
    means = jax.ShapeDtypeStruct((tokens * heads, cache.size(VALUES)), queries.dtype)
    outputs = means, partials if split else None

    fetcher = keys.choose_fetcher(target, cache, tiling.keys)
    pipeline = Pipeline(target, programs, tiling.stages, fetcher.arrivals, tiling.consumers)
    dtype = tensor_cores.piece_dtype(cache.matmul_dtype)
    pieces = tensor_cores.count_pieces(cache.matmul_dtype)
    widths = cache.width(KEYS), cache.width(VALUES)
    rings = [tiles.buffer((tiling.stages, pieces, tiling.keys, width), dtype) for width in widths]
    own_queries = tiles.buffer((tiling.consumers, pieces, HEIGHT, widths[KEYS]), dtype)
    cleaned = plgpu.Barrier(num_arrivals=tiling.consumers) if target.is_hopper else None

    def paged_attention(inputs: Inputs, outputs: Any, _: Any, scratch: Any) -> None:
        own_queries, key_ring, value_ring, cleaned, barriers = scratch
        cached = keys.Refs(inputs.pool, inputs.tables, key_ring, value_ring)
        settings = fetcher, tiling, params, group, sequences.ends is None
        work = _Work(*settings, inputs, cached, own_queries, cleaned, *outputs)
        wait_for_inputs(target)
        pipeline.run(work, inputs.plan.counts[0] * cache.kv_heads, barriers)

    scratch = own_queries, *rings, cleaned, pipeline.barriers()
    (out, partials), _ = launch(
        target,
        paged_attention,
        inputs,
        outputs,
        scratch=scratch,
        approximate=params.soft_cap is None,  # the hardware's tanh is too coarse
        **pipeline.grid,
    )
    if split:
        out = _merge(target, plan, partials, out, cache.kv_heads, group, rows)
    return jnp.reshape(out, (tokens, heads, -1))


@dataclass(frozen=True)
class _Work:
    fetcher: Fetcher
    tiling: AttentionTiling
    params: AttentionParams
    group: int
    is_causal: bool
    refs: Inputs
    cached: keys.Refs
    own_queries: Ref
    cleaned: Ref
    out: Ref
    partials: Partials | None

    def describe(self, index: Array) -> Task:
        """A task's KV heads run side by side, and so read whole slots between them."""
        place, kv_head = divide(index, self.fetcher.cache.kv_heads)
        own = Tasks(*(self.refs.plan.tasks[field, place] for field in range(len(Tasks._fields))))
        first_pass = quotient(own.first_key, self.tiling.keys)
        end_pass = quotient(own.end_key + self.tiling.keys - 1, self.tiling.keys)
        return Task(own, kv_head, first_pass, end_pass - first_pass)

    def fetch(self, task: Task, index: Array, stage: Array, barrier: Ref) -> None:
        self.fetcher.fetch(self.cached, self._span(task, index), stage, barrier)

    def compute(self, task: Task, loop: Loop) -> None:
        if self.tiling.consumers == 1:
            return self._attend(task, loop)
        has_rows = warpgroup() * HEIGHT < task.own.num_rows
        pl.when(has_rows)(lambda: self._attend(task, loop))
        pl.when(~has_rows)(lambda: loop(lambda i, stage, _: self._clean(task, i, stage), None))

    def _attend(self, task: Task, loop: Loop) -> None:
        target, cache = self.fetcher.target, self.fetcher.cache
        own_queries, dtype = self.own_queries.at[warpgroup()], cache.matmul_dtype
        tile = Tile(target, (HEIGHT, cache.width(KEYS)), ROWS)
        queries = tile.load(self.refs.queries, *self._places(task, tile, KEYS), step=cache.head_dim)
        pieces = tensor_cores.pieces(queries, dtype)
        for index, piece in enumerate(pieces):
            own_queries[index] = piece
        if target.is_hopper:
            plgpu.commit_smem()

        def add_pass(index: Array, stage: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, mixed = state
            q, k, v = (
                [ref.at[piece] for piece in range(len(pieces))]
                for ref in (own_queries, self.cached.keys.at[stage], self.cached.values.at[stage])
            )
            self._clean(task, index, stage)
            products = tensor_cores.multiply(target, None, q, k, transposed=True)
            scores, scale = self._score(task, self._span(task, index).start, products)
            weights, decay, top, total = softmax.weigh(scores, top, total, scale=scale)
            mixed *= softmax.across(decay, mixed)
            mixed = tensor_cores.multiply(target, mixed, tensor_cores.pieces(weights, dtype), v)
            return top, total, mixed

        tile = Tile(target, (HEIGHT, cache.width(VALUES)), MATRIX)
        column, own = tile.without(1), task.own
        top, total = column.full(softmax.LOWEST), column.full(0)
        if self.params.sinks is not None:
            token, head = self._token_and_head(task, column.iota())
            sinks, keys = column.load(self.refs.sinks, 0, head), (own.first_key, own.end_key)
            top, total = softmax.start_at_sinks(sinks, token + own.shift, *keys)
        top, total, mixed = loop(add_pass, (top, total, tile.full(0)))
        self._store(task, tile, *softmax.finish(mixed, top, total))

    def _score(self, task: Task, start: Array, products: Array) -> tuple[Array, float]:
        """Returns the scores, and the factor that turns them into bits."""
        params, own, tile = self.params, task.own, Tile(self.fetcher.target, products.shape, MATRIX)
        column = tile.without(1)
        token, head = self._token_and_head(task, column.iota())
        position = token + (own.shift - start)  # like the keys, from the start of this pass

        scores, scale = products, params.scale * LOG2_E
        is_plain = params.soft_cap is None and params.slopes is None and params.biases is None
        if not is_plain or self.fetcher.cache.matmul_dtype == jnp.float32:
            scores, scale = softmax.score(products, params), 1
        if params.slopes is not None:
            slopes = column.load(self.refs.slopes, 0, head) * LOG2_E
            distances = tile.repeat(position, 1) - tile.iota(1)
            scores -= tile.repeat(slopes, 1) * distances.astype(jnp.float32)
        if params.biases is not None:
            farthest = self.refs.biases.shape[1] // 2
            places = jnp.clip(tile.iota(1) - tile.repeat(position, 1), -farthest, farthest)
            biases = tile.load(self.refs.biases, tile.repeat(head, 1), farthest + places, step=1)
            scores += biases * LOG2_E

        def bounds(position: Array) -> tuple[Any, Any]:
            """The first key that a row sees, and the one past its last."""
            first, end = own.first_key - start, own.end_key - start
            if params.window is not None:
                first = jnp.maximum(first, position + 1 - params.window)
            return first, jnp.minimum(end, position + 1) if self.is_causal else end

        def mask() -> Array:
            first, end = (tile.repeat(column.cast(bound), 1) for bound in bounds(position))
            return jnp.where((tile.iota(1) >= first) & (tile.iota(1) < end), scores, -jnp.inf)

        edges = (
            self._token_and_head(task, row)[0] + (own.shift - start) for row in (0, HEIGHT - 1)
        )
        (_, earliest_end), (latest_first, _) = map(bounds, edges)
        sees_all = (latest_first <= 0) & (earliest_end >= self.tiling.keys)
        return lax.cond(sees_all, lambda: scores, mask), scale

    def _store(self, task: Task, tile: Tile, means: Array, logs: Array) -> None:
        rows, features, real = self._places(task, tile, VALUES)
        step = self.fetcher.cache.size(VALUES)

        @pl.when(task.own.partial < 0)
        def _() -> None:
            tile.store(self.out, rows, features, means, real, step=step)

        if (partials := self.partials) is None:
            return

        @pl.when(task.own.partial >= 0)
        def _() -> None:
            place = task.own.partial * self.fetcher.cache.kv_heads + task.kv_head
            column = tile.without(1)
            rows = (place * self.tiling.consumers + warpgroup()) * HEIGHT + column.iota()
            tile.store(partials.means, tile.repeat(rows, 1), features, means, real, step=step)
            column.store(partials.logs, rows, 0, logs)

    def _places(self, task: Task, tile: Tile, which: int) -> tuple[Array, Array, Array]:
        """The rows and columns of this consumer's queries or results, and which are real."""
        cache, row = self.fetcher.cache, tile.without(1).iota()
        token, head = self._token_and_head(task, row)
        real = tile.iota(0) < task.own.num_rows - warpgroup() * HEIGHT
        if cache.size(which) < cache.width(which):
            real &= tile.iota(1) < cache.size(which)
        return tile.repeat(token * (cache.kv_heads * self.group) + head, 1), tile.iota(1), real

    def _token_and_head(self, task: Task, row: Any) -> tuple[Array, Array]:
        token, member = divide(task.own.first_row + warpgroup() * HEIGHT + row, self.group)
        return token, task.kv_head * self.group + member

    def _span(self, task: Task, index: Array) -> Span:
        start = (task.first_pass + index) * self.tiling.keys
        return Span(task.own.seq, task.kv_head, start, task.own.first_key, task.own.end_key)

    def _clean(self, task: Task, index: Array, stage: Array) -> None:
        span = self._span(task, index)
        self.fetcher.clean(self.cached, span, stage, self.tiling.consumers, self.cleaned)


def _merge(
    target: Target,
    plan: Schedule,
    partials: Partials,
    out: Array,
    kv_heads: int,
    group: int,
    rows: int,
) -> Array:
    """Writes each row of the split tiles as the weighted mean of its partial results."""
    head_dim = out.shape[1]
    programs = min(plan.merges.shape[1] * kv_heads, 2 * target.gpu.cores)
    tile, one_row = (Tile(target, (height, 32), COLUMNS) for height in (schedule.MOST_PARTS, 8))

    def merge_parts(inputs: Any, _: Any, out_ref: Ref, __: Any) -> None:
        plan, partials = inputs

        def load_means(rows: Array, columns: Array) -> Array:
            mask = columns < head_dim if head_dim % tile.shape[1] else None
            return tile.load(partials.means, tile.repeat(rows, 1), columns, mask).astype("float32")

        def merge_row(lap: Array) -> None:
            place, kv_head = divide(lap * programs + program(), kv_heads)
            own = Merges(*(plan.merges[field, place] for field in range(len(Merges._fields))))
            column, real = tile.without(1), tile.iota(0) < own.parts
            partial = own.first_partial + jnp.minimum(column.iota(), own.parts - 1)
            sources = (partial * kv_heads + kv_head) * rows + own.tile_row
            features = range(0, head_dim, tile.shape[1])
            means = [load_means(sources, first + tile.iota(1)) for first in features]
            logs = tile.repeat(column.load(partials.logs, sources, 0), 1)
            weights = jnp.where(real, jnp.exp2(logs - tile.repeat(logs.max(axis=0), 0)), 0)
            scale = 1 / weights.sum(axis=0)
            token, member = divide(own.row, group)
            row = (token * kv_heads + kv_head) * group + member
            for first, own_means in zip(features, means, strict=True):
                mean = one_row.repeat((weights * own_means).sum(axis=0) * scale, 0)
                columns = first + one_row.iota(1)
                wanted = (one_row.iota(0) == 0) & (columns < head_dim)
                one_row.store(out_ref, row, columns, mean, wanted)

        wait_for_inputs(target)
        laps = quotient(plan.counts[1] * kv_heads - program() + programs - 1, programs)
        pl.loop(0, laps)(merge_row)

    merged: Array = launch(
        target, merge_parts, (plan, partials), programs=programs, updates=out, approximate=True
    )[1]
    return merged
