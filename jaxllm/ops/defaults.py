"""The parts of the Backend protocol that only a limited device needs its own version of."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.batch import Batch
from jaxllm.ops.backend import AttentionShape, Traits


class Defaults:
    @property
    def traits(self) -> Traits:
        return Traits()

    def obstacle(self, shape: AttentionShape) -> str | None:
        return None

    def plan(self, batch: Batch, windows: Collection[int | None]) -> Batch:
        return batch

    def greedy(
        self: Any, logits: jax.Array, live: jax.Array, allowed: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        zeros = jnp.zeros(len(logits), jnp.float32)
        settings = zeros, zeros.astype(jnp.int32), zeros + 1, zeros
        tokens, logprobs = self.sample(logits, *settings, live, allowed)
        return tokens, logprobs

    def top_k(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        values, places = lax.top_k(x, count)
        return values, places
