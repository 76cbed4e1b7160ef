"""The `pallas` backend: the `xla` backend, with GPU kernels where XLA's own code would be slow."""

from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.ops.backend import AttentionParams, AttentionShape, BlockSpec, KeyRange, Weight
from jaxllm.ops.planning import powers
from jaxllm.ops.policy import ACCELERATOR, HOST, EnginePolicy
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla import attention as xla_attention
from jaxllm.ops.xla import experts as xla_experts
from jaxllm.pallas_kernels import attention, experts, mosaic, quantized, sample, tuning
from jaxllm.pallas_kernels import blocks as block_kernels
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from jaxllm.pallas_kernels.tuning import Tuning
from jaxllm.quantized import QuantizedWeight

Dialect = Literal["triton", "mosaic"]
# The interpreter compiles slowly, and copies the pool in every step.
INTERPRETED = replace(HOST, token_budget=32, encoder_token_budget=32, pool_sequences=1)


@dataclass(frozen=True, kw_only=True)
class PallasBackend(XlaBackend):
    """On the platform "cpu" the kernels are interpreted, as if for `gpu`."""

    gpu: GpuInfo
    dialect: Dialect = "triton"  # Mosaic has only attention, and leaves the rest to XLA
    tuning: Tuning | None = None  # overrides the tile shapes that suit the GPU

    @property
    def interpret(self) -> bool:
        return self.platform == "cpu"

    @property
    def name(self) -> str:
        return "pallas-interpret" if self.interpret else "pallas"

    @property
    def policy(self) -> EnginePolicy:
        return INTERPRETED if self.interpret else ACCELERATOR

    def describe(self) -> str:
        return f"{self.name} ({self.dialect}, {jax.devices(self.platform)[0].device_kind})"

    def unsupported_reason(self, shape: AttentionShape) -> str | None:
        spec = shape.block
        if self.dialect == "mosaic":
            dtypes = shape.weight_dtype, spec.dtype
            return mosaic.unsupported_reason(self.gpu, spec.head_dim, spec.block_size, *dtypes)
        return attention.unsupported_reason(self.gpu, spec.head_dim)

    def buckets(self, largest: int) -> list[int]:
        # An interpreted program takes far longer to compile than to run.
        return powers(32, largest) if self.interpret else super().buckets(largest)

    def activation_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        return weight_dtype

    def quantized_matmul(self, x: jax.Array, weight: QuantizedWeight) -> jax.Array:
        if self.dialect == "mosaic" or not quantized.can_index(weight):
            return super().quantized_matmul(x, weight)
        return quantized.multiply(x, weight, gpu=self.gpu, interpret=self.interpret)

    def expert_linear(
        self, tiles: jax.Array, weight: Weight, layout: xla_experts.ExpertTiles
    ) -> jax.Array:
        is_quantized = isinstance(weight, QuantizedWeight)
        if self.dialect == "mosaic" or (is_quantized and not quantized.can_index(weight)):
            return super().expert_linear(tiles, weight, layout)
        operands = tiles.astype(weight.dtype), weight, layout.owners, layout.used
        if is_quantized:
            return quantized.multiply_experts(*operands, gpu=self.gpu, interpret=self.interpret)
        return experts.multiply(*operands, interpret=self.interpret)

    def reshape_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        keys: jax.Array,
        values: jax.Array,
        slots: Ints,
        live: jax.Array,
    ) -> jax.Array:
        if self.dialect == "mosaic":
            return super().reshape_and_cache(blocks, dtype, keys, values, slots, live)
        rows = xla_attention.encode(keys, values, dtype).view(blocks.dtype)
        indices = jnp.asarray(slots), jnp.asarray(live)
        return block_kernels.reshape_and_cache(blocks, rows, *indices, interpret=self.interpret)

    def copy_blocks(self, blocks: jax.Array, sources: Ints, targets: Ints) -> jax.Array:
        if self.dialect == "mosaic":
            return super().copy_blocks(blocks, sources, targets)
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
        if self.dialect == "mosaic":
            return super().sample(logits, *settings, live, allowed)
        return sample.sample(logits, *settings, allowed, interpret=self.interpret)

    def block_layout(self, spec: BlockSpec) -> jax.ShapeDtypeStruct:
        return xla_attention.block_layout(spec)

    def paged_attention(
        self,
        queries: jax.Array,
        blocks: jax.Array,
        dtype: DTypeLike,
        batch: Batch,
        params: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> jax.Array:
        if key_range is not None or params.biases is not None:  # the kernels have neither
            return super().paged_attention(queries, blocks, dtype, batch, params, key_range)
        tables = map(jnp.asarray, (batch.query_starts, batch.context_lens, batch.block_tables))
        if self.dialect == "mosaic":
            return mosaic.paged_attention(
                queries, blocks, *tables, params=params, gpu=self.gpu, interpret=self.interpret
            )
        return attention.paged_attention(
            queries,
            blocks,
            *tables,
            kv_dtype=dtype,
            params=params,
            gpu=self.gpu,
            tuning=self.tuning or tuning.choose(self.gpu, queries.shape[2], queries.dtype, dtype),
            interpret=self.interpret,
        )
