"""Biases, penalties and min-p in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.ops.backend import Adjustments
from jaxllm.ops.xla.sampling import keep_allowed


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


def gap_of(min_p: jax.Array, temperature: jax.Array) -> jax.Array:
    """How far below the best logit a token is `min_p` times as likely."""
    return -temperature * jnp.log(min_p)


def drop_unlikely(logits: jax.Array, most_gap: jax.Array) -> jax.Array:
    gaps = logits.max(axis=-1, keepdims=True) - logits
    return jnp.where(gaps > most_gap[:, None], -jnp.inf, logits)


def adjust(
    logits: jax.Array, changes: Adjustments, live: jax.Array, allowed: jax.Array
) -> jax.Array:
    (count, vocab), c = logits.shape, changes
    index = jnp.arange(count)[:, None]
    used = jnp.arange(c.edited.shape[1]) < c.num_edits[:, None]
    tokens, amounts = (jnp.where(used, table[c.owners], 0) for table in (c.edited, c.amounts))
    logits = keep_allowed(logits, allowed).at[index, tokens].add(amounts)

    # Places outside the window add zero, each to another token so that a GPU need not queue them.
    places = jnp.arange(c.history.shape[1])
    seen = (places < c.end[:, None]) & (places >= c.first[:, None])
    tokens = jnp.where(seen, c.history[c.owners], places % vocab)
    in_output = (places >= c.num_prompt_tokens[:, None]).astype(jnp.int32)
    counts = jnp.zeros((2, count, vocab), jnp.int32).at[in_output, index, tokens].add(seen)
    penalties = Penalties(c.repetition, c.presence, c.frequency)
    return drop_unlikely(penalize(logits, penalties, counts[1], counts[0] > 0), c.most_gap)
