"""CacheManager: gives sequences their part of the cache, in all of a model's cache groups at once.

A step counts as done from the moment that it is scheduled, since the device runs steps in order. So
what it no longer needs is freed at once. Only the prefix cache waits for the step's results: a
block is promised to it when it is scheduled, and can be found once it is known to be free of NaN.
"""

import itertools
import sys
from collections.abc import Callable, Collection
from collections.abc import Sequence as Several
from dataclasses import replace

from jaxllm.cache import specs
from jaxllm.cache.layout import CacheLayout
from jaxllm.scheduler.kv.allocation import Allocation, Table
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.cross import CrossAttentionGroup
from jaxllm.scheduler.kv.full import FullGroup
from jaxllm.scheduler.kv.group import TAIL_TOKENS, CacheGroup
from jaxllm.scheduler.kv.recurrent import RecurrentGroup
from jaxllm.scheduler.kv.sliding import SlidingGroup
from jaxllm.scheduler.sequence import PLACEHOLDER, Sequence
from jaxllm.scheduler.step import Chunk, Moves, Promise, Step

SMALL_CHUNK = 256  # tokens. A pool that is short of blocks may cut a longer chunk down to this.


def make_groups(
    layout: CacheLayout, pools: Several[BlockPool], checkpoint_interval: int
) -> list[CacheGroup]:
    size, bounded = layout.block_size, (specs.SlidingWindow, specs.Recurrent)
    any_full = not all(isinstance(group.spec, bounded) for group in layout.groups)

    def make(index: int, spec: specs.GroupSpec, pool: BlockPool) -> CacheGroup:
        match spec:
            case specs.SlidingWindow():
                return SlidingGroup(index, pool, size, spec.window, any_full)
            case specs.Recurrent():
                return RecurrentGroup(index, pool, size, checkpoint_interval)
            case specs.CrossAttention() | specs.EncoderOnly():
                return CrossAttentionGroup(index, pool, size)
        return FullGroup(index, pool, size)

    return [make(index, spec, pools[pool]) for index, (spec, pool) in enumerate(layout.groups)]


