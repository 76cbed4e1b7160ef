"""The group of layers that keep something of every token: keys and values, or a latent vector."""

from jaxllm.scheduler.kv.allocation import Allocation, Table
from jaxllm.scheduler.kv.group import CacheGroup
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Chunk, Move


class FullGroup(CacheGroup):
    """Entry i of a table is the block of the tokens from i * block_size on."""

    KEEPS_EVERY_TOKEN = True

    def most_blocks(self, length: int, chunk: int) -> int:
        return self._blocks_for(length)

    def longest_prefix(self, allocation: Allocation, most: int) -> int:
        return next((index for index in range(most) if not self._find(allocation, index)), most)

    def cached_table(self, allocation: Allocation, position: int) -> Table:
        first, end = self._first_needed(position), position // self.block_size
        return [0] * first + [self._find(allocation, index) for index in range(first, end)]

    def resumable(self, allocation: Allocation, computed: int, position: int) -> int:
        return position

    def cut(self, table: Table, computed: int, position: int) -> Table:
        first = self._first_needed(position)
        return [0] * first + table[first : self._blocks_for(position)]

    def blocks_to_start(self, table: Table, sequence: Sequence, start: int, end: int) -> int:
        swapped = sum(block < 0 for block in table)
        return self.pool.count_evictable(table) + swapped + self._missing(table, sequence, end)

    def blocks_to_advance(self, table: Table, sequence: Sequence, end: int) -> int:
        first = sequence.num_computed // self.block_size
        is_shared = first < len(table) and table[first] in self.pool.shared
        return is_shared + self._missing(table, sequence, end)

    def advance(self, table: Table, sequence: Sequence, end: int, copies: list[Move]) -> None:
        first = sequence.num_computed // self.block_size
        if first < len(table):
            if table[first] in self.pool.shared:
                self._copy_on_write(table, first, copies)
            self.pool.evict(table[first])  # a fork's parent may have filled it
        self._append(table, self._missing(table, sequence, end))

    def blocks_to_cache(
        self, allocation: Allocation, chunk: Chunk, borrowed: Table, caching: bool
    ) -> list[tuple[int, int]]:
        table, filled = allocation.tables[self.index], chunk.sequence.num_computed
        indices = range(allocation.num_cached, filled // self.block_size if caching else 0)
        return [(table[index], index) for index in indices if table[index]]

    def draft_room(self, chunk: Chunk, available: int) -> int:
        return (len(chunk.tables[self.index]) + available) * self.block_size - chunk.start - 1

    def add_drafts(self, chunk: Chunk) -> None:
        table = chunk.tables[self.index]
        self._append(table, self._blocks_for(chunk.start + len(chunk.tokens)) - len(table))

    def keep_drafts(
        self, allocation: Allocation, before: int, accepted: int, caching: bool
    ) -> None:
        table, count = allocation.tables[self.index], self._blocks_for(before + accepted)
        self.pool.release(table[count:])
        del table[count:]

    def _first_needed(self, position: int) -> int:
        """The index of the first block that the token at this position reads."""
        return 0

    def _reserved(self, sequence: Sequence, end: int) -> int:
        """A prompt takes all its blocks at once, so that it does not start and then lack room."""
        return len(sequence.tokens)

    def _missing(self, table: Table, sequence: Sequence, end: int) -> int:
        return max(self._blocks_for(self._reserved(sequence, end)) - len(table), 0)

    def _append(self, table: Table, count: int) -> None:
        table += [self.pool.allocate() for _ in range(count)]
        self.pool.offer(len(table))  # the device's tables are only as wide as its pool
