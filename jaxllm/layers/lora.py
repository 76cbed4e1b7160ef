"""Lora: one module's part of an adapter, as a pytree whose scale is static and yet gets saved.

An optimizer changes every leaf of a pytree, if only by weight decay, and orbax saves nothing but
leaves. So the scale is static, and a third leaf, `scale_bits`, spells it out in the signs of an
array. The model never reads that leaf, so its gradient is zero, and neither decay nor a cast
changes a sign. A Lora that is rebuilt from stored leaves takes its scale from them.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from numpy.typing import NDArray

LEAVES = ("a", "b", "scale_bits")
MAGIC, LAYOUT = b"LoRA", struct.Struct("<4sd")  # the first tells `scale_bits` from other numbers


@dataclass(frozen=True)
class Lora:
    """Adds scale * x @ a.T @ b.T to a module's output. For embeddings, x is one-hot."""

    a: Any  # [rank, in_features]
    b: Any  # [out_features, rank]
    scale: float
    # A scale, and the leaf that was made for it. Given another scale, a Lora makes a new leaf.
    _spelt: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self._spelt is None or self._spelt[0] != self.scale:
            object.__setattr__(self, "_spelt", (self.scale, _encode(self.scale)))

    @property
    def rank(self) -> int:
        return int(self.a.shape[0])

    @property
    def scale_bits(self) -> Any:
        return self._spelt[1]


def restore(stored: Any) -> Any:
    """Makes a Lora from the dict that orbax or Flax restores without a target.

    Any other value is returned as it is.
    """
    if not isinstance(stored, Mapping) or not {"a", "b"} <= stored.keys():
        return stored
    bits = stored.get("scale_bits")
    scale = stored.get("scale", _decode(bits) if _is_readable(bits) else None)
    if scale is None or isinstance(scale, jax.core.Tracer):
        return stored
    return Lora(stored["a"], stored["b"], float(scale), None if bits is None else (scale, bits))


@dataclass(frozen=True)
class _Static:
    scale: float
    traced: bool = field(compare=False)  # reading a computation's results would wait for it


def _flatten(lora: Lora) -> tuple[list[tuple[Any, Any]], _Static]:
    leaves = [(jax.tree_util.GetAttrKey(name), getattr(lora, name)) for name in LEAVES]
    return leaves, _Static(lora.scale, isinstance(lora.scale_bits, jax.core.Tracer))


def _unflatten(static: _Static, leaves: Any) -> Lora:
    (a, b, bits), scale = leaves, static.scale
    if not static.traced and _is_readable(bits):
        if (stored := _decode(bits)) is not None:
            scale = stored
        elif np.asarray(bits).any():  # all leaves were given new values; a gradient's are zero
            bits = _encode(scale).astype(bits.dtype)
    return Lora(a, b, scale, (scale, bits))


def _encode(scale: float) -> NDArray[np.float32]:
    bits = np.unpackbits(np.frombuffer(LAYOUT.pack(MAGIC, scale), np.uint8))
    return np.where(bits, np.float32(-1), np.float32(1))


def _decode(bits: Any) -> float | None:
    """Reads the scale from the signs, or returns None if they hold none.

    Signs count relative to the first, so a negated array gives the same scale.
    """
    negative = np.asarray(bits, np.float32) < 0
    magic, scale = LAYOUT.unpack(np.packbits(negative != negative[0]).tobytes())
    return scale if magic == MAGIC else None


def _is_readable(leaf: Any) -> bool:
    """Whether the leaf is an array of signs that this process can read.

    It may instead be a tracer, a label, a shape, or an array that other hosts have parts of.
    """
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, np.ndarray | jax.Array):
        return False
    local = isinstance(leaf, np.ndarray) or leaf.is_fully_addressable or leaf.is_fully_replicated
    return local and leaf.shape == (8 * LAYOUT.size,) and jnp.issubdtype(leaf.dtype, jnp.floating)


jax.tree_util.register_pytree_with_keys(Lora, _flatten, _unflatten)
serialization.register_serialization_state(
    Lora,
    lambda lora: {name: getattr(lora, name) for name in (*LEAVES, "scale")},
    lambda _, state: restore(state),
)
