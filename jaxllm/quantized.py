"""QuantizedWeight: a matrix of small integers and their scales, in any of GGUF's usual formats.

A weight is `scale * factor * (code - zero) - floor_scale * floor`. Only the K formats have factors,
and only two of them floors.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

GROUP = 32  # input features whose codes lie together

Array = Any  # JAX's or numpy's, or a ShapeDtypeStruct


@dataclass(frozen=True)
class QuantFormat:
    """How one of GGUF's block formats stores its codes and scales."""

    name: str
    planes: tuple[int, ...]  # the bits of a code that each plane holds, from the lowest
    zero: int
    block: int = GROUP  # input features that share a scale
    run: int | None = None  # and those that share a factor, and a floor
    has_floors: bool = False

    def __repr__(self) -> str:
        return self.name


FORMATS = {
    format.name: format
    for format in (
        QuantFormat("Q8_0", (8,), 128),
        QuantFormat("Q4_0", (4,), 8),
        QuantFormat("Q5_0", (4, 1), 16),
        QuantFormat("Q4_K", (4,), 0, block=256, run=32, has_floors=True),
        QuantFormat("Q5_K", (4, 1), 0, block=256, run=32, has_floors=True),
        QuantFormat("Q6_K", (4, 2), 32, block=256, run=16),
    )
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class QuantizedWeight:
    """A quantized matrix [..., out_features, in_features].

    Rows are padded to whole blocks. A code's bits are spread over one or two planes. In a plane of
    b bits, a group of 32 features takes n = 4b bytes, and byte j has the features j, j + n, j + 2n
    and so on, from its lowest bits up. So one shift and one mask give consecutive features.
    """

    planes: tuple[Array, ...]  # uint8 [..., out_features, groups * n]
    scales: Array  # float16 [..., out_features, blocks]
    factors: Array | None  # int8 [..., out_features, runs]
    floor_scales: Array | None  # like scales
    floors: Array | None  # like factors
    format: QuantFormat = field(metadata={"static": True})
    in_features: int = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})  # of its model's activations and cache

    @classmethod
    def abstract(cls, format: QuantFormat, shape: tuple[int, ...], dtype: DTypeLike) -> Self:
        """Returns a weight spec: a QuantizedWeight with a ShapeDtypeStruct for each array."""
        padded = shape[-1] + -shape[-1] % format.block

        def array(columns: int, dtype: DTypeLike) -> Array:
            return jax.ShapeDtypeStruct((*shape[:-1], columns), dtype)

        planes = tuple(array(padded * bits // 8, jnp.uint8) for bits in format.planes)
        scales = array(padded // format.block, jnp.float16)
        factors = array(padded // format.run, jnp.int8) if format.run else None
        floor_scales, floors = (scales, factors) if format.has_floors else (None, None)
        arrays = planes, scales, factors, floor_scales, floors
        return cls(*arrays, format, shape[-1], jnp.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.in_features)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format.name}, {self.shape})"

    def __getitem__(self, index: Any) -> Self:
        """Indexes the leading axes, to select rows or experts."""
        chosen: Self = jax.tree.map(lambda array: array[index], self)
        return chosen

    def dequantize(self) -> jax.Array:
        """Returns the float32 matrix that it stands for."""
        planes = zip(self.planes, self.format.planes, strict=True)
        fields = [_split_plane(jnp.asarray(plane), bits) for plane, bits in planes]

        def spread(array: Array, count: int) -> jax.Array:
            wide = jnp.asarray(array).astype(jnp.float32)[..., None]
            return jnp.broadcast_to(wide, (*array.shape, count)).reshape(fields[0].shape)

        return self.combine(fields, spread)[..., : self.in_features]

    def combine(self, fields: list[Array], spread: Callable[[Array, int], Array]) -> jax.Array:
        """Computes float32 weights from `fields`, which has each plane's bits of them as int32.

        `spread(array, count)` must repeat each scale, factor or floor for the `count` consecutive
        weights that share it, in float32.
        """
        format, codes = self.format, fields[0]
        if len(fields) > 1:
            codes = codes | fields[1] << format.planes[0]
        scales = spread(self.scales, format.block)
        if format.run:
            scales *= spread(self.factors, format.run)
        weights: jax.Array = scales * (codes - format.zero).astype(jnp.float32)
        if format.run and format.has_floors:
            weights -= spread(self.floor_scales, format.block) * spread(self.floors, format.run)
        return weights


def format_of(weight: Any) -> QuantFormat | None:
    """Returns the quantized format of any weight, or None.

    A plain JAX array has a `format` attribute too, which means something else.
    """
    return None if jax.tree_util.all_leaves([weight]) else weight.format


def to_planes(codes: Array, format: QuantFormat) -> tuple[Array, ...]:
    """Packs uint8 codes [..., padded in_features] into the format's planes."""
    planes, rows = [], codes.shape[:-1]
    for bits in format.planes:
        fields = (codes & (1 << bits) - 1).reshape(*rows, -1, 8 // bits, GROUP * bits // 8)
        plane = fields[..., 0, :]
        for index in range(1, 8 // bits):
            plane = plane | fields[..., index, :] << index * bits
        planes.append(plane.reshape(*rows, -1))
        codes = codes >> bits % 8
    return tuple(planes)


def _split_plane(plane: jax.Array, bits: int) -> jax.Array:
    rows = plane.shape[:-1]
    groups = plane.astype(jnp.int32).reshape(*rows, -1, 1, GROUP * bits // 8)
    shifts = jnp.arange(0, 8, bits, dtype=jnp.int32)[:, None]
    return (groups >> shifts & (1 << bits) - 1).reshape(*rows, -1)
