"""The operations that plain JAX does well enough on most devices."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.ops.backend import Activation, AttentionShape, Weight
from jaxllm.ops.xla import lora, penalties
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
        change = (lora.gathered if len(x) < len(down) else lora.joined)(x, down, up, ids)
        return lora.add(y, change, ids, len(down), live)

    def gated_linear(
        self: Any,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None,
        kind: Activation,
    ) -> jax.Array:
        gated: jax.Array = self.activate(kind, *self.linear(x, weights, live, biases), live)
        return gated

    def output_linear(
        self: Any, x: jax.Array, weight: Weight, live: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        y: jax.Array = self.linear(x, [weight], live, [bias])[0]
        return y

    def branch_norm(
        self: Any,
        x: jax.Array,
        terms: Sequence[jax.Array],
        gain: jax.Array,
        bias: jax.Array | None,
        eps: float,
        live: jax.Array,
        weight_dtype: DTypeLike,
    ) -> jax.Array:
        normed: jax.Array = self.norm(x, gain, bias, eps, live)
        return normed

    def rope_and_cache(
        self: Any,
        blocks: jax.Array,
        dtype: DTypeLike,
        projections: tuple[jax.Array, jax.Array, jax.Array],
        angles: tuple[jax.Array, jax.Array],
        slots: Ints,
        live: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        queries, keys, values = projections
        queries, keys = self.apply_rope(queries, keys, *angles, live)
        return queries, self.reshape_and_cache(blocks, dtype, keys, values, slots, live)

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
