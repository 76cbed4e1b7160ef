"""Chooses the Triton kernels' tile shapes for a GPU, within its registers and shared memory."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxllm.pallas_kernels.gpu_info import GpuInfo
from jaxllm.quantized import QuantFormat


@dataclass(frozen=True)
class AttentionTiling:
    """The shape of one launch of the attention kernel. It is the same for any block size."""

    rows: int  # query rows in a tile
    keys: int  # keys that a tile reads per pass
    stages: int  # Triton's pipeline depth; the block table takes half, so 5 gives two buffers
    warps: int


@dataclass(frozen=True)
class Tuning:
    narrow: AttentionTiling  # for decodes
    wide: AttentionTiling  # for prefills
    programs_per_core: int = 2  # how finely split-K divides long contexts
    least_keys: int = 128  # no context this short is split


def matmul_dtype(queries: DTypeLike, cache: DTypeLike) -> DTypeLike:
    """The type that both of attention's matmuls read. Every 8-bit type fits in float16 exactly."""
    if jnp.float32 in (queries, cache):
        return "float32"
    return "float16" if jnp.dtype(cache).itemsize == 1 else cache


def choose(gpu: GpuInfo, head_dim: int, queries: DTypeLike, cache: DTypeLike) -> Tuning:
    """Chooses the largest tiles that compile without spills, as `make check-gpu` verifies."""
    width = pl.next_power_of_2(head_dim)
    if matmul_dtype(queries, cache) == "float32":
        if width > 128:
            return Tuning(AttentionTiling(16, 16, 1, 8), AttentionTiling(16, 16, 1, 8))
        return Tuning(AttentionTiling(16, 32, 3, 4), AttentionTiling(32, 16, 3, 8))

    # Data-centre GPUs have the shared memory for two buffers in each of two programs per core.
    stages = 5 if gpu.capability in (80, 90, 100, 103) else 3
    if width > 256:
        return Tuning(AttentionTiling(16, 16, 3, 8), AttentionTiling(32, 16, 3, 8))
    if width > 128:
        return Tuning(AttentionTiling(16, 32, stages, 4), AttentionTiling(64, 32, 3, 8))
    # Hopper's tensor cores read keys from shared memory, which leaves registers for more of them.
    wide = (
        AttentionTiling(128, 64, 3, 8)
        if width <= 64 or gpu.capability == 90
        else AttentionTiling(128, 32, 5, 8)
    )
    return Tuning(AttentionTiling(16, 64, stages, 4), wide)


@dataclass(frozen=True)
class MatmulTiling:
    """The shape of one launch of the quantized matmul."""

    columns: int  # output features of a program
    depth: int  # input features per pass
    stages: int
    warps: int


def matmul_rows(rows: int, activations: DTypeLike) -> int:
    """The height of a tile. Each tile dequantizes anew, so it is as tall as fits."""
    most = 32 if activations == jnp.float32 else 128
    return int(min(max(pl.next_power_of_2(rows), 16), most))


def choose_matmul(rows: int, format: QuantFormat, activations: DTypeLike) -> MatmulTiling:
    """Chooses the shape for tiles of `rows`."""
    planes = format.planes
    if activations == jnp.float32:
        return MatmulTiling(64, 32 if planes == (8,) else 64, 3, 4)  # or Ada spills registers
    if rows > 64:
        # With bytes for codes, a thread loads the scales of each of its rows by itself.
        return MatmulTiling(64 if planes == (8,) and format.has_zero_points else 128, 64, 3, 8)
    # A decode's pass reads a whole cache line of each row. With two planes it reads half of one,
    # or a core would have the shared memory for only one program.
    return MatmulTiling(64, 256 if planes == (4,) and rows <= 32 else 128, 3, 4)


def passes_per_split(gpu: GpuInfo, tiling: MatmulTiling, programs: int, features: int) -> int:
    """Split-K divides the input features until each core has a dozen warps, or parts get short."""
    splits = min(12 * gpu.cores // (programs * tiling.warps), features // 512)
    return int(pl.cdiv(pl.cdiv(features, tiling.depth), max(splits, 1)))
