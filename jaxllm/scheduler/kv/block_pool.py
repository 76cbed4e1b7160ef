"""Hands out cache blocks, counts their users, and remembers full ones for prefix reuse."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block by its tokens and, through its parent's key, by all that came before."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    """A block that no sequence holds is free, idle (it still holds a prefix) or untouched.

    Block 0 is the null block, and is never handed out.
    """

    def __init__(self, num_blocks: int, max_idle: int | None = None, first: int = 0) -> None:
        """With `max_idle` idle blocks, the oldest is reused before an untouched one is taken.

        Blocks come from the `first` few, and from twice as many whenever all those are held.
        """
        self.num_blocks = num_blocks
        self.extent = self._least_extent = first or num_blocks - 1  # the last block on offer
        self._peak = 0  # the most that have been needed at once, since `shrink`
        self._max_idle = num_blocks if max_idle is None else max_idle
        self.shared: set[int] = set()  # the blocks with several users, which none may write to
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._first_untouched = 1
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_blocks - 1 - len(self._users)

    @property
    def usage(self) -> float:
        return len(self._users) / (self.num_blocks - 1)

    def allocate(self) -> int:
        """Prefers blocks that have been written before: on a CPU, the others cost no memory yet."""
        self.reach(len(self._users) + 1)
        if self._free:
            block = self._free.pop()
        elif self._first_untouched <= self.extent and len(self._idle) <= self._max_idle:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self.forget([block])
        self._users[block] = 1
        return block

    def reach(self, count: int) -> None:
        """Has at least this many blocks on offer."""
        if count > self._peak:
            self._peak, self.extent = count, self._doubled(self.extent, count)

    def shrink(self) -> None:
        """While no block is held: keeps on offer only twice what has been needed of late."""
        extent, self._peak = self._doubled(self._least_extent, 2 * self._peak), 0
        if extent < self.extent:
            self.forget([block for block in self._idle if block > extent])
            self._idle = OrderedDict.fromkeys(block for block in self._idle if block <= extent)
            self._free = [block for block in self._free if block <= extent]
            self.extent, self._first_untouched = extent, min(self._first_untouched, extent + 1)

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a user to blocks that are held or idle."""
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
            if self._users[block] == 2:
                self.shared.add(block)

    def release(self, blocks: list[int]) -> None:
        """Takes a table's blocks back, last first, so that a prefix outlives its continuations."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 1:
                self.shared.remove(block)
            if self._users[block] > 0:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offers a block for reuse. It must be full, and written."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def forget(self, blocks: Iterable[int]) -> None:
        """Withdraws blocks from reuse. They must not stay idle."""
        for block in blocks:
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]

    def forget_idle(self) -> None:
        """Frees every block that is kept only for its prefix."""
        self.forget(self._idle)
        self._free += self._idle
        self._idle.clear()

    def find(self, key: bytes) -> int:
        """The block that was published under a key, or 0."""
        return self._block_of.get(key, 0)

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def _doubled(self, extent: int, count: int) -> int:
        while extent < count:
            extent *= 2
        return min(extent, self.num_blocks - 1)


class SwapPool:
    """Hands out the blocks of the swap space. None is shared."""

    def __init__(self, num_blocks: int = 0) -> None:
        self.num_blocks = self.num_available = num_blocks
        self._free: list[int] = []

    @property
    def usage(self) -> float:
        return 1 - self.num_available / self.num_blocks if self.num_blocks else 0

    def allocate(self) -> int:
        """Prefers blocks that have been written before, since the others cost no memory yet."""
        self.num_available -= 1
        return self._free.pop() if self._free else self.num_blocks - self.num_available - 1

    def release(self, blocks: list[int]) -> None:
        self._free += blocks
        self.num_available += len(blocks)
