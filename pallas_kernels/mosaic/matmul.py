"""One kernel for x @ weight.T: with plain or quantized weights, with a gate, and for experts.

The weights are the left side of each product, which the tensor cores can take from registers, and
which lets the right side be as narrow as a decode's few tokens. So a tile of sums is transposed on
its way out. Projections that share an input are one launch, which reads each where it lies.

Without split-K, a result is the sum of its terms in the order of their features, whatever the
tiling and the other rows. That is batch invariance.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.integers import divide, quotient
from jaxllm.pallas_kernels.mosaic import float8, tensor_cores, tiles
from jaxllm.pallas_kernels.mosaic.launch import (
    Ref,
    Target,
    launch,
    plgpu,
    wait_for_inputs,
    warpgroup,
)
from jaxllm.pallas_kernels.mosaic.pipeline import Loop, Pipeline
from jaxllm.pallas_kernels.mosaic.tiles import MATRIX, Tile
from jaxllm.pallas_kernels.mosaic.tuning import MatmulTiling
from jaxllm.pallas_kernels.mosaic.weights import (
    SLAB,
    DirectReader,
    Float8Reader,
    Reader,
    reader_type,
)

Array = jax.Array
BAND = 2048  # tokens whose inputs stay in the L2 cache while all the weights pass by
HELD = 64  # input features whose weights are in registers at one time


class Operands(NamedTuple):
    x: Any  # [pieces * rows, in_features]
    row_scales: Any  # [1, rows] if x has been rounded to FP8, or None
    weights: Any  # each [out_features, in_features], with those of experts end to end
    biases: Any  # each [1, out_features], or None
    live: Any  # [1]
    owners: Any  # [rows / tiling.tokens] each tile's expert, or None


class Task(NamedTuple):
    row: Array  # of x
    matrix: Array  # which of the weights
    feature: Array  # the first of its outputs
    weight_row: Array
    split: Array
    passes: Array  # none for a tile of padding, which comes out as zeros


@functools.partial(jax.jit, static_argnames=("target", "tiling", "dtype", "gate"))
def multiply(
    x: Array,
    weights: Sequence[Any],
    biases: Sequence[Array | None],
    live: Array,
    owners: Array | None = None,
    *,
    target: Target,
    tiling: MatmulTiling,
    dtype: Any,
    gate: Callable[[Array], Array] | None = None,
) -> list[Array]:
    """x @ weight.T + bias for each of the weights, which must have one type and format.

    With a `gate` there are two, and the one result is gate(first) * second. With `owners` the
    weights are experts', and each tile of `tiling.tokens` rows has its own.
    """
    rows, sizes = len(x), [weight.shape[-2] for weight in weights]
    if tiling.splits > 1:  # the parts are added first
        parts = _launch(x, weights, [None] * len(sizes), live, owners, target, tiling, jnp.float32)
        sums = [part.reshape(tiling.splits, -1, part.shape[1]).sum(axis=0) for part in parts]
        ys = [y[:rows, :size] for y, size in zip(sums, sizes, strict=True)]
        ys = [y if b is None else y + b.astype(y.dtype) for y, b in zip(ys, biases, strict=True)]
        return [y.astype(dtype) for y in ([gate(ys[0]) * ys[1]] if gate else ys)]
    ys = _launch(x, weights, biases, live, owners, target, tiling, dtype, gate)
    return [y[:rows, :size] for y, size in zip(ys, sizes, strict=False)]


def _launch(
    x: Array,
    weights: Sequence[Any],
    biases: Sequence[Array | None],
    live: Array,
    owners: Array | None,
    target: Target,
    tiling: MatmulTiling,
    dtype: Any,
    gate: Callable[[Array], Array] | None = None,
) -> list[Array]:
    sizes = tuple(weight.shape[-2] for weight in weights)[: 1 if gate else None]
    reader = reader_type(target, weights[0])(target, tiling.depth)
    # Copies take rows by eights, if there are as many. Parts and pieces take whole tiles.
    is_stacked = tiling.splits > 1 or x.dtype == jnp.float32
    multiple = tiling.tokens if is_stacked else min(len(x), 8)
    x = jnp.pad(x, [(0, -len(x) % multiple), (0, -x.shape[1] % reader.line)])
    row_scales = None
    if isinstance(reader, Float8Reader):
        x, row_scales = float8.round_rows(x)
        weights = [replace(w, planes=(w.planes[0].view(x.dtype),)) for w in weights]
    shape = _Shape(tiling, reader, len(x), x.shape[1], sizes, x.dtype, gate)
    operands = Operands(
        jnp.concatenate(tensor_cores.pieces(x, x.dtype)),
        None if row_scales is None else row_scales[None],
        jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), list(weights)),
        [None if bias is None else bias[None] for bias in biases],
        jnp.asarray(live, jnp.int32).reshape(1),
        owners,
    )

    copied = reader.to_copy(weights[0]) if reader.copies(weights[0]) else None
    count, stages = tensor_cores.count_pieces(x.dtype), tiling.stages
    copies = count + bool(copied) * tiling.consumers * (2 if gate else 1)
    programs = min(shape.tasks, tiling.per_core * target.gpu.cores // tiling.cluster)
    pipeline = Pipeline(target, programs, stages, copies, tiling.consumers, tiling.cluster)
    slabs = stages, tiling.consumers, tiling.slabs * SLAB
    scratch = (
        pipeline.barriers(),
        tiles.buffer((stages, count, tiling.tokens, tiling.depth), operands.x.dtype),
        copied and tiles.buffer((*slabs, copied[1]), copied[0].dtype),
        tiles.buffer(tiling.staging(dtype), dtype),
    )

    def matmul(operands: Operands, outputs: list[Ref], _: Any, scratch: Any) -> None:
        barriers, *buffers = scratch
        wait_for_inputs(target)
        work = _Work(shape, operands, operands.live[0], outputs, *buffers)
        pipeline.run(work, jnp.int32(shape.tasks), barriers)
        tiles.wait_for_copies_out(target, to_land=True)

    # TMA drops the column of a matrix that is one line wide, so nothing would be past its edge.
    widths = [max(size + -size % SLAB, 2 * SLAB) for size in sizes]
    outputs = [jax.ShapeDtypeStruct((tiling.splits * len(x), width), dtype) for width in widths]
    results: list[Array] = launch(
        target, matmul, operands, outputs, scratch=scratch, approximate=True, **pipeline.grid
    )[0]
    return results


@dataclass(frozen=True)
class _Shape:
    """How a matmul is cut into tasks. A panel is a task's output features."""

    tiling: MatmulTiling
    reader: Reader
    rows: int
    features: int
    sizes: tuple[int, ...]  # the output features of each result
    dtype: Any  # of x
    gate: Callable[[Array], Array] | None

    @property
    def own_features(self) -> int:
        """How many outputs one consumer has."""
        return SLAB if self.gate else self.tiling.slabs * SLAB

    @property
    def first_panels(self) -> list[int]:
        """Where each result's panels start, and where the last one's end."""
        panel = self.own_features * self.tiling.consumers
        return [0, *itertools.accumulate(pl.cdiv(size, panel) for size in self.sizes)]

    @property
    def tasks_per_tile(self) -> int:
        return self.first_panels[-1] * self.tiling.splits

    @property
    def tile_rows(self) -> int:
        return self.tiling.tokens * self.tiling.cluster

    @property
    def tasks(self) -> int:
        return int(pl.cdiv(self.rows, self.tile_rows)) * self.tasks_per_tile

    @property
    def passes(self) -> int:
        """Of one task."""
        return int(pl.cdiv(self.features, self.tiling.depth * self.tiling.splits))


