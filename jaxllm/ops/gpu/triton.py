"""The operations that have a Triton kernel, and the `xla` backend's where none fits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.ops.backend import AttentionParams, AttentionShape, Choices, KeyRange, Routing, Weight
from jaxllm.ops.gpu.dialect import Dialect, unsupported_heads
from jaxllm.ops.xla.experts import ExpertTiles, head_linear
from jaxllm.pallas_kernels.triton import attention, experts, language, quantized, sample, tuning
from jaxllm.pallas_kernels.triton import blocks as block_kernels
from jaxllm.pallas_kernels.triton import routing as routing_kernel
from jaxllm.quantized import QuantizedWeight


@dataclass(frozen=True, kw_only=True)
class TritonOps(Dialect):
    def lacks(self, operation: str, shape: AttentionShape | None) -> str | None:
        try:
            language.api()
        except ImportError:
            return f"jax {jax.__version__} has no Triton backend"
        if operation in ("matmul", "norm", "recurrent", "float8"):
            return "it has no such kernel"
        return super().lacks(operation, shape)

    def quantized_matmul(self, x: jax.Array, weight: QuantizedWeight) -> jax.Array:
        if not quantized.can_index(weight):
            return super().quantized_matmul(x, weight)
        return quantized.multiply(x, weight, gpu=self.gpu, interpret=self.interpret)

    def route(
        self, logits: jax.Array, bias: jax.Array | None, routing: Routing, live: jax.Array
    ) -> Choices:
        return Choices(*routing_kernel.route(logits, bias, routing, interpret=self.interpret))

    def head_linear(self, x: jax.Array, weight: Weight, live: jax.Array) -> jax.Array:
        return head_linear(self.expert_linear, x, weight)

    def expert_linear(self, tiles: jax.Array, weight: Weight, layout: ExpertTiles) -> jax.Array:
        operands = tiles.astype(weight.dtype), weight, layout.owners, layout.used
        if not isinstance(weight, QuantizedWeight):
            return experts.multiply(*operands, interpret=self.interpret)
        if not quantized.can_index(weight):
            return super().expert_linear(tiles, weight, layout)
        return quantized.multiply_experts(*operands, gpu=self.gpu, interpret=self.interpret)

    def reshape_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        keys: jax.Array,
        values: jax.Array | None,
        slots: Ints,
        live: jax.Array,
    ) -> jax.Array:
        rows = self.to_slots(keys, values, dtype).view(blocks.dtype)
        indices = jnp.asarray(slots), jnp.asarray(live)
        return block_kernels.reshape_and_cache(blocks, rows, *indices, interpret=self.interpret)

    def copy_blocks(self, blocks: jax.Array, sources: Ints, targets: Ints) -> jax.Array:
        pairs = jnp.asarray(sources), jnp.asarray(targets)
        return block_kernels.copy_blocks(blocks, *pairs, interpret=self.interpret)

    def sample(
        self,
        logits: jax.Array,
        temperature: jax.Array,
        top_k: jax.Array,
        top_p: jax.Array,
        uniform: jax.Array,
        live: jax.Array,
        allowed: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        settings = temperature, top_k, top_p, uniform
        return sample.sample(logits, *settings, allowed, interpret=self.interpret)

    def paged_attention(
        self,
        queries: jax.Array,
        blocks: jax.Array,
        dtype: DTypeLike,
        batch: Batch,
        params: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> jax.Array:
        # The kernel has no key range and no biases, and a caller may make a cache that it lacks.
        misfit = unsupported_heads(queries.shape[2], params, queries.dtype, dtype)
        if key_range is not None or params.biases is not None or misfit:
            return super().paged_attention(queries, blocks, dtype, batch, params, key_range)
        return attention.paged_attention(
            queries,
            blocks,
            *map(jnp.asarray, (batch.query_starts, batch.context_lens, batch.block_tables)),
            kv_dtype=dtype,
            params=params,
            gpu=self.gpu,
            tuning=tuning.choose(
                self.gpu, params.latent_dim or queries.shape[2], queries.dtype, dtype
            ),
            interpret=self.interpret,
        )
