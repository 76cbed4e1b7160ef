"""The group of recurrent layers, whose state takes one slot a sequence.

A state cannot be wound back, so a prefix hit needs a *checkpoint*: a slot with the state at exactly
that place. Slots are large, and so checkpoints are sparse. They are made at a sequence's branch
points, at long intervals, and at the latest full block of its output, where a chat goes on. No
sequence holds them, so they are evicted when a slot is needed.

For the same reason each draft token's state goes to a slot of its own. The sequence then goes on
from that of the last accepted one.
"""

from dataclasses import dataclass

from jaxllm.scheduler.kv.allocation import Allocation, Table
from jaxllm.scheduler.kv.group import CacheGroup
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Chunk, Move


@dataclass
class RecurrentGroup(CacheGroup):
    """A table has the sequence's one slot, followed by those of any drafts, or is empty."""

    interval: int  # blocks of tokens from one regular checkpoint to the next

    def most_blocks(self, length: int, chunk: int) -> int:
        return 1

    def longest_prefix(self, allocation: Allocation, most: int) -> int:
        return next((count for count in range(most, 0, -1) if self._find(allocation, count - 1)), 0)

    def cached_table(self, allocation: Allocation, position: int) -> Table:
        count, rest = divmod(position, self.block_size)
        slot = self._find(allocation, count - 1) if count and not rest else 0
        return [slot] if slot else []

    def resumable(self, allocation: Allocation, computed: int, position: int) -> int:
        if position == computed and allocation.tables[self.index]:
            return position
        return self.longest_prefix(allocation, position // self.block_size) * self.block_size

    def cut(self, table: Table, computed: int, position: int) -> Table:
        return table.copy() if 0 < position == computed else []

    def blocks_to_start(self, table: Table, sequence: Sequence, start: int, end: int) -> int:
        return 1

    def blocks_to_advance(self, table: Table, sequence: Sequence, end: int) -> int:
        return not table or table[0] in self.pool.shared

    def advance(self, table: Table, sequence: Sequence, end: int, copies: list[Move]) -> None:
        """A checkpoint is copied too, unless there is no other slot to be had."""
        pool = self.pool
        if not table:
            table.append(pool.allocate())
        elif table[0] in pool.shared or (pool.is_cached(table[0]) and pool.num_available):
            self._copy_on_write(table, 0, copies)
        pool.evict(table[0])

    def blocks_to_cache(
        self, allocation: Allocation, chunk: Chunk, borrowed: Table, caching: bool
    ) -> list[tuple[int, int]]:
        """Without prefix `caching`, the only checkpoint is the one that forks will start from."""
        size, end = self.block_size, chunk.sequence.num_computed
        passed = range(end // size, chunk.start // size, -1)  # the latest is the most useful
        if caching:
            counts = [n for n in passed if self._stays(allocation, n)]
            if passed and passed[0] > allocation.tail:
                counts = list(dict.fromkeys([passed[0], *counts]))
                self._supersede(allocation, passed[-1] - 1)
        else:
            counts = [n for n in passed if n == allocation.tail and chunk.sequence.num_forks]
        found = []
        for count in counts:
            if count * size == end:  # its own slot will do, until it goes on
                found.append((allocation.tables[self.index][0], count - 1))
            elif self.pool.num_available:
                borrowed.append(self.pool.allocate())
                place = self.index, count * size
                chunk.checkpoints = {**(chunk.checkpoints or {}), place: borrowed[-1]}
                found.append((borrowed[-1], count - 1))
        return found

    def draft_room(self, chunk: Chunk, available: int) -> int:
        return available

    def add_drafts(self, chunk: Chunk) -> None:
        table = chunk.tables[self.index]
        table += [self.pool.allocate() for _ in chunk.tokens[1:]]
        own = {(self.index, end): slot for end, slot in enumerate(table, chunk.start + 1)}
        chunk.checkpoints = {**(chunk.checkpoints or {}), **own}

    def keep_drafts(
        self, allocation: Allocation, before: int, accepted: int, caching: bool
    ) -> None:
        """The state after an accepted draft that ends a block becomes a checkpoint."""
        table, size = allocation.tables[self.index], self.block_size
        for count in range(before // size + 1, (before + accepted) // size + 1) if caching else ():
            self._supersede(allocation, count - 1)
            slot = table[count * size - before]
            self.pool.promise(slot, allocation)
            self.pool.fulfil(slot, allocation, self.key(allocation, count - 1))
        kept = table.pop(accepted)
        self.pool.release(table)
        table[:] = [kept]

    def _supersede(self, allocation: Allocation, count: int) -> None:
        """Evicts the checkpoint after this many blocks, if it was kept only as the latest."""
        if count > allocation.tail and not self._stays(allocation, count):
            self.pool.evict(self._find(allocation, count - 1))

    def _stays(self, allocation: Allocation, count: int) -> bool:
        """Whether the checkpoint after this many blocks is kept when the sequence has gone on."""
        return count in allocation.branch_points or count % self.interval == 0
