"""The parts of the Backend protocol that plain JAX does well enough on most devices."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.batch import Batch
from jaxllm.ops.backend import AttentionShape, Traits
from jaxllm.ops.xla import penalties
from jaxllm.ops.xla.attention import matmul


class Defaults:
    @property
    def traits(self) -> Traits:
        return Traits()

    def unsupported_reason(self, shape: AttentionShape) -> str | None:
        return None

    def plan(self, batch: Batch, windows: Collection[int | None]) -> Batch:
        return batch

    def add_lora(
        self,
        x: jax.Array,
        y: jax.Array,
        down: jax.Array,
        up: jax.Array,
        ids: jax.Array,
        live: jax.Array,
    ) -> jax.Array:
        """A few rows gather their adapters. More go through all, as one of their summed ranks."""
        (count, rank, _), rows = down.shape, len(x)
        down, up, x = jnp.asarray(down), jnp.asarray(up), x.astype(down.dtype)
        own = jnp.clip(ids, 0, count - 1)
        if rows < count:
            low = matmul("ti,tri->tr", x, down[own])
            change = matmul("tr,tro->to", low.astype(up.dtype), up[own])
        else:
            low = matmul("ti,ri->tr", x, down.reshape(count * rank, -1))
            low = jnp.where(own[:, None] == jnp.arange(count * rank) // rank, low, 0)
            sound = jnp.isfinite(up)  # or the zeros of other adapters' rows would turn NaN
            safe = jnp.where(sound, up, 0).reshape(count * rank, -1)
            change = matmul("tr,ro->to", low.astype(up.dtype), safe)
            change = jnp.where(sound.all(axis=1)[own], change, jnp.nan)
        adapted = (ids == own) & (jnp.arange(rows) < live)
        return jnp.where(adapted[:, None], (y + change).astype(y.dtype), y)

    adjust = staticmethod(penalties.adjust)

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
