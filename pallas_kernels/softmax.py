"""The arithmetic of online softmax, shared by the Triton and the Mosaic kernel."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array
LOG2_E = math.log2(math.e)  # scores are in bits, because the hardware's exponential is 2^x
LOWEST = float(np.finfo(np.float32).min)  # the top score of a row that has seen no key


class AttentionParams(Protocol):
    """The fields of `ops.backend.AttentionParams` that the kernels implement."""

    @property
    def scale(self) -> float: ...
    @property
    def window(self) -> int | None: ...
    @property
    def soft_cap(self) -> float | None: ...
    @property
    def slopes(self) -> Any: ...


def score(
    products: Array, positions: Array, keys: Array, slopes: Array | None, params: AttentionParams
) -> Array:
    """Returns scores [rows, keys] in bits, and minus infinity for keys that a row does not see.

    The rows' `positions` and those of the `keys` may count from anywhere, but from the same place.
    """
    if params.soft_cap is None:
        scores = products * (params.scale * LOG2_E)
    else:
        capped = jnp.tanh(products * (params.scale / params.soft_cap))
        scores = capped * (params.soft_cap * LOG2_E)
    if slopes is not None:
        scores -= across(slopes * LOG2_E, scores) * (positions - keys).astype(jnp.float32)
    seen = keys <= positions
    if params.window is not None:
        seen &= keys > positions - params.window
    return jnp.where(seen, scores, -jnp.inf)


def weigh(
    scores: Array, top: Array, total: Array, exp2: Callable[[Array], Array] = jnp.exp2
) -> tuple[Array, Array, Array, Array]:
    """Returns the weights, the factor that earlier ones shrink by, and the new top and total."""
    new_top = jnp.maximum(top, scores.max(axis=1))
    weights, decay = exp2(scores - across(new_top, scores)), exp2(top - new_top)
    return weights, decay, new_top, total * decay + weights.sum(axis=1)


def finish(mixed: Array, top: Array, total: Array) -> tuple[Array, Array]:
    """Returns each row's mean value, and the log2 of its total weight, which split-K merges by."""
    total = jnp.where(total == 0, 1, total)
    return mixed * across(1 / total, mixed), top + jnp.log(total) * LOG2_E


def across(column: Array, like: Any) -> Array:
    """Repeats one value per row to the shape of a matrix."""
    return lax.broadcast_in_dim(column, like.shape, [0])
