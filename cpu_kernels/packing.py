"""Packs a weight matrix into the panels that src/panel.h and src/slab.h describe."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxllm.cpu_kernels import library
from jaxllm.quantized import GROUP, QuantFormat, QuantizedWeight

# As in src/kernels.h.
LANES = 16
DEPTH = 8
STREAMS = 4

DTYPES = (jnp.float32, jnp.float16, jnp.bfloat16)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedWeight:
    # [..., panels, padded in_features * LANES], or with a format, int8 [..., panels, slabs, bytes]
    panels: jax.Array
    shape: tuple[int, ...] = field(metadata={"static": True})  # (..., out_features, in_features)
    dtype: jnp.dtype = field(metadata={"static": True})
    format: QuantFormat | None = field(default=None, metadata={"static": True})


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
    return PackedWeight(_slabs(weight), weight.shape, weight.dtype, weight.format)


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
    head = by_lane(weight.scales, 1, jnp.uint16) + by_lane(weight.floor_scales, 1, jnp.uint16)
    body = [part for plane in weight.planes for part in by_lane(plane, groups, jnp.uint32)]
    body += by_lane(weight.factors, groups, jnp.int8) + by_lane(weight.floors, groups, jnp.int8)
    parts = [*head, jnp.concatenate(body, axis=-1)]
    slabs = jnp.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=-1)
    return slabs.reshape(*stack, -1, *slabs.shape[1:])


def _layout(weight: QuantizedWeight) -> list[str]:
    return [f"{array.dtype}{list(array.shape)}" for array in jax.tree.leaves(weight)]
