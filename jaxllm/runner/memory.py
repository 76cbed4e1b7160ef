"""Sizes the cache and the context from the free memory and the model's real shapes."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxllm import host
from jaxllm.cache.layout import cache_dtype
from jaxllm.cache.paged import bytes_per_block
from jaxllm.checkpoint.preparing import prepare
from jaxllm.distributed.mesh import ShardedWeight
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.weight_specs import choose_weight_specs, describe_weight_specs, num_bytes
from jaxllm.ops.memory import MemoryPolicy
from jaxllm.ops.policy import EnginePolicy
from jaxllm.options import EngineOptions
from jaxllm.runner import images
from jaxllm.runner.draft_programs import Draft
from jaxllm.runner.pooling import programs_type
from jaxllm.runner.pools import SLOTS_A_SEQUENCE, PoolPlanner
from jaxllm.runner.programs import Sizes, step_planner
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.speculation import Speculation
from jaxllm.spec_decode.model import ModelProposer
from jaxllm.spec_decode.ngram import NgramProposer
from jaxllm.spec_decode.proposer import Proposer

log = logging.getLogger(__name__)

DEFAULT_DRAFTS = 8  # with --speculative-config. Every proposer stops sooner when it is unsure.
LONGEST_POOLED = 8192  # the default context of a model that must read each text in one step


@dataclass(frozen=True, kw_only=True)
class MemoryPlan(Sizes):
    """The engine's sizes, with every default resolved."""

    max_evictable_blocks: tuple[int, ...]
    num_params: int
    weight_bytes: int
    pools: PoolPlanner

    @property
    def cache_bytes(self) -> int:
        """What the cache takes when it is full, its null blocks included."""
        return self.pools.cost([count + 1 for count in self.num_blocks])

    @property
    def cache_tokens(self) -> int:
        """How many tokens the cache holds. With windows, that is in sequences of full length."""
        blocks, least = self.num_blocks[0], self.pools.one_sequence(self.max_model_len)[0]
        in_every_layer = blocks // self.layout.groups_by_pool[0] * self.block_size
        return max(in_every_layer, blocks * self.max_model_len // least)

    def cache_manager(self, prefix_caching: bool) -> CacheManager:
        sizes = self.num_blocks, self.max_evictable_blocks, self.first_blocks
        return CacheManager(
            self.layout,
            list(map(BlockPool, *sizes)),
            swap_blocks=self.num_swap_blocks,
            prefix_caching=prefix_caching,
            small_chunk=self.pools.small_chunk,
            checkpoint_interval=self.pools.checkpoint_interval,
        )


def plan_memory(
    model: Decoder,
    options: EngineOptions,
    usable: int,
    weight_specs: Params | None = None,
    adapters: Params | None = None,
    least: Callable[[int], int] = int,
    draft: Draft | None = None,
) -> MemoryPlan:
    """Divides the `usable` bytes. Call it before the weights are loaded.

    `weight_specs` are by default those that `options` give, and `adapters` has the
    shapes of their stacks. On a mesh, bytes are each device's, and `least` gives the smallest of
    all processes' numbers. A `draft` has its weight specs.
    """
    weight_specs, memory = (
        weight_specs or choose_weight_specs(model, options.quantization),
        model.backend.memory,
    )
    sizes, shapes = _step_sizes(model, options, draft and draft.model), model.param_shapes()
    layout, swap_bytes = sizes.layout, _swap(model, options)
    block_bytes = bytes_per_block(model.backend, layout)
    drafts = min(sizes.speculation.largest_step, sizes.speculation.max_drafts * sizes.max_num_seqs)
    span = sizes.max_model_len if _pools_all(model) else images.longest_span(model)
    pools = PoolPlanner(layout, block_bytes, sizes.max_num_batched_tokens, drafts, span)
    shared = jax.eval_shape(model.share, {"params": weight_specs, "adapters": adapters or {}})
    weight_bytes, adapter_bytes = (_own_bytes(shared.get(k, {})) for k in ("params", "adapters"))
    adapter_bytes *= 2 if options.max_loras else 1  # new stacks are made beside the old
    if draft:
        weight_bytes += _own_bytes(jax.eval_shape(draft.model.share, {"params": draft.params}))

    def measure_step() -> int | None:
        if weight_bytes + adapter_bytes >= usable:  # the start will fail, so nothing is compiled
            return None
        params = jax.eval_shape(functools.partial(prepare, model), weight_specs)
        smallest = replace(sizes, num_blocks=layout.pool_sizes(1, 1))
        return programs_type(model)(model, params, smallest, adapters).working_bytes()

    overhead = memory.overhead_bytes(swap_bytes, _estimate_step(model, shapes, sizes), measure_step)
    fixed = weight_bytes + adapter_bytes + overhead + images.cache_bytes(model, sizes.max_model_len)
    # The budget is counted in blocks of the first pool, less every pool's null block.
    unit = block_bytes[0] or 1
    fitting = least(((usable - fixed) // memory.pool_copies - sum(block_bytes)) // unit)
    if fitting * unit < pools.cost(pools.one_sequence(1)):
        extra = f" with {gigabytes(adapter_bytes)} of adapters" if adapters else ""
        extra += " on each device" if model.mesh else ""
        raise JaxllmError(
            f"the model needs {gigabytes(fixed)} in {describe_weight_specs(weight_specs)}{extra} "
            f"before any cache, and {gigabytes(usable)} is available at --gpu-memory-utilization "
            f"{options.gpu_memory_utilization}; free some, or use a smaller model, --dtype, "
            "--quantization or --tensor-parallel-size"
        )

    sizes, evictable = replace(sizes, first_blocks=sizes.num_blocks), sizes.num_blocks
    if layout.arrays:  # an encoder's blocks are only numbers
        sizes = _fit_pools(model, options, sizes, pools, fitting)
        sizes, evictable = _size_each_pool(memory, sizes, pools, weight_bytes, swap_bytes, usable)
    return MemoryPlan(
        **vars(sizes),
        max_evictable_blocks=sizes.num_blocks if options.num_blocks else evictable,
        num_params=sum(leaf.size for leaf in jax.tree.leaves(shapes)),
        weight_bytes=weight_bytes,
        pools=pools,
    )


def _size_each_pool(
    memory: MemoryPolicy,
    sizes: Sizes,
    pools: PoolPlanner,
    weight_bytes: int,
    swap_bytes: int,
    usable: int,
) -> tuple[Sizes, tuple[int, ...]]:
    """Adds each pool's first size and swap space. Also returns how much each may keep cached."""
    counts, kept = sizes.num_blocks, pools.one_sequence(sizes.max_model_len)
    first, swapped, evictable = [], [], []
    for pool, (count, size) in enumerate(zip(counts, pools.block_bytes, strict=True)):
        tokens, least_kept = sizes.block_size, kept[pool]
        if pool in sizes.layout.recurrent_pools:  # a slot stands for the tokens between checkpoints
            tokens, least_kept = tokens * pools.checkpoint_interval, SLOTS_A_SEQUENCE
        first.append(memory.first_blocks(count, tokens, weight_bytes / size))
        swapped.append(swap_bytes * count // pools.cost(counts))
        evictable.append(max(memory.evictable_bytes(usable) // len(counts) // size, least_kept))
    sizes = replace(sizes, first_blocks=tuple(first), num_swap_blocks=tuple(swapped))
    return sizes, tuple(evictable)


def gigabytes(count: int) -> str:
    return f"{count / 1e9:,.2f} GB"


def _step_sizes(model: Decoder, options: EngineOptions, draft: Decoder | None) -> Sizes:
    """The sizes that the engine would have if memory were no limit."""
    c, policy = model.config, model.backend.policy
    # An encoder that feeds a decoder takes no prompt that is longer than the budget.
    feeds_decoder = c.reads_whole_prompts and not c.pooling
    budget = policy.encoder_token_budget if feeds_decoder else policy.token_budget
    context = _context(options.max_model_len, c.context_length, c.context_length)
    if c.pooling and not options.max_model_len:
        context = min(context, c.pooling.max_length or context)
    if _pools_all(model):
        budget = max(budget, options.max_model_len or min(context, LONGEST_POOLED))
    span = images.longest_span(model)
    if (budget := options.max_num_batched_tokens or max(budget, span)) < span:
        raise JaxllmError(
            f"--max-num-batched-tokens is {budget:,}, and this model reads an image's {span:,} "
            "tokens in one step; raise it, or add --language-model-only"
        )
    if _pools_all(model):
        context = _one_step_context(options, context, budget)
    seqs = min(options.max_num_seqs, budget)
    dtype = cache_dtype(options.kv_cache_dtype, model.dtype)
    layout = model.cache_layout(options.block_size, dtype, draft=draft)
    proposer = ModelProposer if draft else NgramProposer
    return Sizes(
        layout=layout,
        num_blocks=layout.pool_sizes(seqs * -(-context // options.block_size), seqs),
        max_model_len=context,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        speculation=Speculation() if c.pooling else _speculation(policy, options, proposer),
        processed_logprobs=options.logprobs_mode == "processed_logprobs",
    )


def _pools_all(model: Decoder) -> bool:
    return model.config.pooling is not None and model.config.reads_whole_prompts


def _one_step_context(options: EngineOptions, context: int, budget: int) -> int:
    if context > budget and options.max_model_len:
        raise JaxllmError(
            f"--max-model-len is {context:,}, and this model reads a text in one step; raise "
            f"--max-num-batched-tokens from {budget:,}"
        )
    if context > budget:
        log.warning(f"The context is lowered from {context:,} to {budget:,} tokens, or one step")
    return min(context, budget)


def _speculation(
    policy: EnginePolicy, options: EngineOptions, proposer: type[Proposer]
) -> Speculation:
    count, default = options.speculative_tokens, policy.draft_tokens
    if config := options.speculative_config:
        count, default = config.num_speculative_tokens or count, DEFAULT_DRAFTS
    return Speculation(default if count is None else count, policy.cheap_tokens, proposer)


def _swap(model: Decoder, options: EngineOptions) -> int:
    """The bytes of swap space for each of this process's devices."""
    wanted, free = int(options.swap_space * 2**30), host.available_memory()
    if wanted > free:
        raise JaxllmError(
            f"--swap-space is {options.swap_space:g} GiB, and the host has {free / 2**30:.1f} free"
        )
    return wanted // (len(model.mesh.local_devices) if model.mesh else 1)


def _fit_pools(
    model: Decoder, options: EngineOptions, sizes: Sizes, pools: PoolPlanner, fitting: int
) -> Sizes:
    """`sizes` with the pools and the context that suit the options, if `fitting` blocks fit."""
    memory, layout, unit = model.backend.memory, sizes.layout, pools.block_bytes[0]
    seqs, trained = sizes.max_num_seqs, sizes.max_model_len
    if options.num_blocks:
        counts = _given_pools(pools, options.num_blocks, fitting * unit, seqs)
        capacity = pools.longest_context(fitting * unit, trained, counts)
        context = _context(options.max_model_len, trained, capacity)
    else:
        stable = memory.stable_blocks(fitting) * unit
        useful = int(min(seqs, model.backend.policy.pool_sequences))
        reserve = pools.slot_reserve(stable - pools.cost(pools.one_sequence(1)), useful)
        available = fitting * unit if options.max_model_len else stable - reserve
        context = _context(
            options.max_model_len, trained, pools.longest_context(available, trained)
        )
        least = min(pools.cost(pools.one_sequence(context)) + reserve, stable)
        budget = max(memory.default_blocks(fitting) * unit, least)
        counts = pools.divide(budget, context, useful, reserve)
    slots = min(
        (counts[i] // layout.groups_by_pool[i] for i in layout.recurrent_pools), default=seqs
    )
    if slots < seqs:
        log.warning(
            "--max-num-seqs is lowered from %d to %d, the number of recurrent states that fit; a "
            "lower --max-model-len leaves room for more",
            seqs,
            slots,
        )
    return replace(sizes, num_blocks=counts, max_model_len=context, max_num_seqs=min(seqs, slots))


def _given_pools(pools: PoolPlanner, blocks: int, budget: int, seqs: int) -> tuple[int, ...]:
    """Pools with this many `blocks` in every attention layer, and the recurrent slots that fit."""
    sized = pools.layout.pool_sizes
    one_slot, one_block = pools.cost(sized(0, 1)), pools.cost(sized(1, 0))
    if (needed := blocks * one_block + one_slot) > budget:
        raise JaxllmError(
            f"--num-blocks {blocks:,} needs {gigabytes(needed)}; there is room for "
            f"{(budget - one_slot) // one_block:,} blocks"
        )
    most = sized(blocks, 1 + (budget - needed) // (one_slot or 1))
    return tuple(map(min, most, pools.with_slots(most, budget, seqs)))


def _own_bytes(tree: Params) -> int:
    """How many bytes of the tree one device holds."""
    return sum(
        num_bytes(x) // (x.count if isinstance(x, ShardedWeight) and x.dim is not None else 1)
        for x in flatten_dict(tree).values()
    )


def _estimate_step(model: Decoder, shapes: Params, sizes: Sizes) -> int:
    """A generous bound on a step's temporaries: a few float32 activations, or a few logits."""
    leaves, vocab = jax.tree.leaves(shapes | {"vision": ()}), model.config.vocab_size
    widest = max({size for leaf in leaves for size in leaf.shape} - {vocab}, default=vocab)
    widest = max(widest, model.config.qkv_sizes["q_proj"])  # which latent attention widens
    floats = max(8 * sizes.max_num_batched_tokens * widest, 4 * sizes.max_num_seqs * vocab)
    if vision := model.config.vision:
        patches = images.tile_buckets(model, sizes.max_model_len)[-1] * vision.merge_size**2
        floats = max(floats, patches * (3 * vision.inner_size + 8 * vision.hidden_size))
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
