"""The `cpu` backend: every operation is one of the C++ kernels."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm import host
from jaxllm.batch import Batch, Ints
from jaxllm.cpu_kernels import calls, library, packing
from jaxllm.errors import JaxllmError
from jaxllm.ops.backend import AttentionParams, BlockSpec, KeyRange, Routing, Traits, Weight, powers
from jaxllm.ops.xla.defaults import Defaults
from jaxllm.quantized import QuantizedWeight


@dataclass(frozen=True)
class CpuBackend(Defaults):
    """A step is one chain of kernel calls, so XLA's own threads never compete with theirs."""

    name = "cpu"
    platform = "cpu"

    @classmethod
    @functools.cache
    def load(cls) -> Self:
        """Registers the kernels with JAX and starts their threads."""
        kernels = library.load()
        threads = os.environ.get("JAXLLM_NUM_THREADS") or str(host.available_cores())
        if not threads.isdecimal() or int(threads) < 1:
            raise JaxllmError(f"JAXLLM_NUM_THREADS is {threads!r}; it must be a positive number")
        isa = os.environ.get("JAXLLM_CPU_ISA") or kernels.isas[0]
        if isa not in kernels.isas:
            choices = ", ".join(kernels.isas)
            raise JaxllmError(f"JAXLLM_CPU_ISA is {isa!r}; this processor runs {choices}")
        kernels.configure(isa, int(threads))
        return cls()

    @property
    def traits(self) -> Traits:
        return Traits(
            cheap_branches=True,
            same_bits=True,
            skips_padding=True,
            repacks=True,
            warms_up=False,
            rounds_attention=library.load().isa == "avx512_bf16",
        )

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

    def embed(self, table: Weight, ids: Ints, live: jax.Array) -> jax.Array:
        return calls.embed(self.prepare(table), ids, live)

    def linear(
        self,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None = None,
    ) -> list[jax.Array]:
        biases = list(map(self.prepare, biases or [None] * len(weights)))
        return calls.linear(x, list(map(self.prepare, weights)), biases, live)

    def logits(
        self, x: jax.Array, weight: Weight, live: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        return self.linear(x, [weight], live, [bias])[0]

    def experts(
        self,
        x: jax.Array,
        logits: jax.Array,
        weights: Sequence[Weight],
        routing: Routing,
        live: jax.Array,
    ) -> jax.Array:
        return calls.experts(x, logits, list(map(self.prepare, weights)), live, **vars(routing))

    def norm(
        self, x: jax.Array, gain: jax.Array, bias: jax.Array | None, eps: float, live: jax.Array
    ) -> jax.Array:
        return calls.norm(x, self.prepare(gain), self.prepare(bias), eps, live)

    def block_layout(self, spec: BlockSpec) -> jax.ShapeDtypeStruct:
        shape = calls.block_shape(spec.block_size, spec.kv_heads, spec.head_dim, spec.dtype)
        return jax.ShapeDtypeStruct(shape, spec.dtype)

    def reshape_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        keys: jax.Array,
        values: jax.Array,
        slots: Ints,
        live: jax.Array,
    ) -> jax.Array:
        return calls.reshape_and_cache(blocks, keys, values, slots, live)

    def paged_attention(
        self,
        queries: jax.Array,
        blocks: jax.Array,
        dtype: DTypeLike,
        batch: Batch,
        scoring: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> jax.Array:
        tables = batch.query_starts, batch.context_lens, batch.block_tables
        settings = vars(scoring) | (key_range or KeyRange())._asdict()
        return calls.paged_attention(queries, blocks, *tables, **settings)

    add_lora = staticmethod(calls.add_lora)
    apply_rope = staticmethod(calls.apply_rope)
    activate = staticmethod(calls.activate)
    soft_cap = staticmethod(calls.soft_cap)
    add = staticmethod(calls.add)
    allocate = staticmethod(calls.allocate)
    copy_blocks = staticmethod(calls.copy_blocks)
    adjust = staticmethod(calls.adjust)
    sample = staticmethod(calls.sample)
