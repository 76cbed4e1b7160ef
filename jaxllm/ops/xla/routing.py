"""Chooses each row's experts in plain JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.ops.backend import Choices, Routing
from jaxllm.ops.xla.experts import ordered_sum

TopK = Callable[[jax.Array, int], tuple[jax.Array, jax.Array]]
RULED_OUT = -1e30  # finite, because Metal's fast math promises nothing about infinities


def route(logits: jax.Array, bias: jax.Array | None, routing: Routing, top_k: TopK) -> Choices:
    if routing.sigmoid:
        scores = jax.nn.sigmoid(logits)
        ranks = scores if bias is None else scores + bias
    else:
        scores = jnp.exp(logits - lax.stop_gradient(logits).max(axis=1, keepdims=True))
        ranks = logits
    ranks = lax.stop_gradient(ranks)
    if routing.chosen_groups < routing.groups:
        ranks = _keep_best_groups(ranks, routing, top_k)
    _, experts = top_k(ranks, routing.chosen)
    shares = scores[jnp.arange(len(scores))[:, None], experts]
    if routing.rescale:
        shares /= ordered_sum(shares)[:, None] + routing.epsilon
    elif not routing.sigmoid:
        shares /= ordered_sum(scores)[:, None]
    return Choices(experts, shares * routing.scale)


def _keep_best_groups(ranks: jax.Array, routing: Routing, top_k: TopK) -> jax.Array:
    grouped = ranks.reshape(len(ranks), routing.groups, -1)
    best_two, _ = top_k(grouped.reshape(-1, grouped.shape[2]), 2)
    _, kept = top_k(best_two.sum(axis=1).reshape(len(ranks), -1), routing.chosen_groups)
    is_kept = (kept[..., None] == jnp.arange(routing.groups)).any(axis=1)
    return jnp.where(is_kept[..., None], grouped, RULED_OUT).reshape(ranks.shape)
