"""The slots of an int8 cache on `xla`, `metal` and `pallas`, in operations that all of them have.

Each head's key, and each head's value, has a size: its largest magnitude, rounded up to a bfloat16.
A code stands for code * size / 127. What is not finite gets the size NaN.

A slot is a row of int16 words. The first kv_heads * head_dim each have a key's code in the high
byte and a value's in the low one. Then come each head's two sizes, and then any padding.
"""

import jax
import jax.numpy as jnp

LARGEST = 127
ALIGNMENT = 8  # words, so that a GPU can read the codes 128 bits at a time
LEAST, INFINITY, NAN = 0x80, 0x7F80, 0x7FC0  # as bfloat16; the first is the least normal number


def encode(keys: jax.Array, values: jax.Array) -> jax.Array:
    """Makes slots [rows, words] from keys and values [rows, kv_heads, head_dim]."""
    rows, kv_heads, head_dim = keys.shape
    (k, key_sizes), (v, value_sizes) = _round(keys), _round(values)
    sizes = jnp.concatenate([key_sizes, value_sizes], axis=2).reshape(rows, -1)
    padding = jnp.zeros((rows, 0 if head_dim % ALIGNMENT else -2 * kv_heads % ALIGNMENT), jnp.int32)
    words = (k << 8 | v & 0xFF).reshape(rows, -1)
    return jnp.concatenate([words, sizes, padding], axis=1).astype(jnp.int16)


def decode(slots: jax.Array, head_dim: int) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 keys and values, each [..., kv_heads, head_dim]."""
    kv_heads = slots.shape[-1] // (head_dim + 2)
    heads, end = (*slots.shape[:-1], kv_heads), kv_heads * head_dim
    words = slots[..., :end].astype(jnp.int32).reshape(*heads, head_dim)
    sizes = slots[..., end : end + 2 * kv_heads].astype(jnp.int32).reshape(*heads, 2)
    scales = _as_float(sizes) / LARGEST
    k, v = (codes.astype(jnp.float32) for codes in (words >> 8, words << 24 >> 24))
    return k * scales[..., :1], v * scales[..., 1:]


def _round(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the int32 codes, and the bits of the sizes [..., 1]."""
    x = x.astype(jnp.float32)
    # As an integer NaN is the largest, whatever a device's maximum of floats makes of it.
    largest = (x.view(jnp.int32) & 0x7FFFFFFF).max(axis=-1, keepdims=True)
    sizes = (largest - 1 >> 16) + 1
    codes = jnp.where((sizes >= LEAST) & (sizes < INFINITY), x / _as_float(sizes) * LARGEST, 0)
    return jnp.round(codes).astype(jnp.int32), jnp.where(sizes < INFINITY, sizes, NAN)


def _as_float(sizes: jax.Array) -> jax.Array:
    return (sizes << 16).view(jnp.float32)
