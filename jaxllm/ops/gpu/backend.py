"""The `pallas` backend, which hands each operation to the dialect that was chosen for it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax

from jaxllm.ops.backend import Weight
from jaxllm.ops.gpu.dialect import Dialect
from jaxllm.ops.planning import powers
from jaxllm.ops.policy import ACCELERATOR, HOST, EnginePolicy
from jaxllm.quantized import QuantizedWeight

DialectName = Literal["mosaic", "triton", "xla"]
# The interpreter compiles slowly, and copies the pool in every step.
INTERPRETED = replace(HOST, token_budget=32, encoder_token_budget=32, pool_sequences=1)
LEAST_BUCKET = 16  # the narrowest tile of a matmul
HEAD_ROWS = LEAST_BUCKET, 128  # up to the second, a head is bound by reading its weights
COMPILED = replace(
    ACCELERATOR,
    head_rows=HEAD_ROWS,
    detailed_rows=HEAD_ROWS,
    compile_threads=16,
    keeps_executables=True,
)


class Kernels(NamedTuple):
    """The dialect of each operation that has kernels of our own."""

    attention: DialectName = "xla"
    cache: DialectName = "xla"  # writing slots, with RoPE or without, and copying blocks
    matmul: DialectName = "xla"
    quantized_matmul: DialectName = "xla"
    experts: DialectName = "xla"
    # Hopper's FP8 matmul, for linear layers and experts. Without it, those two dequantize FP8.
    float8: DialectName = "xla"
    routing: DialectName = "xla"
    norm: DialectName = "xla"
    recurrent: DialectName = "xla"  # the delta rule, and Mamba-2's scan
    sample: DialectName = "xla"

    def describe(self) -> str:
        by_dialect: dict[str, list[str]] = {}
        for operation, dialect in sorted(self._asdict().items(), key=lambda pair: pair[1]):
            by_dialect.setdefault(dialect, []).append(operation)
        return "; ".join(f"{dialect}: {', '.join(own)}" for dialect, own in by_dialect.items())


def _by(operation: str, method: str) -> Callable[..., Any]:
    def run(self: "PallasBackend", *arguments: Any, **named: Any) -> Any:
        return getattr(self.dialect(getattr(self.kernels, operation)), method)(*arguments, **named)

    return run


def _by_weights(method: str, is_for_experts: bool = False) -> Callable[..., Any]:
    def run(self: "PallasBackend", x: jax.Array, weights: Weight, *rest: Any, **named: Any) -> Any:
        own = weights if isinstance(weights, list | tuple) else [weights]
        formats = [weight.format for weight in own if isinstance(weight, QuantizedWeight)]
        operation = "experts" if is_for_experts else "quantized_matmul" if formats else "matmul"
        if self.kernels.float8 != "xla" and any(format.is_float8 for format in formats):
            operation = "float8"
        return _by(operation, method)(self, x, weights, *rest, **named)

    return run


@dataclass(frozen=True, kw_only=True)
class PallasBackend(Dialect):
    kernels: Kernels

    paged_attention = _by("attention", "paged_attention")
    reshape_and_cache = _by("cache", "reshape_and_cache")
    rope_and_cache = _by("cache", "rope_and_cache")
    copy_blocks = _by("cache", "copy_blocks")
    linear = _by_weights("linear")
    gated_linear = _by_weights("gated_linear")
    logits = _by_weights("logits")
    output_linear = logits  # rounding these results would add a seventh to a logprob's error
    add_lora = _by("matmul", "add_lora")
    head_linear = _by_weights("head_linear", is_for_experts=True)
    route = _by("routing", "route")
    expert_linear = _by_weights("expert_linear", is_for_experts=True)
    expert_gated_linear = _by_weights("expert_gated_linear", is_for_experts=True)
    norm = _by("norm", "norm")
    branch_norm = _by("norm", "branch_norm")
    gated_delta_rule = _by("recurrent", "gated_delta_rule")
    selective_scan = _by("recurrent", "selective_scan")
    sample = _by("sample", "sample")

    def dialect(self, name: DialectName) -> Dialect:
        kind = _dialect_type(name)
        return kind(
            self.platform,
            gpu=self.gpu,
            batch_invariant=self.batch_invariant,
            multiplies_float8=self.kernels.float8 == name == "mosaic",
        )

    @property
    def name(self) -> str:
        return "pallas-interpret" if self.interpret else "pallas"

    @property
    def policy(self) -> EnginePolicy:
        if self.interpret:
            return INTERPRETED
        # Mosaic's matmul skips tiles of padding, and up to one tile is bound by the head's weights.
        is_cheap = self.kernels.matmul == self.kernels.sample == "mosaic"
        policy = replace(COMPILED, towers_attend_densely=self.kernels.attention != "mosaic")
        return replace(policy, head_rows=(LEAST_BUCKET,)) if is_cheap else policy

    def describe(self) -> str:
        device = jax.devices(self.platform)[0].device_kind
        invariance = ", batch-invariant" if self.batch_invariant else ""
        return f"{self.name} ({device}{invariance}; {self.kernels.describe()})"

    def buckets(self, largest: int) -> list[int]:
        if self.interpret:  # such a program takes far longer to compile than to run
            return powers(32, largest)
        # Mosaic's matmul skips tiles of padding, and any is bound by its weights at 64 rows.
        sizes = powers(2, largest) if self.kernels.matmul == "mosaic" else super().buckets(largest)
        return sorted({size for size in sizes if size == LEAST_BUCKET or size >= 64} | {largest})

    def compiler_options(self) -> dict[str, Any] | None:
        options = super().compiler_options()
        return options and options | {
            # XLA leaves matmuls to cuBLAS. Making and tuning its own would be much of a start.
            "xla_gpu_enable_triton_gemm": False,
            # Or it would join the weights of Q, K and V into a new matrix in every step.
            "xla_gpu_dot_merger_threshold_mb": 0,
        }


@functools.cache
def _dialect_type(name: DialectName) -> type[Dialect]:
    """A dialect is imported only when it is needed, since not every jax can import Mosaic's."""
    if name == "mosaic":
        from jaxllm.ops.gpu.mosaic import MosaicOps

        return MosaicOps
    if name == "triton":
        from jaxllm.ops.gpu.triton import TritonOps

        return TritonOps
    return Dialect
