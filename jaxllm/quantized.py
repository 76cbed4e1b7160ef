"""QuantizedWeight: a matrix of small codes and their scales. Every quantized file maps onto it.

A weight is `scale * factor * (value - zero_point) - floor_scale * floor`, and each format has only
some of those terms. A code's value is an integer, an entry of a small table, or a small float.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

GROUP = 32  # input features whose codes lie together
# Converting integers is slow on a GPU. From 2^23 on, a float32's low bits count in ones.
BIAS, BIAS_BITS = 2**23, 0x4B000000

Array = Any  # JAX's or numpy's, or a ShapeDtypeStruct
Widen = Callable[[Array], Array]  # to float32


@dataclass(frozen=True)
class QuantFormat:
    """What a weight's codes stand for, and which scales it has."""

    name: str
    planes: tuple[int, ...]  # the bits of a code that each plane holds, from the lowest
    zero: int = 0  # the integer code that stands for 0
    block: int = GROUP  # input features that share a scale: 32, 64, 128 or 256
    run: int | None = None  # and those that share a factor, and a floor
    has_floors: bool = False  # without runs, a block's floor is its floor scale
    has_zero_points: bool = False  # one for each block
    table: tuple[float, ...] | None = None  # each code's value
    is_float: bool = False  # whether a code is an e2m1 or an e4m3 float, and a factor an e4m3
    # A scale of the type uint8 is an exponent with a bias of 127.
    scale_dtype: Literal["float16", "bfloat16", "float32", "uint8"] = "float16"
    is_reordered: bool = False  # whether the input features are stored in another order

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return sum(self.planes)

    @property
    def is_float8(self) -> bool:
        return self.is_float and self.bits == 8

    def decode(self, codes: Array) -> Array:
        """Gives int32 codes their float32 values, by arithmetic that any kernel language has."""
        if self.is_float:
            return _small_float(codes, self.bits)
        if self.table is None:
            return _as_float(codes | BIAS_BITS) - (BIAS + self.zero)
        entries, zero, unit = as_bytes(self.table)
        words: list[Any] = list(map(jnp.int32, entries.view(np.int32)))
        for bit in (4, 8)[: len(words) // 2]:  # each halves the words that may hold the entry
            words = [
                jnp.where(codes & bit != 0, b, a)
                for a, b in zip(words[::2], words[1::2], strict=True)
            ]
        (word,) = words
        return (_as_float(word >> (codes << 3 & 24) & 255 | BIAS_BITS) - (BIAS + zero)) * unit

    def fitted(self, in_features: int) -> Self:
        """Halves the block for as long as less padding saves more than the extra scales take."""

        def size(format: Self) -> int:
            spec = QuantizedWeight.abstract(format, (1, in_features), "float32")
            return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(spec))

        blocks = (block for block in (256, 128, 64, GROUP) if block <= self.block)
        return min((replace(self, block=block) for block in blocks), key=size)


def as_bytes(table: tuple[float, ...]) -> tuple[Array, int, float]:
    """Returns uint8 entries, a zero and a unit, such that a value is `(entry - zero) * unit`."""
    unit = 1 / max(float(value).as_integer_ratio()[1] for value in table)
    whole = np.divide(table, unit)
    return (whole - whole.min()).astype(np.uint8), int(-whole.min()), unit


def _signed(*sizes: float) -> tuple[float, ...]:
    """A table in which a code's highest bit is its sign."""
    return *sizes, *(-size for size in sizes)


E2M1 = _signed(0, 0.5, 1, 1.5, 2, 3, 4, 6)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ2 = _signed(1, 25 / 8, 43 / 8, 0)
_IQ1 = (-7 / 8, 1 / 8, 9 / 8, 0, -9 / 8, -1 / 8, 7 / 8, 0)  # -1, 0 or 1, shifted either way

