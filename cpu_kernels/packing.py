"""Packs a weight matrix into the panels that src/panel.h and src/quantized.h describe."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

# As in src/kernels.h.
LANES = 16
DEPTH = 8
STREAMS = 4
GROUP = 32

DTYPES = (jnp.float32, jnp.float16, jnp.bfloat16)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedWeight:
    # [..., panels, padded in_features * LANES], or if quantized, int8 [panels, groups, slab bytes]
    panels: jax.Array
    shape: tuple[int, ...] = field(metadata={"static": True})  # (..., out_features, in_features)

    @property
    def dtype(self) -> jnp.dtype:
        return self.panels.dtype


@jax.jit
def pack(weight: jax.Array) -> PackedWeight:
    """Packs `weight` [..., out_features, in_features], keeping its type and its values."""
    if weight.dtype not in DTYPES:
        raise TypeError(f"cannot pack a weight of type {weight.dtype}")
    *stack, rows, columns = weight.shape
    pair = 2 if weight.dtype == jnp.bfloat16 else 1
    # As integers, because XLA would move 16-bit floats by way of a float32 copy.
    bits = weight.view(f"uint{8 * weight.dtype.itemsize}")
    padding = [(0, 0)] * len(stack) + [(0, -rows % (LANES * STREAMS)), (0, -columns % DEPTH)]
    bits = jnp.pad(bits, padding)
    panels = bits.reshape(-1, LANES, bits.shape[-1] // pair, pair).swapaxes(1, 2)
    panels = panels.reshape(*stack, bits.shape[-2] // LANES, -1)
    return PackedWeight(panels.view(weight.dtype), weight.shape)


@jax.jit
def pack_int8(values: jax.Array, scales: jax.Array) -> PackedWeight:
    """Packs int8 `values` [out_features, in_features], without changing them.

    Each GROUP of a row stands for its values times one of the float16 `scales`, as in GGUF's Q8_0.
    """
    if (values.dtype, scales.dtype) != (jnp.int8, jnp.float16):
        raise TypeError(
            f"values and scales are {values.dtype} and {scales.dtype}, expected int8 and float16"
        )
    rows, columns = values.shape
    groups = -(-columns // GROUP)
    if scales.shape != (rows, groups):
        raise ValueError(f"scales has shape {scales.shape}, expected {(rows, groups)}")
    more_rows = 0, -rows % (LANES * STREAMS)
    quads = jnp.pad(values, [more_rows, (0, -columns % GROUP)]).view(jnp.uint32)
    quads = quads.reshape(-1, LANES, groups, GROUP // 4).transpose(0, 2, 3, 1)
    bits = jnp.pad(scales.view(jnp.uint16), [more_rows, (0, 0)])
    bits = bits.reshape(-1, LANES, groups).swapaxes(1, 2)
    parts = quads.reshape(len(bits), groups, -1).view(jnp.int8), bits.view(jnp.int8)
    return PackedWeight(jnp.concatenate(parts, axis=-1), values.shape)
