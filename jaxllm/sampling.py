"""Logits and per-row settings in, tokens and logprobs out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from jaxllm.ops.backend import Backend
from jaxllm.ops.xla.sampling import drop_filtered

Column = jax.Array | NDArray[Any]
RUN = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowSettings:
    """Settings are data, not shapes, so one compiled sampler serves every mix of requests."""

    temperature: Column  # float32 [rows]; 0 is greedy
    top_k: Column  # int32 [rows]; 0 is off
    top_p: Column  # float32 [rows]; 1 is off
    seeds: Column  # uint32 [rows, 2], a threefry key each
    positions: Column  # int32 [rows], of the token being drawn


def log_softmax(
    backend: Backend, logits: jax.Array, live: jax.Array, tokens: jax.Array | None = None
) -> jax.Array:
    """To the bit, what `sample` would report for each token, or for one of each row."""
    best, logprobs = backend.greedy(logits, live)
    if tokens is not None:
        return logprobs - (pick(logits, best) - pick(logits, tokens))
    return logprobs[:, None] - (pick(logits, best)[:, None] - logits)


def tempered(
    backend: Backend, logits: jax.Array, temperature: Column, live: jax.Array
) -> jax.Array:
    """Divides each row by its temperature, unless that is 0. Every caller gets the same bits.

    XLA would round in different ways, depending on what it fuses this with. So the product is a
    backend's operation, and a choice stands between it and any later sum.
    """
    inverses = jnp.broadcast_to(
        1 / jnp.where(temperature > 0, temperature, 1)[:, None], logits.shape
    )
    scaled = backend.activate("relu", inverses, logits, live)
    return jnp.where(jnp.isnan(logits[:, :1]), jnp.nan, scaled)


def processed(
    backend: Backend,
    logits: jax.Array,
    filters: Sequence[Column],
    tokens: jax.Array,
    live: jax.Array,
) -> jax.Array:
    """The logits that `sample` drew the tokens by. `filters` are temperature, top-k and top-p."""
    temperature, top_k, top_p = filters
    logits, random = tempered(backend, logits, temperature, live), temperature > 0
    kept = drop_filtered(logits, jnp.where(random, top_k, 0), jnp.where(random, top_p, 1))
    # The sampler adds in another order, so it may have kept one more token at top-p's edge.
    return jnp.where(jnp.arange(logits.shape[1]) == tokens[:, None], logits, kept)


def pick(values: jax.Array, tokens: jax.Array) -> jax.Array:
    """One of each row's values."""
    return values[jnp.arange(len(values)), tokens]


def likeliest(backend: Backend, logprobs: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each row's highest values and their tokens, [rows, count], with ties in the order of ids.

    They lie in the `count` runs of tokens with the highest peaks, so only those are sorted.
    """
    rows, vocab = logprobs.shape
    if vocab <= RUN * count:
        return backend.top_k(logprobs, count)
    padded = jnp.pad(logprobs, ((0, 0), (0, -vocab % RUN)), constant_values=-jnp.inf)
    runs = padded.reshape(rows, -1, RUN)
    chosen, index = jnp.sort(backend.top_k(runs.max(axis=-1), count)[1]), jnp.arange(rows)[:, None]
    values, places = backend.top_k(runs[index, chosen].reshape(rows, -1), count)
    return values, chosen[index, places // RUN] * RUN + places % RUN


def sample(
    backend: Backend,
    logits: jax.Array,
    settings: RowSettings,
    live: jax.Array,
    allowed: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Tokens [rows], and their logprobs under the unfiltered logits [rows, vocab]."""
    numbers = uniform(settings.seeds, settings.positions)
    filters = map(jnp.asarray, (settings.temperature, settings.top_k, settings.top_p))
    temperature, top_k, top_p = filters
    return backend.sample(logits, temperature, top_k, top_p, numbers, live, allowed)


def uniform(seeds: Column, positions: Column) -> jax.Array:
    """A row's random number depends on its seed and position alone.

    So its neighbours do not change it, nor a preemption on the way, nor draft tokens.
    """
    return jax.vmap(_uniform)(seeds, positions)


def _uniform(seed: Any, position: Any) -> jax.Array:
    # The folded key is itself a block of random bits, and unlike `random.uniform` of that key it
    # does not vary with JAX's version or settings.
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    return (jax.random.key_data(key)[0] >> 8).astype(jnp.float32) * 2.0**-24
