"""Chooses the Mosaic kernels' tile shapes for a GPU, within its registers and shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.mosaic import tensor_cores
from jaxllm.pallas_kernels.mosaic.keys import KEYS, MOST_VALUES, VALUES, Cache
from jaxllm.pallas_kernels.mosaic.launch import Target
from jaxllm.pallas_kernels.mosaic.tiles import LINE_BYTES
from jaxllm.pallas_kernels.mosaic.weights import (
    SLAB,
    DirectReader,
    Float8Reader,
    QuantizedReader,
    Reader,
    reader_type,
)

RESERVED_BYTES = 3072  # of a program's shared memory, for its barriers and its reductions


@dataclass(frozen=True)
class AttentionTiling:
    """It depends on the layer alone, and never on the step."""

    consumers: int
    keys: int  # in a pass
    stages: int
    per_core: int = 1  # programs that share a core


def choose_attention(target: Target, cache: Cache) -> AttentionTiling | None:
    """Returns None if even the smallest tiles do not fit."""
    width, piece_bytes = cache.width(KEYS), 2 * tensor_cores.count_pieces(cache.matmul_dtype)
    if cache.matmul_dtype == jnp.float32 or width > MOST_VALUES:
        choices = [AttentionTiling(1, 32, 2), AttentionTiling(1, 16, 2)]
    elif target.is_hopper:
        consumers, keys = 2 if cache.is_direct else 1, 128 if width <= 128 else 64
        choices = [AttentionTiling(consumers, keys, stages) for stages in (4, 3, 2)]
    else:
        keys = 64 if width <= 64 else 32
        choices = [AttentionTiling(1, keys, stages, 2) for stages in (4, 3, 2)]
        choices.append(AttentionTiling(1, keys, 2))
    for tiling in choices:
        ring = tiling.stages * tiling.keys * (width + cache.width(VALUES))
        if (64 * tiling.consumers * width + ring) * piece_bytes <= _shared_bytes(
            target, tiling.per_core
        ):
            return tiling
    return None


@dataclass(frozen=True)
class MatmulTiling:
    tokens: int  # rows of x in a tile
    slabs: int  # how many times 64 rows of weights a consumer has
    consumers: int
    depth: int  # input features in a pass
    stages: int = 2
    per_core: int = 1  # programs that share a core
    cluster: int = 1  # programs with consecutive tiles of tokens, which copy their weights once
    splits: int = 1  # split-K: tasks that share out the input features

    def staging(self, dtype: Any) -> tuple[int, ...]:
        """The shape of the buffers through which results leave: [consumers, turns, tokens, 64]."""
        tokens = min(self.tokens, 128 // jnp.dtype(dtype).itemsize)
        return self.consumers, 2 if self.tokens > 64 else 1, tokens, SLAB


def choose_matmul(
    target: Target,
    x: Any,
    weights: Sequence[Any],
    *,
    gated: bool = False,
    split: bool = True,
    expert_rows: int | None = None,
) -> MatmulTiling:
    """`split` allows split-K. With `expert_rows`, each run of that many rows has its own expert."""
    (rows, features), reader = x.shape, reader_type(target, weights[0])
    outputs = sum(weight.shape[-2] for weight in weights)
    tokens = max(pl.next_power_of_2(expert_rows or rows), 16)
    least_slabs = 2 if gated else 1

    def tasks(tiling: MatmulTiling) -> int:
        panel = SLAB * tiling.slabs * tiling.consumers
        return int(pl.cdiv(rows, tiling.tokens) * pl.cdiv(outputs, panel))

    # A row's codes fill a line of the ring, unless they have two bits.
    depth = (
        64 if reader in (Reader, DirectReader) else 256 if weights[0].format.planes[0] == 4 else 128
    )
    if x.dtype == jnp.float32 or reader is Reader:
        choices = [MatmulTiling(16, least_slabs, 1, depth)]
    elif reader is Float8Reader:
        choices = [
            MatmulTiling(min(tokens, 128), least_slabs, 2, depth),
            MatmulTiling(min(tokens, 64), least_slabs, 1, depth, per_core=2),
            MatmulTiling(min(tokens, 32), least_slabs, 1, depth, per_core=2),
        ][2 if tokens <= 32 else 0 :]
    elif reader is QuantizedReader:
        choices = [MatmulTiling(min(tokens, 32), least_slabs, 1, depth, per_core=2)]
        if target.is_hopper:
            # With a second plane and floors, two slabs leave registers for only half the sums.
            is_crowded = gated and len(weights[0].planes) > 1 and weights[0].floors is not None
            most = 32 if is_crowded else 128 // least_slabs
            choices = [MatmulTiling(min(tokens, most), least_slabs, 2, depth)]
    elif target.is_hopper:  # the largest tiles that give nearly every core a task
        cluster = 1 if expert_rows or rows < 256 or target.interpret else 2
        choices = [
            MatmulTiling(min(tokens, 128), 2, 2, 64, cluster=cluster),
            MatmulTiling(min(tokens, 128), least_slabs, 2, 64),
            MatmulTiling(min(tokens, 128), least_slabs, 1, 64),
            MatmulTiling(min(tokens, 64), least_slabs, 1, 128),
            MatmulTiling(min(tokens, 32), least_slabs, 1, 128 // least_slabs, per_core=2),
        ][4 if tokens <= 32 else 0 :]
    else:
        choices = [
            MatmulTiling(min(tokens, 64), 2, 1, 64, per_core=2),
            MatmulTiling(min(tokens, 32), least_slabs, 1, 128 // least_slabs, per_core=2),
        ][1 if tokens <= 32 else 0 :]
    cores = target.gpu.cores
    tiling = next((one for one in choices if tasks(one) >= 0.7 * cores), choices[-1])

    if split and not expert_rows and reader is QuantizedReader:  # which is bound by arithmetic
        splits = min(tiling.per_core * cores // tasks(tiling), features // 512)
        tiling = replace(tiling, splits=max(splits, 1))
    return _with_stages(target, tiling, x.dtype, weights[0])


def _with_stages(target: Target, tiling: MatmulTiling, dtype: Any, weight: Any) -> MatmulTiling:
    """Makes the ring as long as fits."""
    reader = reader_type(target, weight)(target, tiling.depth)
    lines = tensor_cores.count_pieces(dtype) * tiling.tokens * tiling.depth // reader.line
    stage = lines * LINE_BYTES
    if reader.copies(weight):
        array, columns = reader.to_copy(weight)
        stage += tiling.consumers * tiling.slabs * SLAB * columns * array.dtype.itemsize
    staging = 4 * math.prod(tiling.staging(jnp.float32))
    stages = (_shared_bytes(target, tiling.per_core) - staging) // stage
    if stages < 2 and tiling.per_core > 1:
        return _with_stages(target, replace(tiling, per_core=1), dtype, weight)
    return replace(tiling, stages=min(stages, 12))


def _shared_bytes(target: Target, per_core: int) -> int:
    """The driver keeps 1 KiB for each program."""
    return (target.gpu.shared_bytes + 1024) // per_core - 1024 - RESERVED_BYTES
