"""A grouped matmul: each tile of rows is multiplied by its own expert's matrix, read in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.triton import language

Array = jax.Array
COLUMNS = 64  # output features of a program
DEPTH_BYTES = 128  # of each row, in one pass


def multiply(
    tiles: Array, weight: Array, owners: Array, count: Array, *, interpret: bool = False
) -> Array:
    """tiles[i] @ weight[owners[i]].T for the first `count` tiles. The others are left undefined.

    Tiles are [tiles, rows, in_features], with a power of two of at least 16 rows.
    """
    (total, rows, features), outs = tiles.shape, weight.shape[1]
    depth = DEPTH_BYTES // weight.dtype.itemsize
    dot = functools.partial(language.dot, interpret=interpret)

    def expert_matmul(
        count_ref: Any, owners_ref: Any, tiles_ref: Any, weight_ref: Any, out_ref: Any
    ) -> None:
        tile, row = pl.program_id(0), jnp.arange(rows, dtype=jnp.int32)[:, None]
        column = pl.program_id(1) * COLUMNS + jnp.arange(COLUMNS, dtype=jnp.int32)

        @pl.when(tile < count_ref[0])
        def product() -> None:
            expert = owners_ref[tile]

            def add_pass(index: Array, sums: Array) -> Array:
                terms = (index * depth + jnp.arange(depth, dtype=jnp.int32))[None]
                x = language.load(tiles_ref, (tile, row, terms), (terms < features) & (row >= 0))
                inside = (terms < features) & (column[:, None] < outs)
                w = language.load(weight_ref, (expert, column[:, None], terms), inside)
                return sums + dot(x, w.T)

            zeros = jnp.zeros((rows, COLUMNS), jnp.float32)
            sums = lax.fori_loop(0, pl.cdiv(features, depth), add_pass, zeros)
            language.store(out_ref, (tile, row, column[None]), sums, (column < outs) & (row >= 0))

    return language.launch(
        expert_matmul,
        (total, pl.cdiv(outs, COLUMNS)),  # tiles of one expert run together, and share its reads
        (count.reshape(1), owners, tiles, weight),
        results=[jax.ShapeDtypeStruct((total, rows, outs), tiles.dtype)],
        stages=3,
        interpret=interpret,
    )[0]
