"""The `metal` backend: the `xla` backend, kept to what a Metal plugin can run.

A step has no loop, no branch, no index out of range, and no custom call but a plugin's fused ones.
"""

import importlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.batch import Batch
from jaxllm.errors import ArgumentError
from jaxllm.metal_plugin import attention, float8, primitives, sample, tasks
from jaxllm.metal_plugin.plugins import Plugin
from jaxllm.ops import gradients
from jaxllm.ops.backend import (
    Activation,
    AttentionParams,
    AttentionShape,
    Backend,
    KeyRange,
    Weight,
)
from jaxllm.ops.memory import MemoryPolicy
from jaxllm.ops.metal.memory import GrowingPool, UnifiedMemory
from jaxllm.ops.metal.passes import PassPlanner
from jaxllm.ops.planning import StepLimits, StepPlanner, powers
from jaxllm.ops.policy import EnginePolicy
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla import attention as xla_attention
from jaxllm.ops.xla import experts as xla_experts
from jaxllm.ops.xla import quantized as xla_quantized
from jaxllm.ops.xla.sampling import keep_allowed


@dataclass(frozen=True, kw_only=True)
class MetalBackend(XlaBackend):
    """On the platform "cpu" it runs the programs that it would give to `plugin`.

    Activations are float32. Only the inputs of a matmul with weights take the weights' type.
    """

    plugin: Plugin

    @property
    def name(self) -> str:
        return "metal"

    @property
    def policy(self) -> EnginePolicy:
        # A sampler that cannot branch does all its work for greedy rows too, so they get a head.
        return replace(
            super().policy,
            token_budget=512,
            cheap_tokens=128,
            free_tokens=8,
            heads=("greedy", "plain"),
        )

    @property
    def memory(self) -> MemoryPolicy:
        return UnifiedMemory() if self.plugin.in_place else GrowingPool()

    def step_planner(self, limits: StepLimits) -> StepPlanner:
        return PassPlanner(limits)

    def check_mesh(self, mesh: Mesh) -> None:
        raise ArgumentError("the metal backend runs on one device, and takes no mesh")

    def check_generate(self) -> None:
        if not self._has_loops():
            raise ArgumentError(
                f"generate() is one loop on the device, which {self.describe()} cannot run. "
                "jaxllm.LLM(model, params) and a Python loop over model.apply use the GPU; with "
                'jaxllm.load(..., backend="cpu"), generate() uses the CPU'
            )

    def differentiable(self) -> Backend:
        return self

    def skip_unless(
        self, needed: jax.Array, compute: Callable[[], jax.Array], like: jax.Array
    ) -> jax.Array:
        return compute()

    def map_chunks(
        self,
        function: Callable[[list[jax.Array]], jax.Array],
        arrays: Sequence[jax.Array],
        size: int,
    ) -> jax.Array:
        if self._has_loops():
            return super().map_chunks(function, arrays, size)
        starts = range(0, len(arrays[0]), size)
        return jnp.concatenate([function([x[at : at + size] for x in arrays]) for at in starts])

    def write_blocks(self, arrays: Any, ids: jax.Array, contents: Any) -> Any:
        return jax.tree.map(lambda array, new: array.at[ids].set(new), arrays, contents)

    def unsupported_reason(self, shape: AttentionShape) -> str | None:
        if "gated_delta_rule" in shape.recurrent_ops:
            return "the model's linear attention (the gated delta rule) needs loops inside a step"
        if "selective_scan" in shape.recurrent_ops:
            return "the model's Mamba layers need loops inside a step"
        return None

    def describe(self) -> str:
        where = ", imitated on the CPU" if self.platform == "cpu" else ""
        return f"metal ({self.plugin.package}{where})"

    def buckets(self, largest: int) -> list[int]:
        return powers(4, largest)

    def activation_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        return "float32"

    def matmul(self, x: jax.Array, weight: Weight) -> jax.Array:
        return primitives.matmul(x, jnp.asarray(weight), self.plugin.wide_matmul)

    def head_linear(self, x: jax.Array, weight: Weight, live: jax.Array) -> jax.Array:
        matrices = xla_quantized.dequantize(weight, jnp.float32)
        return self.matmul(jnp.swapaxes(x, 0, 1), matrices).swapaxes(0, 1)

    def expert_linear(
        self, tiles: jax.Array, weight: Weight, layout: xla_experts.ExpertTiles
    ) -> jax.Array:
        matrices = gradients.take(weight, layout.owners)
        return self.matmul(tiles, xla_quantized.dequantize(matrices, jnp.float32))

    def norm(
        self, x: jax.Array, gain: jax.Array, bias: jax.Array | None, eps: float, live: jax.Array
    ) -> jax.Array:
        if not (fused := self._fused()):
            return super().norm(x, gain, bias, eps, live)
        rows, gain = x.reshape(-1, len(gain)), gain.astype(x.dtype)
        if bias is None:
            return jnp.reshape(fused.rms_norm(rows, gain, eps=eps), x.shape)
        return jnp.reshape(fused.layer_norm(rows, gain, bias.astype(x.dtype), eps=eps), x.shape)

    def activate(
        self, kind: Activation, x: jax.Array, up: jax.Array | None, live: jax.Array
    ) -> jax.Array:
        if kind != "gelu":
            return super().activate(kind, x, up, live)
        return primitives.gelu(x) if up is None else primitives.gelu(x) * up

    def encode(self, keys: jax.Array, values: jax.Array, dtype: DTypeLike) -> jax.Array:
        if jnp.dtype(dtype) not in float8.TYPES:
            return super().encode(keys, values, dtype)
        return (float8.encode(keys, dtype) << 8 | float8.encode(values, dtype)).astype(jnp.uint16)

    def plan(self, batch: Batch, windows: Collection[int | None]) -> Batch:
        plans = {window or 0: _tasks(batch, window, KeyRange()) for window in windows}
        return replace(batch, plans=plans)

    def paged_attention(
        self,
        queries: jax.Array,
        blocks: jax.Array,
        dtype: DTypeLike,
        batch: Batch,
        params: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> jax.Array:
        if key_range is None and batch.plans:
            own = batch.plans[params.window or 0]
        else:
            own = _tasks(batch, params.window, key_range or KeyRange())
        params = params.map_arrays(jnp.asarray)
        slots = blocks[own.blocks].reshape(len(own.blocks), -1, *blocks.shape[2:])
        return attention.attend(
            jnp.asarray(queries),
            *xla_attention.read(slots, dtype, queries.shape[2], params, _decode),
            own,
            scale=params.scale,
            soft_cap=params.soft_cap,
            slopes=params.slopes,
            biases=params.biases,
            sinks=params.sinks,
            sdpa=fused.sdpa if (fused := self._fused()) else None,
        )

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
        tokens = sample.draw(keep_allowed(logits, allowed), temperature, top_k, top_p, uniform)
        return tokens, sample.logprobs(logits, tokens)

    def greedy(
        self, logits: jax.Array, live: jax.Array, allowed: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        tokens = sample.best(keep_allowed(logits, allowed))
        return tokens, sample.logprobs(logits, tokens)

    def top_k(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        return primitives.top_k(x, count)

    def cumsum_rows(self, flags: jax.Array) -> jax.Array:
        return primitives.cumsum_rows(flags)

    def _has_loops(self) -> bool:
        return self.plugin.loops or self.platform == "cpu"

    def _fused(self) -> Any:
        """The plugin's module of fused operations. Off its device, it may not be installed."""
        module = self.plugin.fused_ops
        return module and self.platform != "cpu" and importlib.import_module(module)


def _decode(slots: jax.Array, dtype: DTypeLike, head_dim: int) -> tuple[jax.Array, jax.Array]:
    if jnp.dtype(dtype) not in float8.TYPES:
        return xla_attention.decode(slots, dtype, head_dim)
    pairs = slots.astype(jnp.int32)
    return float8.decode(pairs >> 8 & 0xFF, dtype), float8.decode(pairs & 0xFF, dtype)


def _tasks(batch: Batch, window: int | None, key_range: KeyRange) -> tasks.TaskList:
    tokens, size, (seqs, width) = len(batch.tokens), batch.block_size, batch.block_tables.shape
    return tasks.plan(
        *map(jnp.asarray, (batch.query_starts, batch.context_lens, batch.block_tables)),
        block_size=size,
        tokens=tokens,
        tiling=batch.tiling or tasks.Tiling.for_any(tokens, seqs, size, width * size),
        window=window,
        firsts=key_range.firsts,
        ends=key_range.ends,
    )