# GGUF's types have their own names. The rest take the block and the scales' type of each file.
FORMATS = {
    format.name: format
    for format in (
        QuantFormat("Q8_0", (8,), 128),
        QuantFormat("Q5_0", (4, 1), 16),
        QuantFormat("Q5_1", (4, 1), has_floors=True),
        QuantFormat("Q4_0", (4,), 8),
        QuantFormat("Q4_1", (4,), has_floors=True),
        QuantFormat("Q2_0", (2,), 1, block=64),
        QuantFormat("Q1_0", (2,), 1, block=128),
        QuantFormat("TQ2_0", (2,), 1, block=256),
        QuantFormat("TQ1_0", (2,), 1, block=256),
        QuantFormat("Q6_K", (4, 2), 32, block=256, run=16),
        QuantFormat("Q5_K", (4, 1), block=256, run=32, has_floors=True),
        QuantFormat("Q4_K", (4,), block=256, run=32, has_floors=True),
        QuantFormat("Q3_K", (2, 1), 4, block=256, run=16),
        QuantFormat("Q2_K", (2,), block=256, run=16, has_floors=True),
        QuantFormat("IQ4_NL", (4,), table=_IQ4),
        QuantFormat("IQ4_XS", (4,), block=256, run=32, table=_IQ4),
        QuantFormat("IQ3_S", (4,), block=256, run=32, table=_signed(*range(1, 16, 2))),
        QuantFormat("IQ3_XXS", (4,), block=256, run=32, table=_signed(*range(1, 14, 2), 15.5)),
        *(
            QuantFormat(name, (2, 1), block=256, run=16, table=_IQ2 if "2" in name else _IQ1)
            for name in ("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
        ),
        QuantFormat("MXFP4", (4,), is_float=True, scale_dtype="uint8"),
        QuantFormat("NVFP4", (4,), block=256, run=16, is_float=True, scale_dtype="float32"),
        QuantFormat("FP8", (8,), block=128, is_float=True, scale_dtype="float32"),
        QuantFormat("INT8", (8,), 128, block=128, has_zero_points=True),
        QuantFormat("INT4", (4,), 8, block=128, has_zero_points=True),
    )
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, kw_only=True)
class QuantizedWeight:
    """A quantized matrix [..., out_features, in_features].

    Rows are padded to whole blocks. A code's bits are spread over one or two planes. In a plane of
    b bits, a group of 32 features takes n = 4b bytes, and byte j has the features j, j + n, j + 2n
    and so on, from its lowest bits up. So one shift and one mask give consecutive features.
    """

    planes: tuple[Array, ...]  # uint8 [..., out_features, groups * n]
    scales: Array  # [..., out_features, blocks]
    factors: Array | None = None  # int8 [..., out_features, runs]
    floor_scales: Array | None = None  # like scales
    floors: Array | None = None  # like factors
    zero_points: Array | None = None  # int8 [..., out_features, blocks]
    order: Array | None = None  # int32 [..., 1, in_features]: the feature that each column has
    format: QuantFormat = field(metadata={"static": True})
    in_features: int = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})  # of its model's activations and cache

    @classmethod
    def abstract(cls, format: QuantFormat, shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        """Returns a weight spec: a QuantizedWeight with a ShapeDtypeStruct for each array."""
        padded = shape[-1] + -shape[-1] % format.block

        def array(count: int, dtype: DTypeLike) -> Array:
            """With an element for each `count` features."""
            return jax.ShapeDtypeStruct((*shape[:-1], padded // count), jnp.dtype(dtype))

        scales = array(format.block, format.scale_dtype)
        factors = array(format.run, "int8") if format.run else None
        order = jax.ShapeDtypeStruct((*shape[:-2], 1, shape[-1]), jnp.int32)
        return cls(
            planes=tuple(array(8 // bits, "uint8") for bits in format.planes),
            scales=scales,
            factors=factors,
            floor_scales=scales if format.has_floors else None,
            floors=factors if format.has_floors else None,
            zero_points=array(format.block, "int8") if format.has_zero_points else None,
            order=order if format.is_reordered else None,
            format=format,
            in_features=shape[-1],
            dtype=jnp.dtype(dtype),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.in_features)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format.name}, {self.shape})"

    def __getitem__(self, index: Any) -> Self:
        """Indexes the first axis, to select rows or experts."""
        if self.ndim == 2:
            return self.map_rows(lambda array: array[index])
        chosen: Self = jax.tree.map(lambda array: array[index], self)
        return chosen

    def map_rows(self, function: Callable[[Array], Array]) -> Self:
        """Applies a function to each array that has a row for each output feature."""
        mapped: Self = jax.tree.map(function, replace(self, order=None))
        return replace(mapped, order=self.order)

    def dequantize(self) -> jax.Array:
        """Returns the float32 matrix that it stands for."""
        codes = _split_plane(jnp.asarray(self.planes[0]), self.format.planes[0])
        if len(self.planes) > 1:
            high = _split_plane(jnp.asarray(self.planes[1]), self.format.planes[1])
            codes |= high << self.format.planes[0]

        def spread(array: Array, count: int) -> jax.Array:
            return jnp.broadcast_to(array[..., None], (*array.shape, count)).reshape(codes.shape)

        wide = self.map_scales(lambda array, _, widen: widen(jnp.asarray(array)))
        matrix = wide.scale(self.format.decode(codes), spread)[..., : self.in_features]
        if self.order is None:
            return matrix
        return jnp.take_along_axis(matrix, jnp.argsort(self.order), axis=-1)

    def map_scales(self, function: Callable[[Array, int, Widen], Any]) -> Self:
        """Replaces the scales, and every other array that `scale` reads.

        `function` gets one, the number of features that share an element, and what widens it.
        """
        format, block = self.format, self.format.block
        arrays: dict[str, tuple[Any, Widen]] = {
            "scales": (block, _power_of_two if format.scale_dtype == "uint8" else _widen),
            "factors": (format.run, _float8 if format.is_float else _widen),
            "floor_scales": (block, _widen),
            "floors": (format.run, _widen),
            "zero_points": (block, _widen),
        }
        own = {name: array for name in arrays if (array := getattr(self, name)) is not None}
        return replace(self, **{name: function(x, *arrays[name]) for name, x in own.items()})

    def scale(self, values: Array, spread: Callable[[Array, int], Array]) -> jax.Array:
        """Computes float32 weights from the values of their codes, once `map_scales` has widened.

        `spread(array, count)` must repeat each scale, factor, floor or zero point for the `count`
        consecutive weights that share it.
        """
        block, run = self.format.block, self.format.run
        scales = spread(self.scales, block)
        if run:
            scales *= spread(self.factors, run)
        if self.format.has_zero_points:
            values -= spread(self.zero_points, block)
        weights: jax.Array = scales * values
        if not self.format.has_floors:
            return weights
        floors = spread(self.floor_scales, block)
        return jnp.subtract(weights, floors * spread(self.floors, run) if run else floors)


def format_of(weight: Any) -> QuantFormat | None:
    """Returns the quantized format of any weight, or None.

    A plain JAX array has a `format` attribute too, which means something else.
    """
    return None if jax.tree_util.all_leaves([weight]) else weight.format


def is_reordered(weight: Any) -> bool:
    return getattr(weight, "order", None) is not None


def split_order(weight: Any) -> tuple[Any, Array | None]:
    """Returns any weight as its columns are stored, and the order that its input must be put in."""
    if not is_reordered(weight):
        return weight, None
    format = replace(weight.format, is_reordered=False)
    return replace(weight, order=None, format=format), weight.order


def to_planes(codes: Array, format: QuantFormat) -> tuple[Array, ...]:
    """Packs numpy's uint8 codes [..., padded in_features] into the format's planes."""
    if format.planes == (8,):
        return (codes,)
    # Four codes move at a time. numpy is quick only along a long last axis.
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, GROUP // 4).T.copy()
    planes = []
    for bits in format.planes:
        fields = (words & np.uint32(0x01010101 * ((1 << bits) - 1))).reshape(8 // bits, bits, -1)
        fields <<= np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
        plane = np.bitwise_or.reduce(fields).T.copy().view(np.uint8)
        planes.append(plane.reshape(*codes.shape[:-1], -1))
        words >>= np.uint32(bits)
    return tuple(planes)


def _split_plane(plane: jax.Array, bits: int) -> jax.Array:
    rows = plane.shape[:-1]
    groups = plane.astype(jnp.int32).reshape(*rows, -1, 1, GROUP * bits // 8)
    shifts = jnp.arange(0, 8, bits, dtype=jnp.int32)[:, None]
    return (groups >> shifts & (1 << bits) - 1).reshape(*rows, -1)


def _small_float(codes: Array, bits: int) -> Array:
    """Decodes e2m1 or e4m3. No float32 on the way is subnormal, since processors flush those."""
    mantissa, bias = (1, 1) if bits == 4 else (3, 7)
    size = _as_float(((codes & (1 << bits - 1) - 1) << 23 - mantissa) + (127 - bias << 23))
    # A subnormal code has been read with a leading one, which the second term takes away.
    size = jnp.minimum(size, 2 * size - math.ldexp(2, -bias))
    return _as_float(lax.bitcast_convert_type(size, jnp.int32) | codes << 32 - bits & -(2**31))


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _widen(array: Array) -> Array:
    return array.astype(jnp.float32)


def _float8(array: Array) -> Array:
    return _small_float(array.astype(jnp.int32), 8)


def _power_of_two(exponents: Array) -> Array:
    return _as_float(exponents.astype(jnp.int32) << 23)
