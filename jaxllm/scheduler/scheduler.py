"""Continuous batching under one token budget.

There is no prefill or decode phase: every sequence has pending tokens, and a step computes as many
as the budget allows, oldest sequence first. Chunked prefill, prefix hits and recomputation after a
preemption are all that one case.
"""

from collections import deque
from dataclasses import dataclass, field

from jaxllm.scheduler.block_pool import BlockPool, block_key
from jaxllm.scheduler.sequence import Chunk, Sequence


@dataclass
class Scheduler:
    """The pool must be able to hold the longest sequence, so that the oldest always advances."""

    pool: BlockPool
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool = True
    running: list[Sequence] = field(default_factory=list)  # oldest first
    waiting: deque[Sequence] = field(default_factory=deque)  # all younger than the running ones
    num_preemptions: int = 0

    def __post_init__(self) -> None:
        self._free_rows = list(range(self.max_num_seqs))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, whether it finished or was aborted."""
        if sequence.blocks:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, preemptions = self.max_num_batched_tokens, self.num_preemptions
        while budget > 0:
            tight = self.num_preemptions > preemptions  # no time for newcomers
            if len(chunks) == len(self.running) and (tight or not self._admit()):
                break
            sequence = self.running[len(chunks)]
            if not self._grow(sequence):
                self._preempt()
                continue
            start, count = sequence.num_computed, min(sequence.num_pending, budget)
            tokens = sequence.tokens[start : start + count]
            samples = count == sequence.num_pending
            chunks.append(Chunk(sequence, tokens, start, sequence.blocks, samples))
            budget -= count
        return chunks

    def advance(self, chunks: list[Chunk]) -> None:
        """Records that a step has run. Only now are its blocks written, and fit to share."""
        for sequence, tokens, start, blocks, _ in chunks:
            sequence.num_computed, sequence.table_is_new = start + len(tokens), False
            if self.prefix_caching:
                filled = range(start // self.block_size, sequence.num_computed // self.block_size)
                for index in filled:
                    self.pool.publish(blocks[index], self._key(sequence, index))

    def _admit(self) -> bool:
        """Starts the oldest waiting sequence, if all of its tokens have room."""
        if not self.waiting or not self._free_rows:
            return False
        sequence = self.waiting[0]
        # The last token is always computed, since its hidden state gives the next one.
        reusable = (len(sequence.tokens) - 1) // self.block_size if self.prefix_caching else 0
        prefix = self.pool.find_prefix(self._key(sequence, index) for index in range(reusable))
        needed = self._num_blocks(sequence) - len(prefix) + self.pool.count_idle(prefix)
        if needed > self.pool.num_available:
            return False
        self.pool.share(prefix)
        sequence.blocks = prefix
        sequence.table_row, sequence.table_is_new = self._free_rows.pop(), True
        sequence.num_computed = len(prefix) * self.block_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Gives the sequence blocks for all its tokens, if the pool has them."""
        missing = self._num_blocks(sequence) - len(sequence.blocks)
        if missing > self.pool.num_available:
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def _preempt(self) -> None:
        """Sends the youngest sequence back to wait. It keeps its tokens, and recomputes them."""
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self._free_rows.append(sequence.table_row)
        sequence.blocks, sequence.num_computed = [], 0

    def _num_blocks(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """The key of a full block. Blocks are asked for in order, and hashed once."""
        if index == len(sequence.keys):
            tokens = sequence.tokens[index * self.block_size : (index + 1) * self.block_size]
            sequence.keys.append(block_key(sequence.keys[-1] if index else b"", tokens))
        return sequence.keys[index]
