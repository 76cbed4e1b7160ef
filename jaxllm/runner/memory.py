"""Sizes the cache and the context from the free memory and the model's real shapes."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxllm import host
from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.paged import bytes_per_block
from jaxllm.checkpoint.preparing import prepare
from jaxllm.distributed.mesh import ShardedWeight
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.weight_specs import choose_weight_specs, describe_weight_specs, num_bytes
from jaxllm.ops.policy import EnginePolicy
from jaxllm.options import EngineOptions
from jaxllm.runner.programs import Programs, Sizes, step_planner
from jaxllm.spec_decode.ngram import Drafting

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MemoryPlan(Sizes):
    """The engine's sizes, with every default resolved."""

    max_idle_blocks: int
    num_params: int
    weight_bytes: int
    block_bytes: int


def plan_memory(
    model: Decoder,
    options: EngineOptions,
    usable: int,
    forms: Params | None = None,
    adapters: Params | None = None,
    least: Callable[[int], int] = int,
) -> MemoryPlan:
    """Divides the `usable` bytes. Call it before the weights are loaded.

    `forms` are the weights' specs, by default those that `options` give, and `adapters` has the
    shapes of their stacks. On a mesh, bytes are each device's, and `least` gives the smallest of
    all processes' numbers.
    """
    forms, memory = forms or choose_weight_specs(model, options.quantization), model.backend.memory
    sizes, shapes = _step_sizes(model, options), model.param_shapes()
    block_bytes, swap_bytes = (
        sum(bytes_per_block(model.backend, sizes.block_specs)),
        _swap(model, options),
    )
    shared = jax.eval_shape(model.share, {"params": forms, "adapters": adapters or {}})
    weight_bytes, adapter_bytes = (_own_bytes(shared.get(k, {})) for k in ("params", "adapters"))

    def measure_step() -> int | None:
        if weight_bytes + adapter_bytes >= usable:  # the start will fail, so nothing is compiled
            return None
        params = jax.eval_shape(functools.partial(prepare, model), forms)
        return Programs(model, params, replace(sizes, num_blocks=1), adapters).working_bytes()

    overhead = memory.overhead_bytes(swap_bytes, _estimate_step(model, shapes, sizes), measure_step)
    fixed = weight_bytes + adapter_bytes + overhead
    fitting = least((usable - fixed) // (block_bytes * memory.pool_copies) - 1)
    if fitting < 1:
        extra = f" with {gigabytes(adapter_bytes)} of adapters" if adapters else ""
        extra += " on each device" if model.mesh else ""
        raise JaxllmError(
            f"the model needs {gigabytes(fixed)} in {describe_weight_specs(forms)}{extra} before "
            f"any cache, and {gigabytes(usable)} is available at --gpu-memory-utilization "
            f"{options.gpu_memory_utilization}; free some, or use a smaller model, --dtype, "
            "--quantization or --tensor-parallel-size"
        )

    sizes = _fit_pool(model, options, sizes, fitting, block_bytes)
    blocks = sizes.num_blocks
    evictable = max(memory.evictable_bytes(usable) // block_bytes, sizes.max_blocks)
    sizes = replace(
        sizes,
        first_blocks=memory.first_blocks(blocks, sizes.block_size, weight_bytes / block_bytes),
        num_swap_blocks=swap_bytes // block_bytes,
    )
    return MemoryPlan(
        **vars(sizes),
        max_idle_blocks=options.num_blocks or min(evictable, blocks),
        num_params=sum(leaf.size for leaf in jax.tree.leaves(shapes)),
        weight_bytes=weight_bytes,
        block_bytes=block_bytes,
    )


def gigabytes(count: int) -> str:
    return f"{count / 1e9:,.2f} GB"


def _step_sizes(model: Decoder, options: EngineOptions) -> Sizes:
    """The sizes that the engine would have if memory were no limit."""
    policy, has_encoder = model.backend.policy, model.config.marker is not None
    default_budget = policy.encoder_token_budget if has_encoder else policy.token_budget
    budget = options.max_num_batched_tokens or default_budget
    seqs = min(options.max_num_seqs, budget)
    context = min(options.max_model_len or 2**31, model.config.context_length)
    specs = model.cache_layout(options.block_size, jnp.dtype(options.cache_dtype(model.dtype)))
    return Sizes(
        block_specs=specs,
        num_blocks=seqs * -(-context // options.block_size),
        max_model_len=context,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        drafting=_drafting(policy, specs, options.speculative_tokens),
    )


def _drafting(policy: EnginePolicy, specs: CacheLayout, wanted: int | None) -> Drafting:
    if specs.recurrent_pools:
        if wanted:
            log.warning("--speculative-tokens is off: this model's state cannot be wound back")
        return Drafting()
    return Drafting(policy.draft_tokens if wanted is None else wanted, policy.cheap_tokens)


def _swap(model: Decoder, options: EngineOptions) -> int:
    """The bytes of swap space for each of this process's devices."""
    wanted, free = int(options.swap_space * 2**30), host.available_memory()
    if wanted > free:
        raise JaxllmError(
            f"--swap-space is {options.swap_space:g} GiB, and the host has {free / 2**30:.1f} free"
        )
    return wanted // (len(model.mesh.local_devices) if model.mesh else 1)


def _fit_pool(
    model: Decoder, options: EngineOptions, sizes: Sizes, fitting: int, block_bytes: int
) -> Sizes:
    """`sizes` with the pool and the context that suit the options, if `fitting` blocks fit."""
    if options.num_blocks and options.num_blocks > fitting:
        raise JaxllmError(
            f"--num-blocks {options.num_blocks:,} needs "
            f"{gigabytes(options.num_blocks * block_bytes)}; there is room for {fitting:,} blocks"
        )
    memory, policy = model.backend.memory, model.backend.policy
    available = fitting if options.max_model_len else memory.stable_blocks(fitting)
    capacity = (options.num_blocks or available) * sizes.block_size
    context = _context(options.max_model_len, model.config.context_length, capacity)
    per_sequence = -(-context // sizes.block_size)
    useful = per_sequence * int(min(sizes.max_num_seqs, policy.pool_sequences))
    default = min(max(memory.default_blocks(fitting), per_sequence), useful)
    return replace(sizes, num_blocks=options.num_blocks or default, max_model_len=context)


def _own_bytes(tree: Params) -> int:
    """How many bytes of the tree one device holds."""
    return sum(
        num_bytes(x) // (x.count if isinstance(x, ShardedWeight) and x.dim is not None else 1)
        for x in flatten_dict(tree).values()
    )


def _estimate_step(model: Decoder, shapes: Params, sizes: Sizes) -> int:
    """A generous bound on a step's temporaries: a few float32 activations, or a few logits."""
    leaves, vocab = jax.tree.leaves(shapes), model.config.vocab_size
    widest = max({size for leaf in leaves for size in leaf.shape} - {vocab}, default=vocab)
    floats = max(8 * sizes.max_num_batched_tokens * widest, 4 * sizes.max_num_seqs * vocab)
    flat = flatten_dict(shapes)
    experts = max((flat[path].size for path in model.with_role("expert")), default=0)
    expert_bytes = experts * jnp.dtype(model.dtype).itemsize
    return 4 * floats + step_planner(model, sizes).scratch_bytes(expert_bytes)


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
