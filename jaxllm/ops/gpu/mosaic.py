"""The operations that have a Mosaic kernel, and the `xla` backend's where none fits."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints, StateSlots
from jaxllm.ops.backend import (
    Activation,
    AttentionParams,
    AttentionShape,
    DeltaInputs,
    KeyRange,
    ScanInputs,
    Weight,
)
from jaxllm.ops.gpu.dialect import Dialect, unsupported_heads
from jaxllm.ops.xla import lora
from jaxllm.ops.xla.backend import ACTIVATIONS
from jaxllm.ops.xla.experts import ExpertTiles, head_linear
from jaxllm.pallas_kernels import slots as slot_layouts
from jaxllm.pallas_kernels.mosaic import attention, matmul, recurrent, rowwise, sample, tuning
from jaxllm.pallas_kernels.mosaic.keys import Cache
from jaxllm.pallas_kernels.mosaic.launch import Target
from jaxllm.pallas_kernels.mosaic.schedule import Sequences
from jaxllm.pallas_kernels.mosaic.weights import Reader, reader_type
from jaxllm.quantized import format_of

Array = jax.Array
Biases = Sequence[Array | None] | None
GATES = {kind: ACTIVATIONS[kind] for kind in ("silu", "gelu_tanh", "relu")}  # that it has maths for


@dataclass(frozen=True, kw_only=True)
class MosaicOps(Dialect):
    @property
    def target(self) -> Target:
        return Target(self.gpu, self.interpret, self.multiplies_float8)

    def lacks(self, operation: str, shape: AttentionShape | None) -> str | None:
        if operation == "routing" or (operation == "float8" and not self.target.is_hopper):
            return "it has no such kernel"
        if (reason := super().lacks(operation, shape)) or operation != "attention" or not shape:
            return reason
        spec, types = shape.block, (jnp.dtype(shape.block.dtype), jnp.dtype(shape.weight_dtype))
        cache = Cache(
            spec.block_size, spec.kv_heads, spec.head_dim, *types, shape.params.latent_dim
        )
        if tuning.choose_attention(self.target, cache.by_values()[0]) is None:
            return (
                f"{cache.matmul_dtype} heads of {spec.head_dim} overflow this GPU's shared memory"
            )
        return None

    def linear(
        self, x: Array, weights: Sequence[Weight], live: Array, biases: Biases = None
    ) -> list[Array]:
        """Each run of weights that are read alike is one launch."""
        pairs, results = zip(weights, biases or [None] * len(weights), strict=True), []
        for _, run in itertools.groupby(pairs, lambda pair: self._kind(pair[0])):
            own, own_biases = zip(*run, strict=True)
            if self._covers(own[0]):
                results += self._multiply(x, own, own_biases, live, own[0].dtype)
            else:
                results += super().linear(x, own, live, own_biases)
        return results

    def gated_linear(
        self, x: Array, weights: Sequence[Weight], live: Array, biases: Biases, kind: Activation
    ) -> Array:
        gate, up = weights
        if kind not in GATES or self._kind(gate) != self._kind(up) or not self._covers(gate):
            return super().gated_linear(x, weights, live, biases, kind)
        return self._multiply(x, weights, biases or [None] * 2, live, gate.dtype, GATES[kind])[0]

    def logits(self, x: Array, weight: Weight, live: Array, bias: Array | None = None) -> Array:
        if not self._covers(weight):
            return super().logits(x, weight, live, bias)
        return _with_gradient(
            lambda x, weight, bias, live: self._multiply(x, [weight], [bias], live, "float32")[0],
            lambda x, weight, bias, live: Dialect.logits(self, x, weight, live, bias),
        )(x, weight, bias, live)

    def add_lora(
        self, x: Array, y: Array, down: Array, up: Array, ids: Array, live: Array
    ) -> Array:
        if not self.batch_invariant:
            return super().add_lora(x, y, down, up, ids, live)
        change = lora.joined(x, down, up, ids, lambda x, weight: self.logits(x, weight, live))
        return lora.add(y, change, ids, len(down), live)

    def head_linear(self, x: Array, weight: Weight, live: Array) -> Array:
        return head_linear(self.expert_linear, x, weight)

    def expert_linear(self, tiles: Array, weight: Weight, layout: ExpertTiles) -> Array:
        return self._multiply_experts(tiles, [weight], layout)

    def expert_gated_linear(
        self, tiles: Array, weights: Sequence[Weight], layout: ExpertTiles, kind: Activation
    ) -> Array:
        if kind not in GATES or self._kind(weights[0]) != self._kind(weights[1]):
            return super().expert_gated_linear(tiles, weights, layout, kind)
        return self._multiply_experts(tiles, weights, layout, GATES[kind])

    def norm(self, x: Array, gain: Array, bias: Array | None, eps: float, live: Array) -> Array:
        return _with_gradient(
            lambda x, gain, bias, live: self.branch_norm(x, [x], gain, bias, eps, live, x.dtype),
            lambda x, gain, bias, live: Dialect.norm(self, x, gain, bias, eps, live),
        )(x, gain, bias, live)

    def branch_norm(
        self,
        x: Array,
        terms: Sequence[Array],
        gain: Array,
        bias: Array | None,
        eps: float,
        live: Array,
        weight_dtype: DTypeLike,
    ) -> Array:
        dtype = jnp.dtype(weight_dtype)
        normed: Array = rowwise.norm(terms, gain, bias, target=self.target, eps=eps, dtype=dtype)
        return normed

    def reshape_and_cache(
        self,
        blocks: Array,
        dtype: DTypeLike,
        keys: Array,
        values: Array | None,
        slots: Ints,
        live: Array,
    ) -> Array:
        rows = self.to_slots(keys, values, dtype)
        written: Array = rowwise.reshape_and_cache(blocks, rows, slots, live, target=self.target)
        return written

    def rope_and_cache(
        self,
        blocks: Array,
        dtype: DTypeLike,
        projections: tuple[Array, Array, Array],
        angles: tuple[Array, Array],
        slots: Ints,
        live: Array,
    ) -> tuple[Array, Array]:
        if jnp.dtype(dtype).itemsize == 1:  # XLA does RoPE in the kernel that encodes the slots
            return super().rope_and_cache(blocks, dtype, projections, angles, slots, live)
        inputs = *projections, *angles, slots
        queries, blocks = rowwise.rope_and_cache(blocks, *inputs, target=self.target)
        return queries, blocks

    def copy_blocks(self, blocks: Array, sources: Ints, targets: Ints) -> Array:
        copied: Array = rowwise.copy_blocks(blocks, sources, targets, target=self.target)
        return copied

    def paged_attention(
        self,
        queries: Array,
        blocks: Array,
        dtype: DTypeLike,
        batch: Batch,
        params: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> Array:
        dtype, head_dim = jnp.dtype(dtype), queries.shape[2]
        kv_heads = slot_layouts.count_heads(blocks.shape[2], head_dim, dtype)
        cache = Cache(blocks.shape[1], kv_heads, head_dim, dtype, queries.dtype, params.latent_dim)
        tiling = tuning.choose_attention(self.target, cache.by_values()[0])
        if tiling is None or unsupported_heads(head_dim, params, queries.dtype, dtype):
            # It is a cache of the caller's own making.
            return super().paged_attention(queries, blocks, dtype, batch, params, key_range)
        attend = functools.partial(
            attention.paged_attention,
            queries,
            blocks,
            Sequences(batch.query_starts, batch.context_lens, *(key_range or KeyRange())),
            batch.block_tables,
            params.map_arrays(jnp.asarray),
            target=self.target,
            tiling=tiling,
            split=not self.batch_invariant,
        )
        return jnp.concatenate([attend(cache=part) for part in cache.by_values()], axis=2)

    def gated_delta_rule(  # type: ignore[override]
        self, inputs: DeltaInputs, states: Array, query_starts: Ints, slots: StateSlots
    ) -> tuple[Array, Array]:
        a, b, a_log, dt_bias = (x.astype(jnp.float32) for x in inputs[3:])
        decay = jnp.exp(-jnp.exp(a_log) * jax.nn.softplus(a + dt_bias))
        tokens = recurrent.Tokens(*inputs[:3], decay, jax.nn.sigmoid(b), slots.writes)
        where = query_starts, slots.reads
        outputs, states = recurrent.update_states(tokens, states, *where, target=self.target)
        return outputs, states

    def selective_scan(  # type: ignore[override]
        self, inputs: ScanInputs, states: Array, query_starts: Ints, slots: StateSlots
    ) -> tuple[Array, Array]:
        dt, a_log, dt_bias, skip = (x.astype(jnp.float32) for x in inputs[3:])
        step = jax.nn.softplus(dt + dt_bias)
        decay = jnp.exp(-jnp.exp(a_log) * step)
        tokens = recurrent.Tokens(*inputs[:3], decay, step, slots.writes, skip)
        where = query_starts, slots.reads
        outputs, states = recurrent.update_states(tokens, states, *where, target=self.target)
        return outputs, states

    def sample(
        self,
        logits: Array,
        temperature: Array,
        top_k: Array,
        top_p: Array,
        uniform: Array,
        live: Array,
        allowed: Array | None = None,
    ) -> tuple[Array, Array]:
        settings = temperature, top_k, top_p, uniform
        tokens, logprobs = sample.sample(logits, settings, live, allowed, target=self.target)
        return tokens, logprobs

    def _covers(self, weight: Weight) -> bool:
        """cuBLAS is faster with a weight that the kernel would have to load through registers."""
        return self.batch_invariant or reader_type(self.target, weight) is not Reader

    def _kind(self, weight: Weight) -> tuple[Any, ...]:
        """Weights of one kind can share a launch."""
        reader = reader_type(self.target, weight)
        return weight.dtype, format_of(weight), reader, reader.copies(weight)

    def _multiply(
        self,
        x: Array,
        weights: Sequence[Weight],
        biases: Sequence[Array | None],
        live: Array,
        dtype: DTypeLike,
        gate: Callable[[Array], Array] | None = None,
    ) -> list[Array]:
        x, split = x.astype(weights[0].dtype), not self.batch_invariant
        tiling = tuning.choose_matmul(self.target, x, weights, gated=bool(gate), split=split)
        static = {"target": self.target, "tiling": tiling, "dtype": jnp.dtype(dtype), "gate": gate}
        return list(matmul.multiply(x, weights, biases, live, **static))

    def _multiply_experts(
        self,
        tiles: Array,
        weights: Sequence[Weight],
        layout: ExpertTiles,
        gate: Callable[[Array], Array] | None = None,
    ) -> Array:
        count, height, features = tiles.shape
        x = tiles.reshape(-1, features).astype(weights[0].dtype)
        tiling = tuning.choose_matmul(self.target, x, weights, gated=bool(gate), expert_rows=height)
        static = {"target": self.target, "tiling": tiling, "dtype": x.dtype, "gate": gate}
        routes = layout.used * height, jnp.repeat(layout.owners, height // tiling.tokens)
        (y,) = matmul.multiply(x, weights, [None] * len(weights), *routes, **static)
        return jnp.reshape(y, (count, height, -1))


def _with_gradient(
    kernel: Callable[..., Array], plain: Callable[..., Array]
) -> Callable[..., Array]:
    """Gives a kernel the gradient of its version in plain JAX. A model's `lens` needs two."""
    function = jax.custom_jvp(kernel)
    function.defjvp(functools.partial(jax.jvp, plain))
    return function
