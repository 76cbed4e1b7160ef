"""A sampler with no loop and no branch.

A token's gap is how far its logit lies below the row's best. One sort of the gaps gives the widest
that top-k and top-p keep, and the draw then inverts the cumulative weights in the order of ids.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.arrays import running_total
from jaxllm.metal_plugin.primitives import first_true


def best(logits: jax.Array) -> jax.Array:
    return first_true(logits == logits.max(axis=1, keepdims=True))


def draw(
    logits: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array,
    top_p: jax.Array,
    uniform: jax.Array,
) -> jax.Array:
    rows, vocab, random = jnp.arange(len(logits)), logits.shape[1], temperature > 0
    # Floats that are not negative are ordered like their bits.
    gaps = jnp.abs(logits.max(axis=1, keepdims=True) - logits).view(jnp.int32)
    rising = lax.sort(gaps, is_stable=False)

    def weights(gaps: jax.Array, widest: jax.Array) -> jax.Array:
        heat = jnp.where(random, temperature, 1)[:, None]
        return jnp.where(gaps <= widest[:, None], jnp.exp(-gaps.view(jnp.float32) / heat), 0)

    widest = rising[rows, jnp.where(top_k > 0, jnp.minimum(top_k, vocab), vocab) - 1]
    enough = _passing(weights(rising, widest), top_p, jnp.greater_equal)
    widest = jnp.where(top_p < 1, rising[rows, enough], widest)
    return jnp.where(random, _passing(weights(gaps, widest), uniform, jnp.greater), best(logits))


def logprobs(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted[jnp.arange(len(logits)), tokens] - jnp.log(jnp.exp(shifted).sum(axis=1))


def _passing(weights: jax.Array, share: jax.Array, passes: Callable[..., jax.Array]) -> jax.Array:
    """Finds where each row's running total passes a share of its sum.

    It first finds the right run of places, and then the place within that run.
    """
    rows, run = jnp.arange(len(weights)), math.isqrt(weights.shape[1])
    runs = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % run))).reshape(len(rows), -1, run)
    sums = runs.sum(axis=2)
    totals = running_total(sums)
    mark = share[:, None] * totals[:, -1:]

    def find(parts: jax.Array, totals: jax.Array) -> jax.Array:
        # Rounding may leave nothing past the mark, and then the last with any weight is taken.
        last = jnp.where(parts > 0, jnp.arange(parts.shape[1]), 0).max(axis=1)
        return jnp.minimum(first_true(passes(totals, mark) & (parts > 0)), last)

    which = find(sums, totals)
    own, before = runs[rows, which], (totals - sums)[rows, which]
    return which * run + find(own, before[:, None] + running_total(own))
