"""Division of indices. They are not negative, so it needs none of the code that rounds down."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike


def quotient(x: ArrayLike, y: ArrayLike) -> jax.Array:
    return lax.div(jnp.asarray(x, jnp.int32), jnp.asarray(y, jnp.int32))


def divide(x: ArrayLike, y: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Like `divmod`."""
    return quotient(x, y), lax.rem(jnp.asarray(x, jnp.int32), jnp.asarray(y, jnp.int32))