class CacheManager:
    """Each pool must have the `most_blocks` of all its groups, so that one sequence always fits."""

    def __init__(
        self,
        layout: CacheLayout,
        pools: Several[BlockPool],
        *,
        swap_blocks: Several[int] = (),
        prefix_caching: bool = True,
        small_chunk: int = SMALL_CHUNK,
        checkpoint_interval: int = sys.maxsize,
    ) -> None:
        """`swap_blocks` has the size of each pool's swap space. The interval is in blocks."""
        self.groups = make_groups(layout, pools, checkpoint_interval)
        self.pools, self.block_size = pools, layout.block_size
        self.swap_pools = [BlockPool(count) for count in swap_blocks or [0] * len(pools)]
        self.prefix_caching = prefix_caching and all(g.CACHES_PREFIXES for g in self.groups)
        self._small_chunk = small_chunk
        self._keeps_every_token = all(group.KEEPS_EVERY_TOKEN for group in self.groups)
        self._pool_of = [group.pool for group in layout.groups]
        self._advanced: list[Chunk] = []  # those of this step that any group has work for
        self._refused: Sequence | None = None  # for lack of blocks, and nothing has changed since

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(pool.usage for pool in self.pools)

    @property
    def swap_usage(self) -> float:
        return max((pool.usage for pool in self.swap_pools if pool.num_blocks), default=0)

    @property
    def num_tokens(self) -> int:
        """How many tokens it can hold in every layer."""
        return self.pools[0].num_blocks // self._pool_of.count(0) * self.block_size

    def has_room_for(self, count: int) -> bool:
        """Whether this many sequences could each take another block in every group."""
        return self._fits(lambda group: count)

    def can_start(self, sequence: Sequence) -> bool:
        return self._plan_start(sequence) is not None

    def start(self, sequence: Sequence, step: Step) -> bool:
        """Gives a waiting sequence its cached or swapped prefix, if there is room to go on."""
        if (planned := self._plan_start(sequence)) is None:
            return False
        allocation, position = planned
        for group, table in zip(self.groups, allocation.tables, strict=True):
            group.pool.share(block for block in table if block > 0)
        for pool, table in zip(self._pool_of, allocation.tables, strict=True):
            for index, block in enumerate(table):
                if block < 0:
                    table[index] = self.pools[pool].allocate()
                    step.moves[pool].swap_ins.append((-block, table[index]))
        self.free(sequence)
        sequence.allocation, sequence.num_computed = allocation, position
        self._advance(sequence, self._first_end(sequence, position), step)
        return True

    def allocate(self, sequence: Sequence, count: int, step: Step) -> Chunk | None:
        """Adds up to `count` of a running sequence's tokens to the step, if there is room."""
        allocation, start = sequence.allocation, sequence.num_computed
        assert allocation
        count = _uncut(sequence, count)
        if start + count < allocation.ready_until:
            return step.add(sequence, count, allocation.tables)
        while not self._can_advance(sequence, allocation.tables, start + count):
            least = max(self._small_chunk, self.smallest_chunk(sequence))
            if count <= least:
                return None
            count = _uncut(sequence, max(count // 2, least))
        self._advance(sequence, start + count, step)
        allocation.ready_until = start + count + -(start + count) % self.block_size
        self._advanced.append(step.add(sequence, count, allocation.tables))
        return self._advanced[-1]

    def allocate_decodes(self, running: list[Sequence], first: int, budget: int, step: Step) -> int:
        """Adds the sequences from `first` on, while each has one token and room for it.

        Most of a large batch is like that, and for them this does what `allocate` and `Step.add`
        would, in half the time. Returns the index of the first sequence that it has left out.
        """
        chunks, before = step.chunks, len(step.chunks)
        for index in range(first, min(first + budget - step.num_tokens, len(running))):
            sequence = running[index]
            tokens, start, own = sequence.tokens, sequence.num_computed, sequence.allocation
            end = start + 1
            if end != len(tokens) or own is None or end > own.ready_until:
                break
            if sequence.held or sequence.unscored or sequence.row < 0:
                break
            sequence.num_computed = end
            chunks.append(Chunk(sequence, [tokens[start]], start, own.tables, True))
            if end == own.ready_until:  # it fills its block
                self._advanced.append(chunks[-1])
            if end + 1 < sequence.max_len:
                tokens.append(PLACEHOLDER)
        step.num_tokens += len(chunks) - before
        return first + len(chunks) - before

    def smallest_chunk(self, sequence: Sequence) -> int:
        rest = sequence.span_around(sequence.num_computed).stop - sequence.num_computed
        return max(rest, *(group.smallest_chunk(sequence) for group in self.groups))

    def draft_room(self, chunk: Chunk) -> int:
        """How many draft tokens can follow a chunk of one token, preempting nobody."""
        return min(
            group.draft_room(chunk, group.pool.num_available // self._pool_of.count(pool))
            for group, pool in zip(self.groups, self._pool_of, strict=True)
        )

    def add_drafts(self, chunk: Chunk) -> None:
        """Takes the room for a chunk's tokens after its first, which are drafts."""
        for group in self.groups:
            group.add_drafts(chunk)

    def keep_drafts(self, sequence: Sequence, accepted: int) -> None:
        """Counts that many of its drafts as computed, and frees the room of the others."""
        assert sequence.allocation
        before, sequence.num_computed = sequence.num_computed, sequence.num_computed + accepted
        for group in self.groups:
            group.keep_drafts(sequence.allocation, before, accepted, self.prefix_caching)
        sequence.allocation.ready_until, self._refused = 0, None

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Has the child share what it can of a running parent's blocks."""
        own, computed = parent.allocation, parent.num_computed
        assert own
        position = self._resumable(own, computed, child.num_reusable)
        tables = [
            group.cut(table, computed, position) or group.cached_table(own, position)
            for group, table in zip(self.groups, own.tables, strict=True)
        ]
        for group, table in zip(self.groups, tables, strict=True):
            group.pool.share(table)
        own.ready_until, full = 0, position // self.block_size
        child.num_computed, child.allocation = (
            position,
            replace(
                own,
                tokens=child.tokens,
                tables=tables,
                hashes=own.hashes[:full],
                num_cached=min(own.num_cached, full),
            ),
        )

    def swap_out(self, sequence: Sequence, step: Step) -> bool:
        """Moves a running sequence's blocks to host memory. False if that has no room for them."""
        own, computed = sequence.allocation, sequence.num_computed
        assert own
        position = self._resumable(own, computed, sequence.num_reusable)
        tables = [group.cut(own.tables[group.index], computed, position) for group in self.groups]
        room = [pool.num_available for pool in self.swap_pools]
        for pool, table in zip(self._pool_of, tables, strict=True):
            room[pool] -= len(table) - table.count(0)
        if not position or min(room) < 0:
            return False
        for pool, table in zip(self._pool_of, tables, strict=True):
            for index, block in enumerate(table):
                if block:
                    table[index] = -self.swap_pools[pool].allocate()
                    step.moves[pool].swap_outs.append((block, -table[index]))
        self.free(sequence)
        sequence.allocation = replace(own, tables=tables, ready_until=0)
        sequence.num_computed = position
        return True

    def free(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds, in the swap space too."""
        tables = sequence.allocation.tables if sequence.allocation else ()
        for pool, table in zip(self._pool_of, tables, strict=False):
            if min(table, default=0) < 0:
                self.swap_pools[pool].release([-block for block in table])
            else:
                self.pools[pool].release(table)
        sequence.allocation, sequence.num_computed, self._refused = None, 0, None

    def begin_step(self, is_empty: bool) -> Step:
        """While it `is_empty` of running sequences, a pool that has grown may shrink."""
        self._advanced.clear()
        for pool in self.pools if is_empty else ():
            pool.shrink()
        return Step([Moves([], [], []) for _ in self.pools])

    def end_step(self, step: Step) -> None:
        """Promises the step's full blocks to the prefix cache, and frees what it leaves behind."""
        borrowed: list[Table] = [[] for _ in self.groups]
        for chunk in self._advanced:
            sequence, allocation = chunk.sequence, chunk.sequence.allocation
            assert allocation
            for group, own in zip(self.groups, borrowed, strict=True):
                filled = group.blocks_to_cache(allocation, chunk, own, self.prefix_caching)
                for block, _ in filled:
                    group.pool.promise(block, step)
                if filled:
                    step.promises.append(Promise(sequence, allocation, group.index, filled))
            allocation.num_cached = sequence.num_computed // self.block_size
            if not self._keeps_every_token:
                self._free_unneeded(sequence, allocation)
        for group, own in zip(self.groups, borrowed, strict=True) if self._advanced else ():
            group.pool.release(own)
        step.extents = tuple(pool.extent for pool in self.pools)

    def finish(self, step: Step, failed: Collection[Sequence]) -> None:
        """Caches the blocks that a step has filled, but for the sequences that `failed` in it."""
        for sequence, allocation, number, filled in step.promises:
            group = self.groups[number]
            for block, index in filled:
                # The last token stays a placeholder if its sequence ended before it was drawn.
                last = allocation.tokens[(index + 1) * self.block_size - 1]
                usable = last != PLACEHOLDER and sequence not in failed
                group.pool.fulfil(block, step, group.key(allocation, index) if usable else None)
                if index <= allocation.tail:  # part of a prompt, which the next may start with
                    self._refused = None

    def clear_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.evict_all()

    def _free_unneeded(self, sequence: Sequence, allocation: Allocation) -> None:
        keep = min(sequence.num_computed, sequence.num_reusable)
        keep = min(keep, allocation.tail * self.block_size) if sequence.num_forks else keep
        tables = [group.free_unneeded(allocation, keep) for group in self.groups]
        if any(new is not old for new, old in zip(tables, allocation.tables, strict=True)):
            allocation.tables, self._refused = tables, None

    def _plan_start(self, sequence: Sequence) -> tuple[Allocation, int] | None:
        """What a waiting sequence would start with, and from which position. None if it is full."""
        if sequence is self._refused:
            return None
        saved, size, most = sequence.allocation, self.block_size, sequence.num_reusable
        allocation = Allocation(
            sequence.tokens,
            sequence.salt,
            size,
            sequence.num_encoded,
            sequence.tiles,
            hashes=sequence.hashes,
        )
        hit, seen = self._longest_prefix(allocation, most // size if self.prefix_caching else 0)
        restored = self._resumable(saved, sequence.num_computed, most) if saved else 0
        position = max(hit * size, restored)
        for group in self.groups:
            table = group.cached_table(allocation, position)
            if saved and restored > hit * size:
                swapped = group.cut(saved.tables[group.index], sequence.num_computed, position)
                table = [a or b for a, b in itertools.zip_longest(table, swapped, fillvalue=0)]
            allocation.tables.append(table)
        allocation.num_cached, allocation.tail = (
            hit,
            max(len(sequence.tokens) - TAIL_TOKENS, 0) // size,
        )
        allocation.branch_points = frozenset({hit, seen, allocation.tail})
        tables, end = allocation.tables, self._first_end(sequence, position)
        if self._fits(lambda g: g.blocks_to_start(tables[g.index], sequence, position, end)):
            return allocation, position
        self._refused = sequence
        return None

    def _longest_prefix(self, allocation: Allocation, most: int) -> tuple[int, int]:
        """In blocks: the prefix that all groups have, and the one that the full groups have seen.

        Where the second is longer, an earlier sequence went another way, and a third may do so too.
        """
        for group in self.groups:
            most = group.longest_prefix(allocation, most) if group.KEEPS_EVERY_TOKEN else most
        others = [group for group in self.groups if not group.KEEPS_EVERY_TOKEN]
        return _agreed(others, lambda group, n: group.longest_prefix(allocation, n), most), most

    def _resumable(self, allocation: Allocation, computed: int, most: int) -> int:
        def resumable(group: CacheGroup, position: int) -> int:
            return group.resumable(allocation, computed, position)

        return _agreed(self.groups, resumable, min(computed, most))

    def _first_end(self, sequence: Sequence, position: int) -> int:
        """A sequence starts only with room for a chunk up to here."""
        count = max(self._small_chunk, 0 if position else sequence.num_encoded)
        return min(position + count, len(sequence.tokens))

    def _can_advance(self, sequence: Sequence, tables: list[Table], end: int) -> bool:
        return self._fits(lambda group: group.blocks_to_advance(tables[group.index], sequence, end))

    def _advance(self, sequence: Sequence, end: int, step: Step) -> None:
        assert sequence.allocation
        tables = sequence.allocation.tables
        for group, pool, table in zip(self.groups, self._pool_of, tables, strict=True):
            group.advance(table, sequence, end, step.moves[pool].copies)

    def _fits(self, needed: Callable[[CacheGroup], int]) -> bool:
        room = [pool.num_available for pool in self.pools]
        for group, pool in zip(self.groups, self._pool_of, strict=True):
            room[pool] -= needed(group)
        return min(room) >= 0


def _uncut(sequence: Sequence, count: int) -> int:
    """Shortens a chunk that would end inside one of the spans that must stay whole."""
    start = sequence.num_computed
    return sequence.span_around(start + count).start - start if sequence.whole else count


def _agreed(groups: Several[CacheGroup], lower: Callable[[CacheGroup, int], int], most: int) -> int:
    """The largest number, up to `most`, that no group wants to lower."""
    agreeing, turns = 0, itertools.cycle(groups)
    while most and agreeing < len(groups):
        lowered = lower(next(turns), most)
        most, agreeing = lowered, agreeing + 1 if lowered == most else 1
    return most
