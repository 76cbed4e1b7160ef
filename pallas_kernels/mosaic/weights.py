"""How a matmul's weights reach the tensor cores: as they are, or by way of registers.

A reader handles 64 rows of a matrix at a time, for one pass's input features.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.pallas_kernels.integers import quotient
from jaxllm.pallas_kernels.mosaic import float8, instructions, tiles
from jaxllm.pallas_kernels.mosaic.launch import Ref, Target, plgpu
from jaxllm.pallas_kernels.mosaic.tiles import MATRIX, Tile
from jaxllm.quantized import GROUP, QuantizedWeight, Widen

Array = jax.Array
# It calls a function with the references of the task's matrix, and returns its result.
WithMatrix = Callable[[Callable[[Any], Any]], Any]
# It gives the weights from one of a pass's features up to another, as a MATRIX tile.
Slab = Callable[[int, int], Array]
SLAB = 64  # output features: the height of a wgmma


@dataclass(frozen=True)
class Reader:
    target: Target
    depth: int  # input features in a pass
    line: ClassVar[int] = 64  # features of x in a line of the ring

    @staticmethod
    def copies(weight: Any) -> bool:
        """Whether one of the weight's arrays goes through the ring."""
        return False

    def to_copy(self, weight: Any) -> tuple[Any, int]:
        """Returns that array, and how many of its columns a pass takes."""
        return weight, self.depth

    def read(self, with_matrix: WithMatrix, copied: Ref, row: Array, index: Array) -> Slab:
        """Loads the slab at `row`, for the pass of this `index`."""
        tile = Tile(self.target, (SLAB, self.depth), MATRIX)
        rows, columns = row + tile.iota(0), index * self.depth + tile.iota(1)

        def load(ref: Ref) -> Array:
            return tile.load(ref, rows, columns, (rows < ref.shape[0]) & (columns < ref.shape[1]))

        values: Array = with_matrix(load)
        return lambda first, end: values[:, first:end]


class DirectReader(Reader):
    """For 16-bit weights, which the tensor cores read from the ring."""

    @staticmethod
    def copies(weight: Any) -> bool:
        return True


