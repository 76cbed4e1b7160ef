"""Reads keys and values from a cache's slots, inside a Triton kernel.

An 8-bit key shares a 16-bit word with its value, the key in the high byte. Pallas indexes an array
of up to 4 GiB with signed 32-bit offsets, which would overflow if they counted bytes. An int8 slot
is one row: all its heads' words, then for each head the bfloat16 sizes of its key and its value.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.pallas_kernels import triton
from jaxllm.pallas_kernels.gpu_info import GpuInfo

Array = jax.Array
STEP = 1 / 127  # an int8 code stands for code * size * STEP


def count_heads(length: int, head_dim: int, kv_dtype: jnp.dtype) -> int:
    """How many KV heads a slot holds, if its first axis has this length."""
    if kv_dtype == jnp.int8:
        return length // (head_dim + 2)
    return length if kv_dtype.itemsize == 1 else length // 2


def read(
    pool_ref: Any,
    slot: Array,
    kv_head: Array,
    feature: Array,
    mask: Array,
    kv_dtype: jnp.dtype,
    gpu: GpuInfo,
) -> tuple[Array, Array]:
    """Reads the keys and values of a floating-point cache, each [keys, width]."""
    if kv_dtype.itemsize > 1:
        k, v = (triton.load(pool_ref, (slot, 2 * kv_head + i, feature), mask) for i in (0, 1))
        return k, v
    words = triton.load(pool_ref, (slot, kv_head, feature), mask)
    if kv_dtype == jnp.float8_e4m3fn and gpu.capability >= 89:
        k, v = (x.astype(jnp.int8).view(kv_dtype).astype(jnp.float16) for x in (words >> 8, words))
        return k, v
    k, v = words & ~0xFF, words << 8
    if kv_dtype == jnp.float8_e5m2:  # the high byte of a float16
        return k.view(jnp.float16), v.view(jnp.float16)
    return _e4m3_to_float16(k), _e4m3_to_float16(v)


def _e4m3_to_float16(high_byte: Array) -> Array:
    """Converts by moving bits, since GPUs before Ada have no instruction for it."""
    bits = high_byte >> 1 & ~0x4000  # as a float16, 1/256 of the value
    nan = (bits + 0x80) & 0x4000  # only all ones carry into the spare exponent bit
    return (bits | nan).view(jnp.float16) * 256


def read_codes(pool_ref: Any, slot: Array, column: Array, mask: Array) -> tuple[Array, Array]:
    """Reads the codes of int8 keys and values, as float16 [keys, width]."""
    words = triton.load(pool_ref, (slot, column), mask)
    # Converting integers is slow. From 1024 on, a float16's low bits count in ones.
    k, v = ((x & 0xFF ^ 0x6480).view(jnp.float16) - (1024 + 128) for x in (words >> 8, words))
    return k, v


def read_sizes(pool_ref: Any, slot: Array, column: Array, mask: Array) -> tuple[Array, Array]:
    """Reads the sizes of int8 keys and values, as float32 [keys]."""
    k, v = (triton.load(pool_ref, (slot, column + i), mask).astype(jnp.int32) for i in (0, 1))
    return (k << 16).view(jnp.float32), (v << 16).view(jnp.float32)
