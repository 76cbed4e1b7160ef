"""CacheGroup: the rules by which one kind of layer takes, shares and frees its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from jaxllm.scheduler.kv.allocation import Allocation, Table
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Chunk, Move

# A chat's next turn often rewrites this many of the prompt's last tokens, which opened the reply.
TAIL_TOKENS = 8


@dataclass
class CacheGroup(ABC):
    """It keeps nothing of any sequence: that is in the tables that its methods are given."""

    CACHES_PREFIXES: ClassVar[bool] = True
    KEEPS_EVERY_TOKEN: ClassVar[bool] = False

    index: int  # of its table in an allocation
    pool: BlockPool
    block_size: int

    @abstractmethod
    def most_blocks(self, length: int, chunk: int) -> int:
        """What it holds at most for a sequence of this length, in chunks of this many tokens."""

    @abstractmethod
    def longest_prefix(self, allocation: Allocation, most: int) -> int:
        """The most blocks of tokens, up to `most`, that the prefix cache lets a sequence skip."""

    @abstractmethod
    def cached_table(self, allocation: Allocation, position: int) -> Table:
        """What the prefix cache has of the table that goes on from this position."""

    @abstractmethod
    def resumable(self, allocation: Allocation, computed: int, position: int) -> int:
        """The last position, up to this one, that a fork or a swapped sequence can go on from."""

    @abstractmethod
    def cut(self, table: Table, computed: int, position: int) -> Table:
        """The part of a table, with `computed` tokens in it, that goes on from this position."""

    @abstractmethod
    def blocks_to_start(self, table: Table, sequence: Sequence, start: int, end: int) -> int:
        """How many available blocks it takes to adopt this table and go on in chunks like this."""

    @abstractmethod
    def blocks_to_advance(self, table: Table, sequence: Sequence, end: int) -> int:
        """How many available blocks `advance` takes."""

    @abstractmethod
    def advance(self, table: Table, sequence: Sequence, end: int, copies: list[Move]) -> None:
        """Makes the table writable up to `end`. What is shared is copied first (copy-on-write)."""

    @abstractmethod
    def blocks_to_cache(
        self, allocation: Allocation, chunk: Chunk, borrowed: Table, caching: bool
    ) -> list[tuple[int, int]]:
        """The blocks that the chunk completes, each with the index of the hash that names it.

        Any that it takes from the pool for the purpose are added to `borrowed`.
        """

    @abstractmethod
    def draft_room(self, chunk: Chunk, available: int) -> int:
        """How many draft tokens could follow a chunk of one token, with this many more blocks."""

    @abstractmethod
    def add_drafts(self, chunk: Chunk) -> None:
        """Makes the chunk's table writable for its drafts, in a way that can be undone."""

    @abstractmethod
    def keep_drafts(
        self, allocation: Allocation, before: int, accepted: int, caching: bool
    ) -> None:
        """Undoes all but the `accepted` drafts, which came after `before` tokens."""

    def most_at_once(self, length: int) -> int:
        """The largest that `smallest_chunk` can be for a sequence of this length."""
        return 1

    def smallest_chunk(self, sequence: Sequence) -> int:
        return 1

    def free_unneeded(self, allocation: Allocation, position: int) -> Table:
        """Frees what no token from this position on reads, and returns the table without it."""
        return allocation.tables[self.index]

    def key(self, allocation: Allocation, index: int) -> Hashable:
        """Groups may share a pool, and so a block's key also says whose it is."""
        return self.index, allocation.hash(index)

    def _find(self, allocation: Allocation, index: int) -> int:
        return self.pool.find(self.key(allocation, index))

    def _copy_on_write(self, table: Table, index: int, copies: list[Move]) -> None:
        source, table[index] = table[index], self.pool.allocate()
        copies.append((source, table[index]))
        self.pool.release([source])

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
