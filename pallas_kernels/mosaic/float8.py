"""Hopper's FP8 matmul takes e4m3 on both sides, so activations are rounded for it.

A pass multiplies one block of input features, and its sums are scaled and added in float32. The
tensor cores themselves keep only about 14 bits of an FP8 sum.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.pallas_kernels.mosaic.launch import Target
from jaxllm.quantized import format_of

DTYPE, LARGEST = jnp.float8_e4m3fn, 448.0
BLOCK = 128


def applies(target: Target, weight: Any) -> bool:
    """Otherwise an FP8 weight is dequantized like any other."""
    format = format_of(weight)
    if not target.multiplies_float8 or format is None or weight.dtype == jnp.float32:
        return False
    return format.is_float8 and format.block == BLOCK


def round_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns e4m3 values and a float32 scale for each row, which depends on no other row."""
    x = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(x).max(axis=1), 1e-30) / LARGEST
    return jnp.clip(x / scales[:, None], -LARGEST, LARGEST).astype(DTYPE), scales
