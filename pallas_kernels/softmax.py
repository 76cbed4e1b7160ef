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
    @property
    def biases(self) -> Any: ...
    @property
    def sinks(self) -> Any: ...
    @property
    def latent_dim(self) -> int | None: ...


def score(products: Array, params: AttentionParams) -> Array:
    """Returns the scores in bits, before any bias."""
    if params.soft_cap is None:
        return products * (params.scale * LOG2_E)
    return jnp.tanh(products * (params.scale / params.soft_cap)) * (params.soft_cap * LOG2_E)


def start_at_sinks(
    sinks: Array, position: Array, first_key: Array, end_key: Array
) -> tuple[Array, Array]:
    """The first top and total. Of a row's tasks, the one with the row's own key counts its sink."""
    counts = (position >= first_key) & (position < end_key)
    return jnp.where(counts, sinks * LOG2_E, LOWEST), jnp.where(counts, 1.0, 0.0)


def weigh(
    scores: Array,
    top: Array,
    total: Array,
    exp2: Callable[[Array], Array] = jnp.exp2,
    scale: float = 1,
) -> tuple[Array, Array, Array, Array]:
    """Returns the weights, the factor that earlier ones shrink by, and the new top and total.

    The scores are in bits once they are multiplied by `scale`, which here costs no instruction.
    """
    new_top = jnp.maximum(top, scores.max(axis=1) * scale)
    weights, decay = exp2(scores * scale - across(new_top, scores)), exp2(top - new_top)
    return weights, decay, new_top, total * decay + weights.sum(axis=1)


def finish(mixed: Array, top: Array, total: Array) -> tuple[Array, Array]:
    """Returns each row's mean value, and the log2 of its total weight, which split-K merges by."""
    total = jnp.where(total == 0, 1, total)
    return mixed * across(1 / total, mixed), top + jnp.log(total) * LOG2_E


def across(column: Array, like: Any) -> Array:
    """Repeats one value per row to the shape of a matrix."""
    return lax.broadcast_in_dim(column, like.shape, [0])
