"""Sizes the cache and the context from the free memory and the model's real shapes."""

import logging
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from jaxllm import host
from jaxllm.cache import bytes_per_block
from jaxllm.engine.options import EngineOptions
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.backend import BlockSpec

log = logging.getLogger(__name__)

# On a CPU the pool shares RAM with everything else and takes it only when written, so prefixes
# that nobody is using may keep no more than this share of it.
IDLE_SHARE = 0.1
# What the compiler, its programs and the server add to the process after the plan is made.
RUNTIME_BYTES = 300 * 10**6


@dataclass(frozen=True)
class Device:
    is_cpu: bool
    free_bytes: int

    @classmethod
    def measure(cls) -> Self:
        device = jax.devices()[0]
        stats = device.memory_stats() or {}
        if device.platform != "cpu" and "bytes_limit" in stats:
            return cls(False, stats["bytes_limit"] - stats.get("bytes_in_use", 0))
        return cls(device.platform == "cpu", host.available_memory())


@dataclass(frozen=True)
class Plan:
    """The engine's sizes, with every default resolved."""

    block_specs: list[BlockSpec]
    num_blocks: int  # not counting the null block
    max_idle_blocks: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    weight_bytes: int
    block_bytes: int

    @property
    def block_size(self) -> int:
        return self.block_specs[0].block_size


def plan_memory(
    model: Decoder, shapes: Params, dtype: str, options: EngineOptions, device: Device
) -> Plan:
    """Call it before the weights are loaded. `shapes` is the model's parameter tree."""
    block_size = options.block_size
    budget = options.max_num_batched_tokens or (512 if device.is_cpu else 2048)
    seqs = min(options.max_num_seqs, budget)
    kv_dtype = dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    specs = model.block_specs(block_size, jnp.dtype(kv_dtype))
    block_bytes = bytes_per_block(model.backend, specs)
    weight_bytes = sum(leaf.size for leaf in jax.tree.leaves(shapes)) * jnp.dtype(dtype).itemsize

    usable = int(device.free_bytes * options.gpu_memory_utilization)
    fixed = weight_bytes + _step_bytes(shapes, model.config.vocab_size, budget, seqs)
    fixed += RUNTIME_BYTES if device.is_cpu else 0
    fitting = (usable - fixed) // block_bytes - 1
    if fitting < 1:
        raise JaxllmError(
            f"the model needs {gigabytes(fixed)} in {dtype} before any cache, and "
            f"{gigabytes(usable)} is available ({options.gpu_memory_utilization:.0%} of the free "
            "memory); free some, or use a smaller model or --dtype"
        )
    if options.num_blocks and options.num_blocks > fitting:
        raise JaxllmError(
            f"--num-blocks {options.num_blocks:,} needs "
            f"{gigabytes(options.num_blocks * block_bytes)}; there is room for {fitting:,} blocks"
        )

    steady = _rounded(fitting) if device.is_cpu else fitting
    capacity = (options.num_blocks or (fitting if options.max_model_len else steady)) * block_size
    max_model_len = _context(options.max_model_len, model.config.context_length, capacity)
    per_sequence = -(-max_model_len // block_size)
    num_blocks = options.num_blocks or min(max(steady, per_sequence), seqs * per_sequence)
    max_idle = num_blocks
    if device.is_cpu and not options.num_blocks:
        max_idle = max(int(usable * IDLE_SHARE) // block_bytes, per_sequence)
    return Plan(specs, num_blocks, max_idle, max_model_len, seqs, budget, weight_bytes, block_bytes)


def gigabytes(count: int) -> str:
    return f"{count / 1e9:,.2f} GB"


def _rounded(blocks: int) -> int:
    """Free RAM differs at every start, and a pool of a new size would miss the compile cache."""
    dropped_bits = max(blocks.bit_length() - 3, 0)
    return blocks >> dropped_bits << dropped_bits


def _step_bytes(shapes: Params, vocab: int, tokens: int, rows: int) -> int:
    """A generous bound on a step's float32 temporaries: a few activations, or a few logits."""
    sizes = {size for leaf in jax.tree.leaves(shapes) for size in leaf.shape}
    widest = max(sizes - {vocab}, default=vocab)
    return 4 * max(8 * tokens * widest, 4 * rows * vocab)


def _context(wanted: int | None, trained: int, capacity: int) -> int:
    """One sequence must always fit in the cache, or it would be preempted for ever."""
    if wanted is None:
        if capacity < trained:
            log.warning(
                "The context is lowered from %s to %s tokens, which is what the cache holds",
                f"{trained:,}",
                f"{capacity:,}",
            )
        return min(trained, capacity)
    if wanted > trained:
        raise JaxllmError(f"--max-model-len is {wanted:,}; the model's limit is {trained:,}")
    if wanted > capacity:
        raise JaxllmError(
            f"--max-model-len is {wanted:,}, and the cache holds {capacity:,} tokens; lower it, or "
            "raise --num-blocks or --gpu-memory-utilization"
        )
    return wanted