class QuantizedReader(Reader):
    """The first plane goes through the ring. The rest is small, and comes through the L1 cache."""

    @staticmethod
    def copies(weight: QuantizedWeight) -> bool:
        """A pass takes only a quarter of a line from a plane of two bits."""
        return weight.format.planes[0] > 2 and tiles.can_copy(weight.planes[0].shape, jnp.uint8)

    def to_copy(self, weight: QuantizedWeight) -> tuple[Any, int]:
        return weight.planes[0], self.depth * weight.format.planes[0] // 8

    def read(self, with_matrix: WithMatrix, copied: Ref, row: Array, index: Array) -> Slab:
        small: QuantizedWeight = with_matrix(functools.partial(self._load, row, index, copied))
        planes = list(small.planes)
        if copied is not None:
            planes[0] = plgpu.load(copied, layout=MATRIX)
            if self.target.is_hopper:  # or the copy engine could overtake these loads
                plgpu.commit_smem()
        format, eighth = small.format, Tile(self.target, (SLAB, 8), MATRIX)
        column = eighth.iota(1)

        # It is 127 + 23. A constant that the compiler can see costs a move for each weight.
        ones = 150 + (row >> 31)

        def field(plane: Array, bits: int, feature: int) -> tuple[Array, Array]:
            """Words with one plane's bits of eight features, and where in them those bits lie."""
            size, (group, place) = GROUP * bits // 8, divmod(feature, GROUP)
            start = group * max(size, 8) + place % size  # a plane of one bit is loaded twice over
            shifts = place // size * bits + (column >> 2 if size < 8 else 0)
            return self._pairs(plane[:, start : start + 8]), shifts + 8 * (column & 1)

        def extract(feature: int, index: int) -> Array:
            words, shifts = field(planes[index], format.planes[index], feature)
            return words >> shifts & (1 << format.planes[index]) - 1

        def decode(feature: int) -> Array:
            high = extract(feature, 1) << format.planes[0] if len(planes) > 1 else None
            if format.table or format.is_float:
                codes = extract(feature, 0)
                return jnp.asarray(format.decode(codes if high is None else codes | high))
            # Shifting is slow. An integer stays where it is in its word, and gets the exponent with
            # which its lowest bit counts in ones.
            words, shifts = field(planes[0], format.planes[0], feature)
            exponent, mask = (ones - shifts) << 23, ((1 << format.planes[0]) - 1) << shifts
            codes = words & mask | exponent
            if high is not None:
                codes |= high << shifts
            biased, bias = (lax.bitcast_convert_type(x, jnp.float32) for x in (codes, exponent))
            return biased - (bias + format.zero)

        def dequantize(feature: int) -> Array:
            return small.scale(decode(feature), lambda x, run: eighth.repeat(x[feature // run], 1))

        return lambda first, end: jnp.concatenate(list(map(dequantize, range(first, end, 8))), 1)

    def _pairs(self, codes: Array) -> Array:
        """Gives each byte, as an int32, the 16 bits of the pair of columns that it belongs to."""
        if not self.target.interpret:
            return instructions.pair_bytes(codes)
        return (codes[:, ::2].astype(jnp.int32) | codes[:, 1::2].astype(jnp.int32) << 8).repeat(
            2, 1
        )

    def _load(self, row: Array, index: Array, copied: Ref, refs: QuantizedWeight) -> Any:
        """Loads a pass's planes, and a list of float32 columns for each kind of scale."""
        format, column = refs.format, Tile(self.target, (SLAB, 8), MATRIX).without(1)
        last_row = refs.scales.shape[0] - 1
        rows = jnp.minimum(row + column.iota(), last_row)

        def scales(ref: Ref, run: int, widen: Widen) -> list[Array]:
            first = quotient(index * self.depth, run)
            places = [first + offset for offset in range(max(self.depth // run, 1))]
            return [widen(column.load(ref, rows, jnp.minimum(x, ref.shape[1] - 1))) for x in places]

        def plane(ref: Ref, bits: int) -> Array:
            size, groups = GROUP * bits // 8, self.depth // GROUP
            tile = Tile(self.target, (SLAB, groups * max(size, 8)), MATRIX)
            byte = tile.iota(1) if size >= 8 else (tile.iota(1) >> 3) * size + (tile.iota(1) & 3)
            columns = jnp.minimum(index * groups * size + byte, ref.shape[1] - 2)
            columns = columns & ~1 | byte & 1
            return tile.load(ref, jnp.minimum(row + tile.iota(0), last_row), columns)

        pairs = enumerate(zip(refs.planes, format.planes, strict=True))
        planes = tuple(plane(*pair) if i or copied is None else None for i, pair in pairs)
        return replace(refs.map_scales(scales), planes=planes)


class Float8Reader(QuantizedReader):
    """For Hopper's FP8 matmul, which reads the codes from the ring. A pass is one block."""

    line = 128

    def scales(self, with_matrix: WithMatrix, row: Array, index: Array) -> Array:
        """Loads the slab's scales, as a column."""
        column = Tile(self.target, (SLAB, 8), MATRIX).without(1)

        def load(refs: QuantizedWeight) -> Array:
            last_row, last_block = (size - 1 for size in refs.scales.shape)
            rows = jnp.minimum(row + column.iota(), last_row)
            return column.load(refs.scales, rows, jnp.minimum(index, last_block))

        return jnp.asarray(with_matrix(load))


def reader_type(target: Target, weight: Any) -> type[Reader]:
    if isinstance(weight, QuantizedWeight):
        is_direct = float8.applies(target, weight) and QuantizedReader.copies(weight)
        return Float8Reader if is_direct else QuantizedReader
    is_direct = weight.dtype.itemsize == 2 and tiles.can_copy(weight.shape, weight.dtype)
    return DirectReader if is_direct else Reader