@dataclass(frozen=True)
class _Work:
    shape: _Shape
    refs: Operands
    live: Array
    outputs: list[Ref]
    x_ring: Ref
    weight_ring: Ref
    staging: Ref

    def describe(self, index: Array) -> Task:
        """Tasks that run together share their weights. Those of padding come last."""
        shape, tiling = self.shape, self.shape.tiling
        each, band = shape.tasks_per_tile, max(BAND // shape.tile_rows, 1)
        live_tiles = quotient(self.live + shape.tile_rows - 1, shape.tile_rows)
        is_live, (bands, place) = index < live_tiles * each, divide(index, band * each)
        panel, tile = divide(place, jnp.clip(live_tiles - bands * band, 1, band))
        dead_tile, dead_panel = divide(index, each)
        tile = jnp.where(is_live, bands * band + tile, dead_tile)
        panel, split = divide(jnp.where(is_live, panel, dead_panel), tiling.splits)
        if tiling.cluster > 1:
            tile = tile * tiling.cluster + lax.axis_index("member")

        matrix, own_panel = jnp.int32(0), panel
        for later, first in enumerate(shape.first_panels[1:-1], start=1):
            matrix = jnp.where(panel >= first, later, matrix)
            own_panel = jnp.where(panel >= first, panel - first, own_panel)
        feature = own_panel * shape.own_features * tiling.consumers
        expert = 0 if self.refs.owners is None else self.refs.owners[tile]
        weight_row = sum(
            jnp.where(matrix == which, expert * size, 0) for which, size in enumerate(shape.sizes)
        )
        passes = jnp.where(is_live, shape.passes, 0)
        return Task(tile * tiling.tokens, matrix, feature, weight_row + feature, split, passes)

    def fetch(self, task: Task, index: Array, stage: Array, barrier: Ref) -> None:
        shape, target = self.shape, self.shape.reader.target
        shared: Any = {"collective_axes": "member"} if shape.tiling.cluster > 1 else {}
        if self.weight_ring is not None:
            copy = functools.partial(tiles.copy_in, target, barrier=barrier, **shared)
            self._each_copy(task, index, stage, copy)
        column = (task.split * shape.passes + index) * shape.tiling.depth
        for piece in range(self.x_ring.shape[1]):
            row, to = piece * shape.rows + task.row, self.x_ring.at[stage, piece]
            tiles.copy_in(target, self.refs.x, row, column, to, barrier)

    def compute(self, task: Task, loop: Loop) -> None:
        shape, tiling, reader = self.shape, self.shape.tiling, self.shape.reader
        offset = warpgroup() * shape.own_features

        def add_pass(index: Array, stage: Array, sums: Array) -> Array:
            ring = None if self.weight_ring is None else self.weight_ring.at[stage, warpgroup()]
            multiply = functools.partial(tensor_cores.multiply, reader.target, transposed=True)
            inputs = [self.x_ring.at[stage, piece] for piece in range(self.x_ring.shape[1])]
            if isinstance(reader, DirectReader):
                return multiply(sums, [ring], inputs)
            if isinstance(reader, Float8Reader):
                return self._add_float8_pass(task, index, ring, inputs, sums)
            slabs = [
                reader.read(
                    functools.partial(self._with_matrix, task, slab, self.refs.weights),
                    None if ring is None else ring.at[pl.ds(slab * SLAB, SLAB)],
                    task.weight_row + offset + self._slab_offset(slab),
                    task.split * shape.passes + index,
                )
                for slab in range(tiling.slabs)
            ]
            for first in range(0, tiling.depth, HELD):
                values = jnp.concatenate([slab(first, first + HELD) for slab in slabs])
                own = [ref.at[:, first : first + HELD] for ref in inputs]
                sums = multiply(sums, tensor_cores.pieces(values, shape.dtype), own)
            return sums

        zeros = Tile(reader.target, (tiling.slabs * SLAB, tiling.tokens), MATRIX).full(0)
        sums = self._scale_rows(task, loop(add_pass, zeros))
        features = [task.feature + offset + self._slab_offset(i) for i in range(tiling.slabs)]
        results = [
            self._add_bias(task, slab, feature, sums[slab * SLAB : (slab + 1) * SLAB])
            for slab, feature in enumerate(features)
        ]
        if shape.gate:
            results = [shape.gate(results[0]) * results[1]]
        self._store(task, features, results)

    def _slab_offset(self, slab: int) -> int:
        """With a gate, the two slabs are the same rows of two matrices."""
        return 0 if self.shape.gate else slab * SLAB

    def _with_matrix(self, task: Task, slab: int, refs: list[Any], run: Callable[..., Any]) -> Any:
        """Calls `run` with the one of `refs` that belongs to this slab of the task."""
        if len(refs) == 1 or self.shape.gate:
            return run(refs[slab if len(refs) > 1 else 0])
        return lax.switch(task.matrix, [functools.partial(run, ref) for ref in refs])

    def _each_copy(self, task: Task, index: Array, stage: Array, copy: Callable[..., None]) -> None:
        """Calls copy(array, row, column, buffer) for the weights of a pass."""
        shape, height = self.shape, self.shape.own_features

        def copy_slab(slab: int, weight: Any) -> None:
            array, width = shape.reader.to_copy(weight)
            column = (task.split * shape.passes + index) * width
            for consumer in range(shape.tiling.consumers):
                to = self.weight_ring.at[stage, consumer, pl.ds(slab * SLAB, height)]
                copy(array, task.weight_row + consumer * height, column, to)

        for slab in range(2 if shape.gate else 1):
            self._with_matrix(task, slab, self.refs.weights, functools.partial(copy_slab, slab))

    def _add_float8_pass(
        self, task: Task, index: Array, ring: Ref, inputs: list[Ref], sums: Array
    ) -> Array:
        shape, results = self.shape, []
        reader: Any = shape.reader
        tile = Tile(reader.target, (SLAB, shape.tiling.tokens), MATRIX)
        for slab in range(shape.tiling.slabs):
            scales = reader.scales(
                functools.partial(self._with_matrix, task, slab, self.refs.weights),
                task.weight_row + warpgroup() * shape.own_features + self._slab_offset(slab),
                task.split * shape.passes + index,
            )
            codes = [ring.at[pl.ds(slab * SLAB, SLAB)]]
            block = tensor_cores.multiply(reader.target, None, codes, inputs, transposed=True)
            own = sums[slab * SLAB : (slab + 1) * SLAB] + block * tile.repeat(scales, 1)
            results.append(lax.optimization_barrier(own))  # which frees the block's registers
        return jnp.concatenate(results)

    def _scale_rows(self, task: Task, sums: Array) -> Array:
        if (ref := self.refs.row_scales) is None:
            return sums
        tile = Tile(self.shape.reader.target, sums.shape, MATRIX)
        tokens = tile.without(0)
        rows = jnp.minimum(task.row + tokens.iota(), ref.shape[1] - 1)
        return sums * tile.repeat(tokens.load(ref, 0, rows, step=1), 0)

    def _add_bias(self, task: Task, slab: int, feature: Array, sums: Array) -> Array:
        if all(bias is None for bias in self.refs.biases):
            return sums
        tile = Tile(self.shape.reader.target, sums.shape, MATRIX)
        column = tile.without(1)

        def load(ref: Ref) -> Array:
            if ref is None:
                return column.full(0)
            features = jnp.minimum(feature + column.iota(), ref.shape[1] - 1)
            return column.load(ref, 0, features).astype(jnp.float32)

        return sums + tile.repeat(self._with_matrix(task, slab, self.refs.biases, load), 1)

    def _store(self, task: Task, features: list[Array], results: list[Array]) -> None:
        """Transposes the results in shared memory, a part at a time, while the last part leaves."""
        target, (_, buffers, count, _) = self.shape.reader.target, self.staging.shape
        parts = itertools.product(range(len(results)), range(0, self.shape.tiling.tokens, count))
        for turn, (slab, first) in enumerate(parts):
            staging = self.staging.at[warpgroup(), turn % buffers]
            part = results[slab][:, first : first + count].astype(staging.dtype)
            tiles.wait_for_copies_out(target, pending=min(turn, buffers - 1))
            staging.transpose((1, 0))[...] = plgpu.layout_cast(part, plgpu.Layout.WGMMA_TRANSPOSED)
            row, column = task.split * self.shape.rows + task.row + first, features[slab]
            copy = functools.partial(tiles.copy_out, target, staging, row=row, column=column)
            self._with_matrix(task, 0, self.outputs, copy)
