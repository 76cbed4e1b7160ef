"""Sizes the cache and the context from the free memory and the model's real shapes."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxllm import host
from jaxllm.cache import Specs, bytes_per_block
from jaxllm.checkpoint.preparing import prepare
from jaxllm.distributed.mesh import ShardedWeight
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.weight_specs import choose_weight_specs, describe_weight_specs, num_bytes
from jaxllm.ops.backend import StateSpec
from jaxllm.options import EngineOptions
from jaxllm.runner.device import Device
from jaxllm.runner.passes import Passes
from jaxllm.runner.programs import Programs, Sizes
from jaxllm.spec_decode.ngram import Drafting

log = logging.getLogger(__name__)

# On a CPU the pool shares RAM with everything else and takes it only when written, so prefixes
# that nobody is using may keep no more than this share of it.
IDLE_SHARE = 0.1
# What the compiler, its programs and the server add to the process after the plan is made.
RUNTIME_BYTES = 300 * 10**6
# On an accelerator: libraries' workspaces, and the gaps that the allocator leaves.
SLACK_BYTES = 256 * 10**6
# A pool that is allocated at once in unified memory leaves the rest to other programs.
UNIFIED_SHARE = 0.25
# A pool that a step copies exists three times, with two steps in flight. It starts at no more than
# this share of the weights' size, and no less than this many tokens.
COPIES, FIRST_SHARE, FIRST_TOKENS = 3, 1 / 16, 1024
DRAFTED = 8


@dataclass(frozen=True)
class Plan(Sizes):
    """The engine's sizes, with every default resolved."""

    max_idle_blocks: int
    first_blocks: int  # how many of the blocks the device has at first
    num_params: int
    weight_bytes: int
    block_bytes: int


