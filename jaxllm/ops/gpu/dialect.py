"""A dialect is one language's set of GPU kernels. This one has none, so XLA does all its work."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.typing import DTypeLike

from jaxllm.ops.backend import AttentionShape, BlockSpec, Weight
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla import attention as xla_attention
from jaxllm.pallas_kernels.gpu_info import GpuInfo

WIDEST_HEAD = 256


@dataclass(frozen=True, kw_only=True)
class Dialect(XlaBackend):
    """On the platform "cpu" the kernels are interpreted, as if for `gpu`."""

    gpu: GpuInfo
    batch_invariant: bool = False

    @property
    def interpret(self) -> bool:
        return self.platform == "cpu"

    def lacks(self, operation: str, shape: AttentionShape | None) -> str | None:
        """Why there is no kernel for one of the fields of `Kernels`, if there is none."""
        if self.gpu.capability < 80:
            return f"it needs compute capability 8.0, and this GPU has {self.gpu.capability / 10}"
        if operation == "attention" and shape and shape.block.head_dim > WIDEST_HEAD:
            return f"it takes heads of up to {WIDEST_HEAD}, not {shape.block.head_dim}"
        return None

    def activation_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        return weight_dtype

    def linear(
        self,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None = None,
    ) -> list[jax.Array]:
        """cuBLAS adds in float32 either way, and by rounding its own result it writes half."""
        is_plain = all(isinstance(w, jax.Array) and w.dtype.itemsize == 2 for w in weights)
        if self.interpret or not is_plain or any(bias is not None for bias in biases or ()):
            return super().linear(x, weights, live, biases)
        return [x.astype(weight.dtype) @ weight.T for weight in weights]

    def block_layout(self, spec: BlockSpec) -> jax.ShapeDtypeStruct:
        return xla_attention.block_layout(spec)
