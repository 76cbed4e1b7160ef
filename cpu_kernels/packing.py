"""Packs a weight matrix into the panels that src/panel.h, slab.h and float8.h describe."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxllm.cpu_kernels import library
from jaxllm.quantized import E2M1, FORMATS, GROUP, QuantFormat, QuantizedWeight, as_bytes

# As in src/kernels.h.
LANES = 16
DEPTH = 8
STREAMS = 4

DTYPES = (jnp.float32, jnp.float16, jnp.bfloat16)
SCALE_TYPES = ("float16", "bfloat16", "float32", "uint8")
FLOAT8 = -1
# The formats whose kernels src/slab.h compiles. Each serves all that differ from it only in the
# size of a block, the scales' type or the table. A zero point is a kind of floor.
COMPILED = (
    *("Q8_0", "INT8", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "Q2_0"),
    *("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"),
    *("IQ4_NL", "IQ4_XS", "IQ2_S", "MXFP4", "NVFP4"),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedWeight:
    # [..., panels, padded in_features * LANES], or with a format, int8 [..., panels, slabs, bytes]
    panels: jax.Array
    shape: tuple[int, ...] = field(metadata={"static": True})  # (..., out_features, in_features)
    dtype: jnp.dtype = field(metadata={"static": True})
    format: QuantFormat | None = field(default=None, metadata={"static": True})
    order: jax.Array | None = None  # as in a QuantizedWeight

    @property
    def operands(self) -> tuple[jax.Array, NDArray[np.int32]]:
        """The panels, and the Layout of src/kernels.h, which is empty without a format."""
        if (format := self.format) is None:
            return self.panels, np.zeros(0, np.int32)
        table = E2M1 if format.is_float and not format.is_float8 else format.table
        entries, zero, unit = as_bytes(table) if table else (b"", format.zero, 1.0)
        scale_bytes = jnp.dtype(format.scale_dtype).itemsize
        head_bytes = LANES * (scale_bytes * (1 + format.has_floors) + format.has_zero_points)
        sizes = _kernel(format), format.block, head_bytes, self.panels.shape[-1]
        scales = SCALE_TYPES.index(format.scale_dtype), format.has_zero_points
        layout = struct.pack("7if16s", *sizes, *scales, zero, unit, bytes(entries))
        return self.panels, np.frombuffer(layout, np.int32)


@jax.jit
def pack(weight: jax.Array) -> PackedWeight:
    """Packs `weight` [..., out_features, in_features], keeping its type and its values."""
    if weight.dtype not in DTYPES:
        raise TypeError(f"cannot pack a weight of type {weight.dtype}")
    *stack, rows, columns = weight.shape
    pair = 2 if weight.dtype == jnp.bfloat16 else 1
    # As integers, because XLA would move 16-bit floats by way of a float32 copy.
    bits = weight.view(f"uint{8 * weight.dtype.itemsize}")
    padding = [(0, 0)] * len(stack) + [(0, -rows % (LANES * STREAMS)), (0, -columns % GROUP)]
    bits = jnp.pad(bits, padding)
    panels = bits.reshape(-1, LANES, bits.shape[-1] // pair, pair).swapaxes(1, 2)
    panels = panels.reshape(*stack, bits.shape[-2] // LANES, -1)
    return PackedWeight(panels.view(weight.dtype), weight.shape, weight.dtype)


def pack_into(weight: NDArray[Any], zeros: Callable[..., NDArray[Any]]) -> PackedWeight:
    """Like `pack`, in one pass and with nothing to compile. `zeros` gives the panels' memory."""
    *stack, rows, columns = weight.shape
    count, depth = rows + -rows % (LANES * STREAMS), columns + -columns % GROUP
    panels = zeros((*stack, count // LANES, depth * LANES), weight.dtype)
    size, word = weight.itemsize, 2 if weight.dtype == np.float16 else 4
    sizes = rows, columns * size, word, depth * LANES * size
    for index in np.ndindex(*stack):
        matrix = np.ascontiguousarray(weight[index])
        library.load().pack(matrix.ctypes.data, *sizes, panels[index].ctypes.data)
    return PackedWeight(jax.device_put(panels), weight.shape, weight.dtype)


def pack_quantized(weight: QuantizedWeight) -> PackedWeight:
    """Packs `weight` without changing a value."""
    expected = QuantizedWeight.abstract(weight.format, weight.shape, weight.dtype)
    if _layout(weight) != _layout(expected):
        raise ValueError(f"{weight} has the arrays {_layout(weight)}, expected {_layout(expected)}")
    order = None if weight.order is None else jnp.asarray(weight.order)
    return PackedWeight(_slabs(weight), weight.shape, weight.dtype, weight.format, order)


def _kernel(format: QuantFormat) -> int:
    def loop(own: QuantFormat) -> tuple[Any, ...]:
        return (
            own.planes,
            own.run,
            own.has_floors or own.has_zero_points,
            own.is_float,
            not own.table,
        )

    loops = [loop(FORMATS[name]) for name in COMPILED]
    return FLOAT8 if format.is_float8 else loops.index(loop(format))


@jax.jit
def _slabs(weight: QuantizedWeight) -> jax.Array:
    *stack, rows, blocks = weight.scales.shape
    padding = [(0, 0)] * len(stack) + [(0, -rows % (LANES * STREAMS)), (0, 0)]

    def by_lane(array: jax.Array | None, pieces: int, word: DTypeLike) -> list[jax.Array]:
        """Bytes [panels, blocks, pieces, -1], in which the lanes' words lie side by side."""
        if array is None:
            return []
        words = jnp.pad(array.view(word), padding)
        words = words.reshape(-1, LANES, words.shape[-1]).swapaxes(1, 2)
        return [words.reshape(len(words), blocks, pieces, -1).view(jnp.int8)]

    groups = weight.format.block // GROUP
    word = jnp.uint16 if weight.format.is_float8 else jnp.uint32
    head = by_lane(weight.scales, 1, f"uint{8 * weight.scales.dtype.itemsize}")
    head += by_lane(weight.floor_scales, 1, jnp.uint16) + by_lane(weight.zero_points, 1, jnp.int8)
    body = [part for plane in weight.planes for part in by_lane(plane, groups, word)]
    body += by_lane(weight.factors, groups, jnp.int8) + by_lane(weight.floors, groups, jnp.int8)
    parts = [*head, jnp.concatenate(body, axis=-1)]
    slabs = jnp.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=-1)
    return slabs.reshape(*stack, -1, *slabs.shape[1:])


def _layout(weight: QuantizedWeight) -> list[str]:
    return [f"{array.dtype}{list(array.shape)}" for array in jax.tree.leaves(weight)]
