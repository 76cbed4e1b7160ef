"""The `xla` backend's sampler, which never sorts the vocabulary.

A token's gap is how far its logit lies below the row's best. Top-k and top-p both keep the tokens
up to some gap, which bisection finds; the draw then inverts the cumulative weights.
"""

import jax
import jax.numpy as jnp
from jax import lax

Bounds = tuple[jax.Array, jax.Array]


def sample(
    logits: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array,
    top_p: jax.Array,
    uniform: jax.Array,
    live: jax.Array,
    allowed: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    kept = keep_allowed(logits, allowed)
    gaps, own_gaps = (x.max(axis=-1, keepdims=True) - x for x in (kept, logits))
    best = kept.argmax(axis=-1).astype(jnp.int32)
    random = temperature > 0

    def draw() -> jax.Array:
        weights = jnp.exp(-gaps / jnp.where(random, temperature, 1)[:, None])
        weights = _keep(weights, gaps, jnp.ones_like(gaps), top_k, random & (top_k > 0))
        weights = _keep(weights, gaps, weights, top_p * weights.sum(axis=-1), random & (top_p < 1))
        cumulative = jnp.cumsum(weights, axis=-1)
        passed = (cumulative > uniform[:, None] * cumulative[:, -1:]) & (weights > 0)
        # Rounding may leave no token past the mark.
        return jnp.where(random & passed.any(axis=-1), passed.argmax(axis=-1), best)

    tokens = lax.cond(random.any(), draw, lambda: best)
    chosen = jnp.take_along_axis(own_gaps, tokens[:, None], axis=-1)[:, 0]
    return tokens, -chosen - jnp.log(jnp.exp(-own_gaps).sum(axis=-1))


def drop_filtered(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Rules out the tokens that top-k and top-p do not keep, of logits after the temperature."""

    def drop() -> jax.Array:
        gaps = logits.max(axis=-1, keepdims=True) - logits
        kept = _keep(jnp.ones_like(gaps), gaps, jnp.ones_like(gaps), top_k, top_k > 0)
        weights = kept * jnp.exp(-gaps)
        kept = _keep(kept, gaps, weights, top_p * weights.sum(axis=-1), top_p < 1)
        return jnp.where(kept > 0, logits, -jnp.inf)

    dropped: jax.Array = lax.cond(((top_k > 0) | (top_p < 1)).any(), drop, lambda: logits)
    return dropped


def keep_allowed(logits: jax.Array, allowed: jax.Array | None) -> jax.Array:
    """Rules out the tokens whose bits are not set."""
    if allowed is None:
        return logits
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.int32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] > 0, logits, -jnp.inf)


def _keep(
    weights: jax.Array, gaps: jax.Array, masses: jax.Array, target: jax.Array, wanted: jax.Array
) -> jax.Array:
    """In the wanted rows, zeroes the weights beyond the least gap whose masses reach `target`."""
    bits = jnp.abs(gaps).view(jnp.int32)  # floats that are not negative are ordered like their bits

    def halve(_: jax.Array, bounds: Bounds) -> Bounds:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(bits <= middle[:, None], masses, 0).sum(axis=-1) >= target
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    # The count of passes is fixed, so that a GPU need not ask the host after each one.
    everything = jnp.full(len(gaps), jnp.inf, jnp.float32).view(jnp.int32)
    bounds = jnp.zeros_like(everything), everything
    _, limit = lax.cond(wanted.any(), lambda: lax.fori_loop(0, 31, halve, bounds), lambda: bounds)
    return jnp.where(wanted[:, None] & (bits > limit[:, None]), 0, weights)
