"""Reads keys and values from a cache's slots, inside a Triton kernel."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.pallas_kernels import slots
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from jaxllm.pallas_kernels.triton import language

Array = jax.Array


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
        k, v = (language.load(pool_ref, (slot, 2 * kv_head + i, feature), mask) for i in (0, 1))
        return k, v
    words = language.load(pool_ref, (slot, kv_head, feature), mask)
    if kv_dtype == jnp.float8_e4m3fn and gpu.capability >= 89:
        k, v = (x.astype(jnp.int8).view(kv_dtype).astype(jnp.float16) for x in (words >> 8, words))
        return k, v
    return slots.split_float8(words, kv_dtype)


def read_codes(pool_ref: Any, slot: Array, column: Array, mask: Array) -> tuple[Array, Array]:
    """Reads the codes of int8 keys and values, as float16 [keys, width]."""
    return slots.split_codes(language.load(pool_ref, (slot, column), mask))


def read_sizes(pool_ref: Any, slot: Array, column: Array, mask: Array) -> tuple[Array, Array]:
    """Reads the sizes of int8 keys and values, as float32 [keys]."""
    k, v = (language.load(pool_ref, (slot, column + i), mask).astype(jnp.int32) for i in (0, 1))
    return (k << 16).view(jnp.float32), (v << 16).view(jnp.float32)
