"""The `xla` backend: plain JAX that runs on any device, and the reference for the others."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.ops import gradients
from jaxllm.ops.backend import (
    Activation,
    AttentionParams,
    Backend,
    BlockSpec,
    Choices,
    KeyRange,
    Routing,
    Stack,
    Weight,
)
from jaxllm.ops.planning import powers
from jaxllm.ops.xla import attention as xla_attention
from jaxllm.ops.xla import experts as xla_experts
from jaxllm.ops.xla import quantized as xla_quantized
from jaxllm.ops.xla import recurrent as xla_recurrent
from jaxllm.ops.xla import routing as xla_routing
from jaxllm.ops.xla import sampling as xla_sampling
from jaxllm.ops.xla.defaults import Defaults
from jaxllm.quantized import QuantizedWeight, is_reordered, split_order


def _gelu_tanh(x: jax.Array) -> jax.Array:
    """Uses a sigmoid, since the 1 + tanh of `jax.nn.gelu` loses precision for negative x."""
    return x * jax.nn.sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x))


ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": _gelu_tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": lambda x: jnp.maximum(x, 0),
    "sigmoid": jax.nn.sigmoid,
    "relu2": lambda x: jnp.square(jnp.maximum(x, 0)),
    "clamped_swiglu": lambda x: jnp.minimum(x, 7) * jax.nn.sigmoid(1.702 * jnp.minimum(x, 7)),
}


@dataclass(frozen=True)
class XlaBackend(Defaults):
    """Sums and the arithmetic between matmuls are in float32, whatever the activations."""

    platform: str = "cpu"

    @property
    def name(self) -> str:
        return "xla"

    def describe(self) -> str:
        return f"xla ({jax.devices(self.platform)[0].device_kind})"

    def buckets(self, largest: int) -> list[int]:
        sizes = powers(2, largest)
        if self.platform != "cpu":  # up to about 128 rows, a matmul is bound by its weights
            sizes += [size * 3 // 2 for size in sizes if 128 <= size < largest * 2 / 3]
        return sorted(sizes)

    def differentiable(self) -> Backend:
        """A derived backend's own kernels have no gradient."""
        return XlaBackend(self.platform)

    def activation_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        return jnp.float32 if self.platform == "cpu" else weight_dtype

    def prepare(self, weight: Weight) -> Weight:
        return jax.tree.map(jnp.asarray, weight)

    def embed(self, table: Weight, ids: Ints, live: jax.Array) -> jax.Array:
        rows = gradients.take(self.prepare(table), ids)
        return xla_quantized.dequantize(rows, jnp.float32).astype(jnp.float32)

    def linear(
        self,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None = None,
    ) -> list[jax.Array]:
        pairs = zip(weights, biases or [None] * len(weights), strict=True)
        return [self.logits(x, w, live, b).astype(self.activation_dtype(w.dtype)) for w, b in pairs]

    def logits(
        self, x: jax.Array, weight: Weight, live: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        if isinstance(weight, QuantizedWeight):
            y = self.quantized_matmul(x.astype(self.activation_dtype(weight.dtype)), weight)
        elif len(x) == 1 and self.platform == "cpu":  # or XLA would convert the whole weight first
            y = self.matmul(jnp.concatenate([x, x]), weight)[:1]
        else:
            y = self.matmul(x, weight)
        return y if bias is None else y + bias.astype(jnp.float32)

    def matmul(self, x: jax.Array, weight: Weight) -> jax.Array:
        return xla_attention.matmul("ri,oi->ro", x.astype(weight.dtype), weight)

    def quantized_matmul(self, x: jax.Array, weight: QuantizedWeight) -> jax.Array:
        return xla_quantized.multiply(self.matmul, x, self.prepare(weight))

    def head_linear(self, x: jax.Array, weight: Weight, live: jax.Array) -> jax.Array:
        dtype = self.activation_dtype(weight.dtype)
        matrices = xla_quantized.dequantize(self.prepare(weight), dtype)
        return xla_attention.matmul("rhi,hoi->rho", x.astype(matrices.dtype), matrices).astype(
            dtype
        )

    def route(
        self, logits: jax.Array, bias: jax.Array | None, routing: Routing, live: jax.Array
    ) -> Choices:
        return xla_routing.route(jnp.asarray(logits), bias, routing, self.top_k)

    def experts(
        self,
        x: jax.Array,
        choices: Choices,
        stacks: Sequence[Stack],
        kind: Activation,
        live: jax.Array,
    ) -> jax.Array:
        *inputs, down = (Stack(*map(self.prepare, stack)) for stack in stacks)
        layout = xla_experts.ExpertTiles.make(choices, down.weight.shape[0], live, self.cumsum_rows)

        def project(tiles: jax.Array, stack: Stack) -> jax.Array:
            weight, orders = split_order(stack.weight)
            if orders is not None:
                tiles = layout.reorder(tiles, orders)
            y = self.expert_linear(tiles, weight, layout)
            if stack.biases is None:
                return y
            return (y + self.embed(stack.biases, layout.owners, live)[:, None]).astype(y.dtype)

        tiles = jnp.asarray(x)[layout.sources]
        if len(inputs) == 1:
            inner = self.activate(kind, project(tiles, inputs[0]), None, layout.used)
        elif all(s.biases is None and not is_reordered(s.weight) for s in inputs):
            inner = self.expert_gated_linear(tiles, [s.weight for s in inputs], layout, kind)
        else:
            gates, ups = (project(tiles, stack) for stack in inputs)
            inner = self.activate(kind, gates, ups, layout.used)
        return layout.mix(project(inner, down))

    def cumsum_rows(self, flags: jax.Array) -> jax.Array:
        return jnp.cumsum(flags, axis=0, dtype=jnp.int32)

    def expert_linear(
        self, tiles: jax.Array, weight: Weight, layout: xla_experts.ExpertTiles
    ) -> jax.Array:
        """Multiplies each of the tiles [count, rows, in_features] by its expert's matrix."""
        dtype = self.activation_dtype(weight.dtype)
        tiles = tiles.astype(dtype if isinstance(weight, QuantizedWeight) else weight.dtype)
        return xla_experts.multiply(tiles, weight, layout.owners, layout.used).astype(dtype)

    def expert_gated_linear(
        self,
        tiles: jax.Array,
        weights: Sequence[Weight],
        layout: xla_experts.ExpertTiles,
        kind: Activation,
    ) -> jax.Array:
        gates, ups = (self.expert_linear(tiles, weight, layout) for weight in weights)
        return self.activate(kind, gates, ups, layout.used)

    def norm(
        self, x: jax.Array, gain: jax.Array, bias: jax.Array | None, eps: float, live: jax.Array
    ) -> jax.Array:
        wide = x.astype(jnp.float32).reshape(-1, len(gain))
        if bias is not None:
            wide -= wide.mean(axis=-1, keepdims=True)
        scale = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
        wide = wide * scale * gain.astype(jnp.float32)
        if bias is not None:
            wide += bias.astype(jnp.float32)
        return wide.astype(x.dtype).reshape(x.shape)

    def apply_rope(
        self, queries: jax.Array, keys: jax.Array, cos: jax.Array, sin: jax.Array, live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def turn(x: jax.Array) -> jax.Array:
            a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
            c, s = cos[:, None], sin[:, None]
            return jnp.concatenate([a * c - b * s, b * c + a * s, rest], axis=-1).astype(x.dtype)

        half = cos.shape[1]
        if self.platform == "cpu":
            # XLA would compute each cosine again for every head, unless it comes from a matmul.
            identity = jnp.eye(half, dtype=cos.dtype)
            cos, sin = (xla_attention.matmul("ri,io->ro", x, identity) for x in (cos, sin))
        return turn(queries), turn(keys)

    def activate(
        self, kind: Activation, x: jax.Array, up: jax.Array | None, live: jax.Array
    ) -> jax.Array:
        wide = ACTIVATIONS[kind](x.astype(jnp.float32))
        if up is None:
            return wide.astype(x.dtype)
        up = up.astype(jnp.float32)
        return (wide * (up.clip(-7, 7) + 1 if kind == "clamped_swiglu" else up)).astype(x.dtype)

    def soft_cap(self, x: jax.Array, cap: float, live: jax.Array) -> jax.Array:
        return cap * jnp.tanh(x / cap)

    def add(self, x: jax.Array, y: jax.Array, live: jax.Array) -> jax.Array:
        return x + y

    def block_layout(self, spec: BlockSpec) -> jax.ShapeDtypeStruct:
        layout = xla_attention.block_layout(spec)
        if self.platform == "cpu" and layout.dtype == jnp.bfloat16:
            # XLA:CPU converts a whole array to scatter one bfloat16 into it, so it is kept as bits.
            return jax.ShapeDtypeStruct(layout.shape, jnp.uint16)
        return layout

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return _untouched(shape, dtype) if self.platform == "cpu" else jnp.zeros(shape, dtype)

    def reshape_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        keys: jax.Array,
        values: jax.Array | None,
        slots: Ints,
        live: jax.Array,
    ) -> jax.Array:
        block, offset = jnp.divmod(slots, blocks.shape[1])
        return blocks.at[block, offset].set(self.to_slots(keys, values, dtype).view(blocks.dtype))

    def to_slots(self, keys: jax.Array, values: jax.Array | None, dtype: DTypeLike) -> jax.Array:
        """A latent vector's two halves are stored as if they were a key and its value."""
        if values is None:
            keys, values = jnp.split(keys, 2, axis=-1)
        return self.encode(keys, values, dtype)

    def encode(self, keys: jax.Array, values: jax.Array, dtype: DTypeLike) -> jax.Array:
        return xla_attention.encode(keys, values, dtype)

    def copy_blocks(self, blocks: jax.Array, sources: Ints, targets: Ints) -> jax.Array:
        return blocks.at[targets].set(blocks[sources])

    def paged_attention(
        self,
        queries: jax.Array,
        blocks: jax.Array,
        dtype: DTypeLike,
        batch: Batch,
        params: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> jax.Array:
        batch, key_range = jax.tree.map(jnp.asarray, (batch, key_range or KeyRange()))
        params = params.map_arrays(jnp.asarray)
        return xla_attention.attend(queries, blocks, dtype, batch, params, key_range)

    causal_conv = staticmethod(xla_recurrent.causal_conv)
    gated_delta_rule = staticmethod(xla_recurrent.update_states)
    selective_scan = staticmethod(xla_recurrent.update_states)
    sample = staticmethod(xla_sampling.sample)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _untouched(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Allocates an array without writing it. Zeroing would make the system back every page."""
    try:
        from jax.experimental.buffer_callback import buffer_callback
    except ImportError:  # an old jax, as Apple's plugin needs
        return jnp.zeros(shape, dtype)
    array: jax.Array = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(shape, dtype))()
    return array
