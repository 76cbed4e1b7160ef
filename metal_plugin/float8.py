"""8-bit floats by way of integers, since no Metal plugin has the types."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

TYPES = jnp.float8_e5m2, jnp.float8_e4m3fn
NAN = 0x7F  # in both types


def encode(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds to the nearest 8-bit float, ties to even, saturating. Returns int32 codes."""
    info, x = jnp.finfo(dtype), x.astype(jnp.float32)
    size = jnp.minimum(jnp.abs(x), float(info.max))
    exponent = jnp.maximum((size.view(jnp.int32) >> 23) - 127, info.minexp)
    steps = jnp.round(size * (127 + info.nmant - exponent << 23).view(jnp.float32))
    # The leading bit of `steps` carries into the exponent, and subnormal numbers have none.
    codes = (exponent - info.minexp << info.nmant) + steps.astype(jnp.int32)
    return jnp.where(jnp.isnan(x), NAN, codes + jnp.where(x < 0, 0x80, 0))


def decode(codes: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.asarray(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))[codes]
