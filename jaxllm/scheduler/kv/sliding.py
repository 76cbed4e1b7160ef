"""The group of layers with sliding-window attention, which frees the blocks behind its window."""

from dataclasses import dataclass

from jaxllm.scheduler.kv.allocation import Allocation, Table
from jaxllm.scheduler.kv.full import FullGroup
from jaxllm.scheduler.kv.group import TAIL_TOKENS
from jaxllm.scheduler.sequence import Sequence


@dataclass
class SlidingGroup(FullGroup):
    """A table has the null block in place of each one that has been freed."""

    KEEPS_EVERY_TOKEN = False

    window: int
    # Beside a group that keeps every token, the manager learns where sequences branch. Freed
    # blocks that no branch point needs are then the first to be evicted.
    knows_branch_points: bool

    def most_blocks(self, length: int, chunk: int) -> int:
        """Forks go on from the prompt's tail, and the first and last block may be part full."""
        held = self._blocks_for(self.window + TAIL_TOKENS + chunk) + 2
        return min(held, self._blocks_for(length))

    def longest_prefix(self, allocation: Allocation, most: int) -> int:
        count, index = most, most - 1
        while index >= self._first_needed(count * self.block_size):
            if not self._find(allocation, index):
                count = index
            index -= 1
        return count

    def resumable(self, allocation: Allocation, computed: int, position: int) -> int:
        needed = allocation.tables[self.index][self._first_needed(position) :]
        return position if all(needed[:1]) else 0

    def blocks_to_start(self, table: Table, sequence: Sequence, start: int, end: int) -> int:
        """Later chunks need a whole window before them, or the prompt could start but not end."""
        steady = min(len(sequence.tokens), self.window + end - start + self.block_size)
        return super().blocks_to_start(table, sequence, start, max(end, steady))

    def free_unneeded(self, allocation: Allocation, position: int) -> Table:
        table, size = allocation.tables[self.index], self.block_size
        first = end = min(self._first_needed(position), len(table))
        while first and table[first - 1]:
            first -= 1
        for index in range(first, end):
            points = allocation.branch_points
            useful = any(self._first_needed(point * size) <= index < point for point in points)
            self.pool.release([table[index]], self.knows_branch_points and not useful)
        # A new list, since the step that is being scheduled still reads the old one.
        return table if first == end else [0] * end + table[end:]

    def _first_needed(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // self.block_size

    def _reserved(self, sequence: Sequence, end: int) -> int:
        return max(end, min(len(sequence.tokens), self.window))
