"""Tiles in registers and in shared memory, and how they get there from global memory."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.mosaic import instructions
from jaxllm.pallas_kernels.mosaic.launch import Ref, Target, plgpu

Array = jax.Array
LINE_BYTES = 128  # of a row of a swizzled buffer, which holds wider tiles as several such columns


def _layout(tiles: tuple[tuple[int, ...], ...], warps: int, lanes: tuple[int, ...]) -> Any:
    tiling = plgpu.Tiling(tiles)
    return plgpu.Layout.TILED(tiling, warp_dims=(warps,), lane_dims=lanes, vector_dim=-1)


def in_rows(run: int) -> Any:
    """Sixteen rows, each of which has eight threads with `run` consecutive elements each."""
    return _layout(((16, 8 * run), (4, 8 * run), (run,)), -5, (-3, -2))


# How a warpgroup's 128 threads share a tile, which is a multiple of the first shape given.
MATRIX = plgpu.Layout.WGMMA  # (64, 8), as the tensor cores hold it
ROWS = in_rows(8)  # (16, 64)
ONE_ROW = _layout(((1, 512), (128,), (4,)), -3, (-2,))  # which all threads share
WARP_ROWS = _layout(((4, 128), (4,)), -3, (-2,))  # a row for each warp
COLUMNS = _layout(((8, 32), (8,), (2,)), -3, (-4, -2))  # a column's sum stays within one warp


@dataclass(frozen=True)
class Tile:
    """The shape and the layout of some arrays in registers."""

    target: Target
    shape: tuple[int, ...]
    layout: Any

    def without(self, axis: int) -> Self:
        """The tile that is left by a reduction along this axis."""
        return replace(self, shape=(self.shape[1 - axis],), layout=self.layout.reduce(axis))

    def iota(self, axis: int = 0) -> Array:
        return self.cast(lax.broadcasted_iota(jnp.int32, self.shape, axis))

    def full(self, value: Any, dtype: Any = jnp.float32) -> Array:
        return self.cast(jnp.full(self.shape, value, dtype))

    def repeat(self, vector: Array, axis: int) -> Array:
        """Repeats an array of the tile `without(axis)` along that axis."""
        return self.cast(lax.broadcast_in_dim(vector, self.shape, [1 - axis]))

    def cast(self, x: Any) -> Array:
        placed: Array = plgpu.layout_cast(jnp.broadcast_to(x, self.shape), self.layout)
        return placed

    def load(self, ref: Ref, rows: Any, columns: Any, mask: Any = None, *, step: int = 0) -> Array:
        """ref[rows, columns], or zero where `mask` is not set.

        Each thread's consecutive columns are one load. If they start at offsets, or the mask
        changes at places, that are multiples of some `step` only, the loads are made that short.
        """
        rows, columns = self.cast(rows), self.cast(columns)
        if mask is not None:
            rows, columns = (jnp.where(mask, x, 0) for x in (rows, columns))
        if self.target.interpret:
            values = ref[...].at[rows, columns].get(mode="fill", wrap_negative_indices=False)
        else:
            values = instructions.gather(ref, rows, columns, self.layout, self._run(ref, step))
        return values if mask is None else jnp.where(mask, values, jnp.zeros((), ref.dtype))

    def load_own(self, ref: Ref, rows: Any, columns: Array, mask: Array) -> Array:
        """Like `load`, for a matrix of which other programs are writing other parts.

        As in `store`, a row of the tile is a run of consecutive columns in one row of `ref`.
        """
        if not self.target.interpret:
            return self.load(ref, rows, columns, mask)

        def read(window: Any, place: Any, tile: Array) -> Array:
            return lax.dynamic_update_slice(tile, ref[window][None], place)

        return jnp.asarray(
            _each_run(ref, self.cast(rows), columns, mask, read, self.full(0, ref.dtype))
        )

    def store(
        self, ref: Ref, rows: Any, columns: Any, values: Array, mask: Any = True, *, step: int = 0
    ) -> None:
        """Sets ref[rows, columns] where `mask` is set, with `step` as in `load`."""
        rows, columns, values, mask = map(
            self.cast, (rows, columns, values.astype(ref.dtype), mask)
        )
        if not self.target.interpret:
            run = self._run(ref, step)
            return instructions.scatter(ref, rows, columns, values, mask, self.layout, run)
        rows, columns, values, mask = (x.reshape(len(x), -1) for x in (rows, columns, values, mask))

        def write(window: Any, place: Any, _: None) -> None:
            ref[window] = lax.dynamic_slice(values, place, (1, window[1].size))[0]

        _each_run(ref, rows, columns, mask, write, None)

    def _run(self, ref: Ref, step: int) -> int:
        return math.gcd(self.layout.to_mgpu().vector_length, ref.shape[1], step)


def _each_run(
    ref: Ref, rows: Array, columns: Array, mask: Array, visit: Callable[..., Any], state: Any
) -> Any:
    """For the interpreter, which takes slices only: visits the rows of a tile that `mask` leaves.

    It calls visit(the row's window in `ref`, its place in the tile, state) -> state. A row is
    whole, or else it ends at the matrix's edge.
    """
    (height, width), counts = mask.shape, mask.sum(axis=1)

    def visit_row(row: Array, state: Any) -> Any:
        for length in {min(width, ref.shape[1]), ref.shape[1] % width} - {0}:
            window = rows[row, 0], pl.ds(columns[row, 0], length)
            run = functools.partial(visit, window, (row, 0))
            state = lax.cond(counts[row] == length, run, lambda state: state, state)
        return state

    return lax.fori_loop(0, height, visit_row, state)


def buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory that is swizzled, as the tensor cores and the copy engine want it."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzle(dtype))


def _swizzle(dtype: Any) -> tuple[Any, ...]:
    line = LINE_BYTES // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(LINE_BYTES)


def can_copy(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether `copy_in` and `copy_out` take a matrix of this shape."""
    return shape[-2] % 8 == 0 and shape[-1] * jnp.dtype(dtype).itemsize % LINE_BYTES == 0


def copy_tile(target: Target, like: Ref) -> Tile:
    """The tile in which each thread has 16 consecutive bytes of a buffer."""
    return Tile(target, like.shape, in_rows(16 // like.dtype.itemsize))


def copy_in(
    target: Target, ref: Ref, row: Array, column: Array, to: Ref, barrier: Ref, **options: Any
) -> None:
    """Starts to fill a buffer from the matrix, with zeros for what lies past its edges."""
    if target.is_hopper:
        window = ref.at[pl.ds(row, to.shape[0]), pl.ds(column, to.shape[1])]
        plgpu.copy_gmem_to_smem(window, to, barrier, **options)
    else:
        tile = copy_tile(target, to)
        rows, columns = row + tile.iota(0), column + tile.iota(1)
        gather_in(target, ref, rows, columns, (rows < ref.shape[0]) & (columns < ref.shape[1]), to)


def gather_in(target: Target, ref: Ref, rows: Array, columns: Array, mask: Array, to: Ref) -> None:
    """Starts to fill a buffer with what its `copy_tile` would load. It uses cp.async."""
    tile = copy_tile(target, to)
    if target.interpret:
        to[...] = tile.load(ref, rows, columns, mask)
        return
    row, byte = tile.iota(0), tile.iota(1) * to.dtype.itemsize
    lines = to.shape[1] * to.dtype.itemsize // LINE_BYTES
    line = ((row >> 3) * lines + (byte >> 7)) * 8 + (row & 7)
    offsets = line * LINE_BYTES + (byte & 127 ^ (row & 7) << 4)
    places = [jnp.where(mask, x, 0) for x in (rows, columns, tile.full(16, jnp.int32))]
    places.insert(2, offsets)
    instructions.copy_async(ref, to, _swizzle(to.dtype), places, tile.layout)


def copy_out(target: Target, source: Ref, ref: Ref, row: Array, column: Array) -> None:
    """Starts to copy a buffer that was just written to the matrix, as far as its edges."""
    if target.is_hopper:
        plgpu.commit_smem()
        window = ref.at[pl.ds(row, source.shape[0]), pl.ds(column, source.shape[1])]
        plgpu.copy_smem_to_gmem(source, window)
    else:
        tile = copy_tile(target, source)
        rows, columns = row + tile.iota(0), column + tile.iota(1)
        inside = (rows < ref.shape[0]) & (columns < ref.shape[1])
        tile.store(ref, rows, columns, plgpu.load(source, layout=tile.layout), inside)


def wait_for_copies_out(target: Target, *, pending: int = 0, to_land: bool = False) -> None:
    """Waits until all but the `pending` latest have read their buffers, or have also written."""
    if target.is_hopper:
        plgpu.wait_smem_to_gmem(pending, wait_read_only=not to_land)
