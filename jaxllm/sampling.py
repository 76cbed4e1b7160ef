"""Logits and per-row settings in, tokens and logprobs out."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from jaxllm.ops.backend import Backend

Column = jax.Array | NDArray[Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowSettings:
    """Settings are data, not shapes, so one compiled sampler serves every mix of requests."""

    temperature: Column  # float32 [rows]; 0 is greedy
    top_k: Column  # int32 [rows]; 0 is off
    top_p: Column  # float32 [rows]; 1 is off
    seeds: Column  # uint32 [rows, 2], a threefry key each
    positions: Column  # int32 [rows], of the token being drawn


def sample(
    backend: Backend, logits: jax.Array, settings: RowSettings, live: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Tokens [rows], and their logprobs under the unfiltered logits [rows, vocab].

    A row's random number depends on its seed and position alone: not on its neighbours, and not
    on whether its sequence was preempted on the way.
    """
    uniform = jax.vmap(_uniform)(settings.seeds, settings.positions)
    filters = map(jnp.asarray, (settings.temperature, settings.top_k, settings.top_p))
    temperature, top_k, top_p = filters
    return backend.sample(logits, temperature, top_k, top_p, uniform, live)


def _uniform(seed: Any, position: Any) -> jax.Array:
    # The folded key is itself a block of random bits, and unlike `random.uniform` of that key it
    # does not vary with JAX's version or settings.
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    return (jax.random.key_data(key)[0] >> 8).astype(jnp.float32) * 2.0**-24
