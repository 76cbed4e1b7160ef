"""Divides one memory budget among the cache's pools."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxllm.cache.layout import CacheLayout
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import SMALL_CHUNK, make_groups

# The recurrent slots that a sequence can use: its own, and checkpoints after its prompt and reply.
SLOTS_A_SEQUENCE = 3
CHECKPOINT_SHARE = 1 / 8  # regular checkpoints take this much beside the blocks of their tokens
RESERVED_SHARE = 1 / 3  # of the budget, which a default context leaves to the slots at most

Counts = tuple[int, ...]  # of blocks, for each pool


@dataclass(frozen=True)
class PoolPlanner:
    layout: CacheLayout
    block_bytes: Sequence[int]  # of each pool
    token_budget: int
    num_drafts: int = 0  # the most in one step, each of which takes a recurrent slot
    longest_span: int = 0  # of tokens that must be computed in one chunk

    @property
    def small_chunk(self) -> int:
        return min(max(SMALL_CHUNK, self.longest_span), self.token_budget)

    @cached_property
    def checkpoint_interval(self) -> int:
        """In blocks of tokens."""
        states, blocks = (self.cost(self.layout.pool_sizes(*n)) for n in ((0, 1), (1, 0)))
        return math.ceil(states / CHECKPOINT_SHARE / blocks) if states else 1

    def cost(self, counts: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(counts, self.block_bytes, strict=True))

    def one_sequence(self, length: int) -> Counts:
        """The least that the pools must have for a sequence of this length."""
        layout, counts = self.layout, [0] * self.layout.num_pools
        groups = make_groups(layout, [BlockPool(1)] * len(counts), 1)
        chunk = max(self.small_chunk, *(group.most_at_once(length) for group in groups))
        for group, (_, pool) in zip(groups, layout.groups, strict=True):
            counts[pool] += group.most_blocks(length, chunk)
        return tuple(counts)

    def longest_context(self, budget: int, limit: int, counts: Counts | None = None) -> int:
        """The longest sequence, up to `limit`, that fits in these bytes and any given pools."""

        def too_long(length: int) -> bool:
            least = self.one_sequence(length)
            return self.cost(least) > budget or any(map(int.__gt__, least, counts or least))

        return bisect.bisect_left(range(1, limit + 1), True, key=too_long)

    def slot_reserve(self, budget: int, seqs: int) -> int:
        """The bytes that a default context leaves for further slots, so that requests can batch."""
        wanted = self.cost(self.layout.pool_sizes(0, SLOTS_A_SEQUENCE * seqs - 1))
        return max(min(wanted, int(budget * RESERVED_SHARE)), 0)

    def divide(self, budget: int, context: int, seqs: int, reserve: int) -> Counts:
        """Pools that hold one full context, and no more than `seqs` of them can use.

        Where memory is short, recurrent slots get their `reserve`, or half of what is left over.
        """
        least = self.one_sequence(context)
        most = self.with_slots([count * seqs for count in least], budget, seqs)
        recurrent = [pool in self.layout.recurrent_pools for pool in range(len(least))]
        more = [high - low for high, low in zip(most, least, strict=True)]
        for_slots = self.cost([n * is_state for n, is_state in zip(more, recurrent, strict=True)])
        for_blocks, spare = self.cost(more) - for_slots, max(budget - self.cost(least), 0)
        to_slots = min(for_slots, spare, max(reserve, spare // 2, spare - for_blocks))
        to_blocks = min(for_blocks, spare - to_slots)
        return tuple(
            low + (n and (n * to_slots // for_slots if is_state else n * to_blocks // for_blocks))
            for low, n, is_state in zip(least, more, recurrent, strict=True)
        )

    def with_slots(self, counts: Sequence[int], budget: int, seqs: int) -> Counts:
        """These pools, but with the recurrent slots that `seqs` sequences in them can use."""
        layout = self.layout
        every_layer = self.cost(layout.pool_sizes(1, 0))
        blocks = min(counts[0] // layout.groups_by_pool[0], budget // every_layer)
        wanted = max(SLOTS_A_SEQUENCE * seqs, seqs + blocks // self.checkpoint_interval)
        slots = layout.pool_sizes(0, wanted + self.num_drafts)
        return tuple(own or count for own, count in zip(slots, counts, strict=True))
