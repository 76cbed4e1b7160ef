"""The `cpu` backend: every operation is one of the C++ kernels.

It has batch invariance: each sum is added in an order that does not depend on the batch, the chunk
or the number of threads, so a sequence gets the same bits under any load.
"""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxllm import host
from jaxllm.batch import Batch, Ints, StateSlots
from jaxllm.cpu_kernels import calls, library, packing
from jaxllm.errors import JaxllmError
from jaxllm.ops.backend import (
    Activation,
    AttentionParams,
    Backend,
    BlockSpec,
    Choices,
    DeltaInputs,
    KeyRange,
    Routing,
    ScanInputs,
    Stack,
    Weight,
)
from jaxllm.ops.cpu.fusion import Origins
from jaxllm.ops.planning import powers
from jaxllm.ops.policy import HOST, EnginePolicy
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla.defaults import Defaults
from jaxllm.quantized import QuantizedWeight

log = logging.getLogger(__name__)

# In the self-check, rounding to bfloat16 explains up to about a third of this.
TOLERANCE = 0.01
# The kernels have batch invariance and skip padding, and a branch costs a CPU nothing. Steps of up
# to 64 tokens are mostly decodes, whose tokens are all read.
POLICY = replace(
    HOST,
    towers_attend_densely=False,
    draft_tokens=8,
    draft_quantization="int8",
    # Arithmetic grows with the cores, and bandwidth hardly does. Two shared cores have time for 3.
    free_tokens=min(max(3 * host.available_cores() // 2, 3), HOST.cheap_tokens),
    heads=("adjusting",),
    skip_unread_above=64,
    keeps_executables=jax.__version_info__ >= (0, 10),  # jax-metal's cannot load them
)

# A branch's norm is fused into the projections that read it, a lone projection into its activation,
# and the branch's last one into the residual.
NORMS = Origins[tuple[jax.Array, calls.Norm]]()
PROJECTIONS = Origins[tuple[jax.Array, Sequence[Weight], Sequence[jax.Array | None] | None]]()
OUTPUTS = Origins[tuple[jax.Array, Weight, jax.Array | None]]()


@dataclass(frozen=True)
class CpuBackend(Defaults):
    """A step is one chain of kernel calls, so XLA's own threads never compete with theirs."""

    name = "cpu"
    platform = "cpu"
    batch_invariant = True

    @classmethod
    @functools.cache
    def load(cls) -> Self:
        """Registers the kernels with JAX, and chooses the best build that passes its self-check."""
        kernels = library.load()
        threads = os.environ.get("JAXLLM_NUM_THREADS") or str(host.available_cores())
        if not threads.isdecimal() or int(threads) < 1:
            raise JaxllmError(f"JAXLLM_NUM_THREADS is {threads!r}; it must be a positive number")
        isa = os.environ.get("JAXLLM_CPU_ISA") or kernels.isas[0]
        if isa not in kernels.isas:
            choices = ", ".join(kernels.isas)
            raise JaxllmError(f"JAXLLM_CPU_ISA is {isa!r}; this processor runs {choices}")
        if len(nodes := host.numa_nodes()) > 1:
            kernels.use_numa_nodes(nodes)
        for candidate in kernels.isas[kernels.isas.index(isa) :]:
            kernels.configure(candidate, int(threads))
            errors = kernels.self_check()
            worst = max(errors, key=errors.__getitem__)
            if errors[worst] <= TOLERANCE:
                return cls()
            reason = f"in its self-check, {worst} was off by {errors[worst]:.2g}"
            log.warning("Not using the instruction set %s: %s", candidate, reason)
        raise library.KernelsUnavailableError("the C++ kernels failed their self-check")

    @property
    def policy(self) -> EnginePolicy:
        return POLICY

    def warm_up(self, run_programs: Callable[[], None]) -> None:
        """A program's first run is as fast as the rest."""

    def differentiable(self) -> Backend:
        return XlaBackend()

    def wide_range_dtype(self) -> str:
        return "float16"  # the activations are float32, whatever the weights' type

    def attention_dtype(self, weight_dtype: DTypeLike, cache_dtype: DTypeLike) -> DTypeLike:
        rounds = library.load().isa in library.BFLOAT16_ATTENTION_ISAS
        return "bfloat16" if rounds and cache_dtype == jnp.bfloat16 else "float32"

    def describe(self) -> str:
        kernels = library.load()
        return f"cpu ({kernels.isa}, {kernels.num_threads} threads)"

    def buckets(self, largest: int) -> list[int]:
        return powers(4, largest)  # the kernels skip padding

    def activation_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        return "float32"

    def prepare(self, weight: Weight) -> Weight:
        if weight is None or isinstance(weight, packing.PackedWeight):
            return weight
        if isinstance(weight, QuantizedWeight):
            return packing.pack_quantized(weight)
        return packing.pack(weight) if weight.ndim > 1 else jnp.asarray(weight, jnp.float32)

    def host_packer(self, zeros: Callable[..., Any]) -> Callable[[Weight], Weight]:
        def pack(weight: Weight) -> Weight:
            is_matrix = isinstance(weight, np.ndarray) and weight.ndim > 1
            packs = is_matrix and weight.dtype in packing.DTYPES
            return packing.pack_into(weight, zeros) if packs else weight

        return pack

    def can_read(self, weight: Weight) -> bool:
        return True

    def embed(self, table: Weight, ids: Ints, live: jax.Array) -> jax.Array:
        return calls.embed(self.prepare(table), ids, live)

    def linear(
        self,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None = None,
    ) -> list[jax.Array]:
        source, norm = NORMS.of(x, live) or (x, calls.NO_NORM)
        results = calls.linear(source, *self._prepared(source, weights, biases), live, norm)
        if len(results) == 1:
            PROJECTIONS.note(results[0], (x, weights, biases), live)
        return results

    def activate(
        self, kind: Activation, x: jax.Array, up: jax.Array | None, live: jax.Array
    ) -> jax.Array:
        if up is None and (inputs := PROJECTIONS.of(x, live)):
            source, weights, biases = inputs
            return self.gated_linear(source, weights, live, biases, kind)
        return calls.activate(kind, x, up, live)

    def gated_linear(
        self,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None,
        kind: Activation,
    ) -> jax.Array:
        x, norm = NORMS.of(x, live) or (x, calls.NO_NORM)
        return calls.gated_linear(x, *self._prepared(x, weights, biases), live, kind, norm)

    def output_linear(
        self, x: jax.Array, weight: Weight, live: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        (weight,), (bias,) = self._prepared(x, [weight], [bias])
        return OUTPUTS.note(self.logits(x, weight, live, bias), (x, weight, bias), live)

    def add(self, x: jax.Array, y: jax.Array, live: jax.Array) -> jax.Array:
        inputs = OUTPUTS.of(y, live)
        return calls.add_linear(x, *inputs, live) if inputs else calls.add(x, y, live)

    def logits(
        self, x: jax.Array, weight: Weight, live: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        return self.linear(x, [weight], live, [bias])[0]

    def head_linear(self, x: jax.Array, weight: Weight, live: jax.Array) -> jax.Array:
        return calls.head_linear(x, self.prepare(weight), live)

    def route(
        self, logits: jax.Array, bias: jax.Array | None, routing: Routing, live: jax.Array
    ) -> Choices:
        return Choices(*calls.route(logits, self.prepare(bias), live, **vars(routing)))

    def experts(
        self,
        x: jax.Array,
        choices: Choices,
        stacks: Sequence[Stack],
        kind: Activation,
        live: jax.Array,
    ) -> jax.Array:
        prepared = [list(map(self.prepare, stack)) for stack in stacks]
        return calls.experts(x, choices, prepared, kind, live)

    def norm(
        self, x: jax.Array, gain: jax.Array, bias: jax.Array | None, eps: float, live: jax.Array
    ) -> jax.Array:
        return calls.norm(x, self.prepare(gain), self.prepare(bias), eps, live)

    def branch_norm(
        self,
        x: jax.Array,
        terms: Sequence[jax.Array],
        gain: jax.Array,
        bias: jax.Array | None,
        eps: float,
        live: jax.Array,
        weight_dtype: DTypeLike,
    ) -> jax.Array:
        norm = calls.Norm(self.prepare(gain), self.prepare(bias), eps)
        normed = self.norm(x, gain, bias, eps, live)
        return NORMS.note(normed, (x, norm), live) if len(gain) == x.shape[1] else normed

    def block_layout(self, spec: BlockSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(calls.block_shape(**vars(spec)), spec.dtype)

    def reshape_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        keys: jax.Array,
        values: jax.Array | None,
        slots: Ints,
        live: jax.Array,
    ) -> jax.Array:
        return calls.reshape_and_cache(blocks, keys, values, slots, live)

    def rope_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        projections: tuple[jax.Array, jax.Array, jax.Array],
        angles: tuple[jax.Array, jax.Array],
        slots: Ints,
        live: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        return calls.rope_and_cache(blocks, projections, angles, slots, live)

    def paged_attention(
        self,
        queries: jax.Array,
        blocks: jax.Array,
        dtype: DTypeLike,
        batch: Batch,
        params: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> jax.Array:
        tables = batch.query_starts, batch.context_lens, batch.block_tables
        settings = vars(params) | (key_range or KeyRange())._asdict()
        return calls.paged_attention(queries, blocks, *tables, **settings)

    def causal_conv(
        self,
        x: jax.Array,
        taps: jax.Array,
        bias: jax.Array | None,
        states: jax.Array,
        query_starts: Ints,
        slots: StateSlots,
        *,
        silu: bool,
    ) -> tuple[jax.Array, jax.Array]:
        bias = self.prepare(bias)
        return calls.causal_conv(x, taps, bias, states, query_starts, slots, silu=silu)

    def gated_delta_rule(
        self, inputs: DeltaInputs, states: jax.Array, query_starts: Ints, slots: StateSlots
    ) -> tuple[jax.Array, jax.Array]:
        inputs = inputs._replace(a_log=self.prepare(inputs.a_log))
        inputs = inputs._replace(dt_bias=self.prepare(inputs.dt_bias))
        return calls.gated_delta_rule(inputs, states, query_starts, slots)

    def selective_scan(
        self, inputs: ScanInputs, states: jax.Array, query_starts: Ints, slots: StateSlots
    ) -> tuple[jax.Array, jax.Array]:
        floats = [jnp.asarray(x, jnp.float32) for x in inputs]
        return calls.selective_scan(floats, states, query_starts, slots)

    def _prepared(
        self, x: jax.Array, weights: Sequence[Weight], biases: Sequence[jax.Array | None] | None
    ) -> tuple[list[Weight], list[Any]]:
        def prepare(weight: Weight) -> Weight:
            is_plain = isinstance(weight, jax.Array)
            return calls.pack_after(x, weight) if is_plain else self.prepare(weight)

        biases = biases or [None] * len(weights)
        return list(map(prepare, weights)), list(map(self.prepare, biases))

    add_lora = staticmethod(calls.add_lora)
    apply_rope = staticmethod(calls.apply_rope)
    soft_cap = staticmethod(calls.soft_cap)
    allocate = staticmethod(calls.allocate)
    copy_blocks = staticmethod(calls.copy_blocks)
    adjust = staticmethod(calls.adjust)
    sample = staticmethod(calls.sample)
