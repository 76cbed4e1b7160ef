"""The operations that plain JAX does well enough on most devices."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.batch import Batch
from jaxllm.ops.backend import AttentionShape, Weight
from jaxllm.ops.xla import penalties
from jaxllm.ops.xla.attention import matmul
from jaxllm.ops.xla.device import XlaDevice
from jaxllm.quantized import QuantizedWeight


class Defaults(XlaDevice):
    def attention_dtype(self: Any, weight_dtype: DTypeLike, cache_dtype: DTypeLike) -> DTypeLike:
        dtype: DTypeLike = self.activation_dtype(weight_dtype)
        return dtype

    def prepare_group(self: Any, weights: Sequence[Weight]) -> list[Weight]:
        return [self.prepare(weight) for weight in weights]

    def host_packer(self, zeros: Callable[..., Any]) -> Callable[[Weight], Weight] | None:
        return None

    def can_read(self, weight: Weight) -> bool:
        return isinstance(weight, QuantizedWeight) or jax.tree_util.all_leaves([weight])

    def write_blocks(self, arrays: Any, ids: jax.Array, contents: Any) -> Any:
        """Writes one block at a time: XLA:CPU converts a whole bfloat16 array to scatter in it."""

        def write_one(index: jax.Array, arrays: Any) -> Any:
            def update(array: jax.Array, new: jax.Array) -> Any:
                return lax.dynamic_update_index_in_dim(array, new[index], ids[index], 0)

            return jax.tree.map(update, arrays, contents)

        return lax.fori_loop(0, len(ids), write_one, arrays)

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
        """A few rows gather their adapters. More rows go through all of them, joined by rank."""
        (count, rank, _), rows = down.shape, len(x)
        down, up, x = jnp.asarray(down), jnp.asarray(up), x.astype(down.dtype)
        own = jnp.clip(ids, 0, count - 1)
        if rows < count:
            low = matmul("ti,tri->tr", x, down[own])
            change = matmul("tr,tro->to", low.astype(up.dtype), up[own])
        else:
            low = matmul("ti,ri->tr", x, down.reshape(count * rank, -1))
            low = jnp.where(own[:, None] == jnp.arange(count * rank) // rank, low, 0)
            finite = jnp.isfinite(up)  # or the zeros of other adapters' rows would turn NaN
            safe = jnp.where(finite, up, 0).reshape(count * rank, -1)
            change = matmul("tr,ro->to", low.astype(up.dtype), safe)
            change = jnp.where(finite.all(axis=1)[own], change, jnp.nan)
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