def plan_memory(
    model: Decoder,
    options: EngineOptions,
    device: Device,
    forms: Params | None = None,
    adapters: Params | None = None,
    least: Callable[[int], int] = int,
) -> Plan:
    """Call it before the weights are loaded. By default they have the forms that `options` give.

    `adapters` has the shapes of their stacks. On a mesh, bytes are each device's, and `least`
    gives the smallest of all processes' numbers.
    """
    forms = forms or choose_weight_specs(model, options.quantization)
    shapes, dtype, traits = model.param_shapes(), model.dtype, model.backend.traits
    block_size, usable = options.block_size, device.usable_bytes
    # The interpreter compiles slowly, and copies the pool in every step.
    interpreted = model.backend.name == "pallas-interpret"
    # An encoder takes a whole prompt in one step.
    small = (device.is_cpu or traits.shares_memory) and model.config.marker is None
    budget = options.max_num_batched_tokens or (32 if interpreted else 512 if small else 2048)
    seqs = min(options.max_num_seqs, budget)
    specs = model.block_specs(block_size, jnp.dtype(options.cache_dtype(dtype)))
    drafting = _drafting(model, specs, options.speculative_tokens, device.is_cpu)
    block_bytes = bytes_per_block(model.backend, specs)
    num_params = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    shared = jax.eval_shape(model.share, {"params": forms, "adapters": adapters or {}})
    weight_bytes, adapter_bytes = (_own_bytes(shared.get(k, {})) for k in ("params", "adapters"))

    swap_bytes, free = int(options.swap_space * 2**30), host.available_memory()
    if swap_bytes > free:
        raise JaxllmError(
            f"--swap-space is {options.swap_space:g} GiB, and the host has {free / 2**30:.1f} free"
        )
    swap_bytes //= len(model.mesh.local_devices) if model.mesh else 1
    in_ram, fixed = device.is_cpu or traits.shares_memory, weight_bytes + adapter_bytes
    context = min(options.max_model_len or 2**31, model.config.context_length)
    bound = _step_bytes(shapes, model.config.vocab_size, budget, seqs)
    if not traits.branches:
        passes = Passes(model.config, block_size, context, seqs, budget, seqs * context)
        bound += passes.attention_bytes() + _gathered_experts(shapes) * jnp.dtype(dtype).itemsize
    if in_ram:
        fixed += swap_bytes + bound + RUNTIME_BYTES
    elif fixed < usable:  # or there is no need to compile
        params = jax.eval_shape(functools.partial(prepare, model), forms)
        least_pool = Sizes(specs, 1, context, seqs, budget, drafting=drafting)
        programs = Programs(model, params, least_pool, adapters)
        fixed += (programs.working_bytes() or bound) + SLACK_BYTES
    fitting = least((usable - fixed) // (block_bytes * (1 if traits.in_place else COPIES)) - 1)
    if fitting < 1:
        extra = f" with {gigabytes(adapter_bytes)} of adapters" if adapters else ""
        extra += " on each device" if model.mesh else ""
        raise JaxllmError(
            f"the model needs {gigabytes(fixed)} in {describe_weight_specs(forms)}{extra} before "
            f"any cache, and {gigabytes(usable)} is available at --gpu-memory-utilization "
            f"{options.gpu_memory_utilization}; free some, or use a smaller model, --dtype, "
            "--quantization or --tensor-parallel-size"
        )
    if options.num_blocks and options.num_blocks > fitting:
        raise JaxllmError(
            f"--num-blocks {options.num_blocks:,} needs "
            f"{gigabytes(options.num_blocks * block_bytes)}; there is room for {fitting:,} blocks"
        )

    steady = _rounded(fitting) if in_ram else fitting
    capacity = (options.num_blocks or (fitting if options.max_model_len else steady)) * block_size
    max_model_len = _context(options.max_model_len, model.config.context_length, capacity)
    per_sequence = -(-max_model_len // block_size)
    useful = per_sequence * (1 if interpreted else seqs)
    if traits.shares_memory and traits.in_place:
        steady = int(steady * UNIFIED_SHARE)
    num_blocks = options.num_blocks or min(max(steady, per_sequence), useful)
    max_idle = num_blocks
    if device.is_cpu and not options.num_blocks:
        max_idle = max(int(usable * IDLE_SHARE) // block_bytes, per_sequence)
    first = num_blocks
    if not traits.in_place:
        share = int(weight_bytes * FIRST_SHARE) // block_bytes or 1
        first = min(max(1 << share.bit_length() - 1, -(-FIRST_TOKENS // block_size)), num_blocks)
    sizes = specs, num_blocks, max_model_len, seqs, budget, max_idle, first, num_params
    swapped = swap_bytes // block_bytes
    return Plan(*sizes, weight_bytes, block_bytes, num_swap_blocks=swapped, drafting=drafting)


def gigabytes(count: int) -> str:
    return f"{count / 1e9:,.2f} GB"


def _drafting(model: Decoder, specs: Specs, wanted: int | None, is_cpu: bool) -> Drafting:
    """By default, only where a step's size changes no bit of its results."""
    if any(isinstance(spec, StateSpec) and spec.per_block for spec in specs):
        if wanted:
            log.warning("--speculative-tokens is off: this model's state cannot be wound back")
        return Drafting()
    if wanted is None:
        wanted = DRAFTED if model.backend.traits.same_bits else 0
    return Drafting(wanted, cheap_tokens=16 if is_cpu else 128)


def _own_bytes(tree: Params) -> int:
    """One device's."""
    return sum(
        num_bytes(x) // (x.count if isinstance(x, ShardedWeight) and x.dim is not None else 1)
        for x in flatten_dict(tree).values()
    )


def _rounded(blocks: int) -> int:
    """Free RAM differs at every start, and a pool of a new size would miss the compile cache."""
    dropped_bits = max(blocks.bit_length() - 3, 0)
    return blocks >> dropped_bits << dropped_bits


def _step_bytes(shapes: Params, vocab: int, tokens: int, rows: int) -> int:
    """A generous bound on a step's float32 temporaries: a few activations, or a few logits."""
    sizes = {size for leaf in jax.tree.leaves(shapes) for size in leaf.shape}
    widest = max(sizes - {vocab}, default=vocab)
    return 4 * max(8 * tokens * widest, 4 * rows * vocab)


def _gathered_experts(shapes: Params) -> int:
    """Without a loop, each tile gets a copy of its expert: about twice a layer's three stacks."""
    return 6 * max((leaf.size for leaf in jax.tree.leaves(shapes) if leaf.ndim == 3), default=0)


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
