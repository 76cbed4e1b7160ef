"""Matmuls with a QuantizedWeight, which is dequantized on its way to the tensor cores.

A byte of a 4-bit plane has one code from each half of its group. Rather than put them in order, a
pass multiplies the groups' first halves and then their second halves, each with the activations
that belong to it. So every byte of a plane is loaded once, along with its neighbours. A 2-bit plane
goes by quarters. FP8 is dequantized too, since Pallas keeps Triton from Hopper's FP8 matmul.

The weights are the left side of each matmul, which Hopper can take from registers, and which lets
the right side be as narrow as a decode's few rows. A matrix with too few output features to fill
the GPU uses split-K: programs share out its input features, and XLA adds their results.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxllm.pallas_kernels.gpu_info import GpuInfo
from jaxllm.pallas_kernels.triton import language, tuning
from jaxllm.pallas_kernels.triton.language import arange
from jaxllm.quantized import GROUP, QuantizedWeight

Array = jax.Array


def can_index(weight: QuantizedWeight) -> bool:
    """Pallas indexes up to 4 GiB with signed 32-bit offsets, which for a plane count bytes."""
    return not any(2**31 < plane.size <= 2**32 for plane in weight.planes)


def multiply(x: Array, weight: QuantizedWeight, *, gpu: GpuInfo, interpret: bool = False) -> Array:
    """float32 x @ weight.T."""
    rows = tuning.matmul_rows(len(x), x.dtype)
    return _multiply(x, weight, None, rows, jnp.float32, gpu, interpret)


def multiply_experts(
    tiles: Array,
    weight: QuantizedWeight,
    owners: Array,
    count: Array,
    *,
    gpu: GpuInfo,
    interpret: bool = False,
) -> Array:
    """Like `experts.multiply`, for quantized experts."""
    total, height, features = tiles.shape
    rows = tuning.matmul_rows(height, tiles.dtype)
    routes = owners.repeat(height // rows), count.reshape(1) * (height // rows)
    outs = _multiply(tiles.reshape(-1, features), weight, routes, rows, tiles.dtype, gpu, interpret)
    return outs.reshape(total, height, -1)


def _multiply(
    x: Array,
    weight: QuantizedWeight,
    routes: tuple[Array, Array] | None,  # each tile's expert, and how many tiles are used
    rows: int,
    dtype: DTypeLike,
    gpu: GpuInfo,
    interpret: bool,
) -> Array:
    outs, features = weight.shape[-2:]
    tiling = tuning.choose_matmul(rows, weight.format, x.dtype)
    grid = pl.cdiv(len(x), rows), pl.cdiv(outs, tiling.columns)
    passes = tuning.passes_per_split(gpu, tiling, grid[0] * grid[1], features)
    splits = pl.cdiv(features, passes * tiling.depth)
    parts = 8 // weight.format.planes[0]

    def quantized_matmul(routes: Any, *refs: Any) -> None:
        tile, place = pl.program_id(0), (pl.program_id(1), pl.program_id(2))
        if routes is None:
            return product(tile, *place, 0, *refs)
        owners_ref, count_ref = routes
        pl.when(tile < count_ref[0])(lambda: product(tile, *place, owners_ref[tile], *refs))

    def product(
        tile: Array, panel: Array, split: Array, expert: Any, x_ref: Any, refs: Any, out_ref: Any
    ) -> None:
        row = (tile * rows + arange(rows))[:, None]
        column = panel * tiling.columns + arange(tiling.columns)
        own, real = (expert * outs + column)[:, None], (column < outs)[:, None]

        def add_pass(index: Array, sums: Array) -> Array:
            start = (split * passes + index) * tiling.depth

            def load(ref: Any, features_per_element: int) -> Array:
                count = max(tiling.depth // features_per_element, 1)
                first = lax.div(
                    split * passes + index, jnp.int32(pl.cdiv(features_per_element, tiling.depth))
                )
                element = (first * count + arange(count))[None]
                return language.load(ref, (own, element), real & (element < ref.shape[1]))

            place, run = arange(tiling.depth // parts)[None], GROUP // parts
            first_terms = start + lax.div(place, run) * GROUP + lax.rem(place, run)
            for part, weights in enumerate(_dequantize(refs, load, parts)):
                terms = first_terms + part * run
                inputs = language.load(x_ref, (row, terms), (row < len(x)) & (terms < features))
                sums += language.dot(weights.astype(x.dtype), inputs.T, interpret=interpret)
            return sums

        sums = lax.fori_loop(0, passes, add_pass, jnp.zeros((tiling.columns, rows), jnp.float32))
        language.store(out_ref, (split, row, column[None]), sums.T, (row < len(x)) & real.T)

    (partials,) = language.launch(
        quantized_matmul,
        (*grid, splits),  # the tiles that read the same weights run together
        (routes, x, jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), weight)),
        results=[jax.ShapeDtypeStruct((splits, len(x), outs), "float32" if splits > 1 else dtype)],
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )
    return partials.sum(axis=0).astype(dtype) if splits > 1 else partials[0]


def _dequantize(refs: QuantizedWeight, load: Any, parts: int) -> list[Array]:
    """Returns a pass's float32 weights [columns, features], for each of the `parts` of a group.

    load(ref, n) gives the pass's [columns, elements] of an array with an element to n features.
    """
    format, run = refs.format, GROUP // parts
    planes = [
        load(plane, 8 // bits).astype(jnp.int32)
        for plane, bits in zip(refs.planes, format.planes, strict=True)
    ]
    columns, groups = len(planes[0]), planes[0].shape[1] // run

    def field(plane: Array, bits: int, part: int) -> Array:
        """Extracts one part's bits from a plane, as [columns, groups, run]."""
        size = GROUP * bits // 8
        if size == run:
            return plane.reshape(columns, groups, run) >> part * bits & (1 << bits) - 1
        shape = columns, groups, run // size, size
        repeated = jnp.broadcast_to(plane.reshape(columns, groups, 1, size), shape)
        shifts = lax.div(part * run + arange(run), size) * bits
        return repeated.reshape(columns, groups, run) >> shifts[None, None] & (1 << bits) - 1

    def spread(part: int, array: Array, count: int) -> Array:
        """Gives one part's scales or factors as [columns, groups or 1, 1], which broadcasts."""
        if count < GROUP:
            halves = jnp.split(array.reshape(columns, groups, 2), 2, axis=2)
            return halves[part * run // count]
        if 1 < array.shape[1] < groups:
            array = jnp.broadcast_to(array[..., None], (*array.shape, count // GROUP))
        return array.reshape(columns, -1, 1)

    loaded, results = refs.map_scales(lambda ref, count, widen: widen(load(ref, count))), []
    for part in range(parts):
        codes = field(planes[0], format.planes[0], part)
        if len(planes) > 1:
            codes |= field(planes[1], format.planes[1], part) << format.planes[0]
        weights = loaded.scale(format.decode(codes), functools.partial(spread, part))
        results.append(weights.reshape(columns, -1))
    return results
