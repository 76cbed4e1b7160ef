"""How a cache's slots hold 8-bit keys and values.

An 8-bit key shares a 16-bit word with its value, the key in the high byte. Triton indexes an array
of up to 4 GiB with signed 32-bit offsets, which would overflow if they counted bytes. An int8 slot
is one row: all its heads' words, then for each head the bfloat16 sizes of its key and its value.
"""

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array
STEP = 1 / 127  # an int8 code stands for code * size * STEP


def count_heads(length: int, head_dim: int, kv_dtype: jnp.dtype) -> int:
    """How many KV heads a slot holds, if its first axis has this length."""
    if kv_dtype == jnp.int8:
        return length // (head_dim + 2)
    return length if kv_dtype.itemsize == 1 else length // 2


def split_float8(words: Array, kv_dtype: jnp.dtype) -> tuple[Array, Array]:
    """Returns the keys and the values as float16."""
    k, v = words & ~0xFF, words << 8
    if kv_dtype == jnp.float8_e5m2:  # the high byte of a float16
        return _as_float16(k), _as_float16(v)
    return _e4m3_to_float16(k), _e4m3_to_float16(v)


def split_codes(words: Array) -> tuple[Array, Array]:
    """Returns the codes of int8 keys and values as float16."""
    # Converting integers is slow. From 1024 on, a float16's low bits count in ones.
    k, v = (_as_float16(x & 0xFF ^ 0x6480) - (1024 + 128) for x in (words >> 8, words))
    return k, v


def _e4m3_to_float16(high_byte: Array) -> Array:
    """Converts by moving bits, since GPUs before Ada have no instruction for it."""
    bits = high_byte >> 1 & ~0x4000  # as a float16, 1/256 of the value
    nan = (bits + 0x80) & 0x4000  # only all ones carry into the spare exponent bit
    return _as_float16(bits | nan) * 256


def _as_float16(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float16)
