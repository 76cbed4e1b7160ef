"""A dialect is one language's set of GPU kernels. This one has none, so XLA does all its work."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.ops.backend import AttentionParams, AttentionShape, BlockSpec, Weight
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla import attention as xla_attention
from jaxllm.pallas_kernels.gpu_info import GpuInfo

WIDEST_HEAD, WIDEST_16_BIT_HEAD = 256, 512


def unsupported_heads(
    head_dim: int, params: AttentionParams, queries: DTypeLike, cache: DTypeLike
) -> str | None:
    """Why neither dialect's attention takes such heads, with these types, if that is so."""
    sizes, width = {jnp.dtype(x).itemsize for x in (queries, cache)}, params.latent_dim or head_dim
    if params.latent_dim and 1 in sizes:
        return "it takes no latent cache of 8 bits"
    widest = WIDEST_16_BIT_HEAD if sizes == {2} else WIDEST_HEAD
    return (
        f"with these types it takes heads of up to {widest}, not {width}"
        if width > widest
        else None
    )


@dataclass(frozen=True, kw_only=True)
class Dialect(XlaBackend):
    """On the platform "cpu" the kernels are interpreted, as if for `gpu`."""

    gpu: GpuInfo
    batch_invariant: bool = False
    multiplies_float8: bool = False  # whether FP8 weights go to the tensor cores as they are

    @property
    def interpret(self) -> bool:
        return self.platform == "cpu"

    def lacks(self, operation: str, shape: AttentionShape | None) -> str | None:
        """Why there is no kernel for one of the fields of `Kernels`, if there is none."""
        if self.gpu.capability < 80:
            return f"it needs compute capability 8.0, and this GPU has {self.gpu.capability / 10}"
        if operation == "attention" and shape:
            block = shape.block
            return unsupported_heads(block.head_dim, shape.params, shape.weight_dtype, block.dtype)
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
