"""Logits and per-row settings in, tokens and logprobs out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from jaxllm.ops.backend import Backend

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


class Penalties(NamedTuple):
    """Each is float32 [rows]."""

    repetition: jax.Array  # divides the logits of tokens in the prompt or the output; 1 is off
    presence: jax.Array  # is taken from those of tokens in the output
    frequency: jax.Array  # is taken from them once for each time


def penalize(
    logits: jax.Array, penalties: Penalties, counts: jax.Array, in_prompt: jax.Array
) -> jax.Array:
    """`counts` [rows, vocab] is how often each token is in the output so far."""
    repetition, presence, frequency = (penalty[:, None] for penalty in penalties)
    lowered = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(in_prompt | (counts > 0), lowered, logits)
    return logits - presence * (counts > 0) - frequency * counts.astype(logits.dtype)


def drop_unlikely(logits: jax.Array, min_p: jax.Array, temperature: jax.Array) -> jax.Array:
    """Rules out the tokens that are less than `min_p` times as likely as the best."""
    gaps = logits.max(axis=-1, keepdims=True) - logits
    return jnp.where(gaps > (-temperature * jnp.log(min_p))[:, None], -jnp.inf, logits)


def log_softmax(backend: Backend, logits: jax.Array, live: jax.Array) -> jax.Array:
    """To the bit, what `sample` would report for each token."""
    best, logprobs = backend.greedy(logits, live)
    return logprobs[:, None] - (pick(logits, best)[:, None] - logits)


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
    """Tokens [rows], and their logprobs under the unfiltered logits [rows, vocab].

    A row's random number depends on its seed and position alone: not on its neighbours, and not
    on whether its sequence was preempted on the way.
    """
    uniform = jax.vmap(_uniform)(settings.seeds, settings.positions)
    filters = map(jnp.asarray, (settings.temperature, settings.top_k, settings.top_p))
    temperature, top_k, top_p = filters
    return backend.sample(logits, temperature, top_k, top_p, uniform, live, allowed)


def _uniform(seed: Any, position: Any) -> jax.Array:
    # The folded key is itself a block of random bits, and unlike `random.uniform` of that key it
    # does not vary with JAX's version or settings.
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    return (jax.random.key_data(key)[0] >> 8).astype(jnp.float32) * 2.0**-24
