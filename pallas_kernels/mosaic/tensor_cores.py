"""Matmuls of tiles: wgmma on Hopper, and mma on the other cards.

Both add a row's products in the order of their features, whatever the shape of the tile. The tensor
cores have no float32, so such an operand is the sum of three bfloat16 pieces.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.mosaic import instructions
from jaxllm.pallas_kernels.mosaic.launch import Ref, Target, plgpu
from jaxllm.pallas_kernels.mosaic.tiles import MATRIX, Tile

Array = jax.Array
WGMMA_DEPTH = 64  # the features in one line of a swizzled buffer


def piece_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.bfloat16 if dtype == jnp.float32 else dtype)


def count_pieces(dtype: Any) -> int:
    return 3 if dtype == jnp.float32 else 1


def pieces(x: Array, dtype: Any) -> list[Array]:
    """Rounds x to `dtype`, as pieces that the tensor cores take. The largest comes first."""
    if dtype != jnp.float32:
        return [x.astype(dtype)]
    found, rest = [], x.astype(jnp.float32)
    for _ in range(3):  # cutting bits off is exact, and no compiler takes it for a no-op
        leading = lax.bitcast_convert_type(rest, jnp.int32) & -0x10000
        piece = lax.bitcast_convert_type(leading, jnp.float32)
        found.append(piece.astype(jnp.bfloat16))
        rest -= piece
    return found


def multiply(
    target: Target,
    sums: Array | None,
    left: Sequence[Array | Ref],
    right: Sequence[Ref],
    *,
    transposed: bool = False,
) -> Array:
    """sums + left @ right in float32, where each operand is a list of pieces.

    The left ones are MATRIX tiles or buffers. The right ones are buffers, perhaps `transposed`.
    """
    shape = left[0].shape[0], right[0].shape[0 if transposed else 1]
    # The tensor cores round toward zero. So the smallest products come first, and in float32 those
    # of earlier calls are added apart.
    orders = reversed(range(len(left)))
    pairs = [(left[i], right[order - i]) for order in orders for i in range(order + 1)]
    if sums is not None and len(pairs) > 1:
        return sums + multiply(target, None, left, right, transposed=transposed)
    # numpy chooses its order by the shapes, so it always gets the same depth. FP8 has only one.
    if target.interpret and left[0].dtype.itemsize > 1:
        pairs = [part for pair in pairs for part in _by_depth(*pair, transposed)]
    if target.is_hopper and left[0].shape[1] % WGMMA_DEPTH == 0:
        return _wgmma(sums, shape, pairs, transposed)
    sums = Tile(target, shape, MATRIX).full(0) if sums is None else sums
    for a, b in pairs:
        sums = _mma(target, sums, a, b, transposed)
    return sums


def _by_depth(a: Any, b: Ref, transposed: bool) -> Iterator[tuple[Any, Ref]]:
    for first in range(0, a.shape[1], WGMMA_DEPTH):
        own = slice(first, min(first + WGMMA_DEPTH, a.shape[1]))
        left = a[:, own] if isinstance(a, jax.Array) else a.at[:, own]
        yield left, b.at[:, own] if transposed else b.at[own]


def _wgmma(
    sums: Array | None, shape: tuple[int, int], pairs: list[tuple[Any, Ref]], transposed: bool
) -> Array:
    def add_products(accumulator: Ref) -> Any:
        for a, b in pairs:
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)) if transposed else b)
        return accumulator[...] if sums is None else None

    if sums is None:
        result = pl.run_scoped(add_products, plgpu.ACC(shape, jnp.float32))
    else:
        result = pl.run_state(add_products)(plgpu.ACC.init(sums))
    return jnp.asarray(result)


def _mma(target: Target, sums: Array, a: Array | Ref, b: Ref, transposed: bool) -> Array:
    a = a if isinstance(a, jax.Array) else plgpu.load(a, layout=MATRIX)
    if target.interpret:  # which has no mma, and whose dot would choose its own order
        x, y = (z.astype(jnp.float32) for z in (a, b[...].T if transposed else b[...]))
        total: Array = lax.fori_loop(0, len(y), lambda k, z: z + x[:, k, None] * y[k], sums)
        return total
    b = plgpu.load(b.transpose((1, 0)) if transposed else b, layout=plgpu.Layout.MMA_RHS(a.dtype))
    result: Array = plgpu.mma(sums, instructions.as_mma_operand(a), b)
    return result
