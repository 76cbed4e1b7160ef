"""Hands out the blocks of one pool, counts their users, and keeps full ones for prefix caching."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    """A block that no sequence holds is free, evictable (it is still cached), or untouched.

    Block 0 is the null block. It is never handed out, and the methods skip it in a table.
    """

    def __init__(self, num_blocks: int, max_evictable: int | None = None, first: int = 0) -> None:
        """`num_blocks` does not count the null block.

        Beyond `max_evictable` cached blocks, the oldest is reused before an untouched one is taken.
        Blocks come from the `first` few, and from twice as many whenever all those are held.
        """
        self.num_blocks = num_blocks
        self.extent = self._least_extent = first or num_blocks  # the last block on offer
        self._peak = 0  # the most that have been needed at once, since `shrink`
        self._max_evictable = num_blocks if max_evictable is None else max_evictable
        self.shared: set[int] = set()  # the blocks with several users, which none may write to
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the first is evicted first
        self._first_untouched = 1
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}  # or a ticket, until the block has been written

    @property
    def num_available(self) -> int:
        return self.num_blocks - len(self._users)

    @property
    def usage(self) -> float:
        return len(self._users) / self.num_blocks

    def allocate(self) -> int:
        """Prefers blocks that have been written before: on a CPU, the others cost no memory yet."""
        self.offer(len(self._users) + 1)
        if self._free:
            block = self._free.pop()
        elif self._first_untouched <= self.extent and len(self._evictable) <= self._max_evictable:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            self.evict(block)
        self._users[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a user to blocks that are held or evictable."""
        for block in filter(None, blocks):
            self._evictable.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
            if self._users[block] == 2:
                self.shared.add(block)

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        """Takes a table's blocks back, last first, so that a prefix outlives its continuations."""
        for block in filter(None, reversed(blocks)):
            self._users[block] -= 1
            if self._users[block] == 1:
                self.shared.remove(block)
            if self._users[block] > 0:
                continue
            del self._users[block]
            if block in self._key_of:
                self._evictable[block] = None
                self._evictable.move_to_end(block, last=not evict_first)
            else:
                self._free.append(block)

    def promise(self, block: int, ticket: Hashable) -> None:
        """Marks a block that a step is about to fill. It can be evicted, but not yet found."""
        self.evict(block)
        self._key_of[block] = ticket

    def fulfil(self, block: int, ticket: Hashable, key: Hashable | None) -> None:
        """Caches a promised block under its key, or with None withdraws the promise."""
        if self._key_of.get(block) is not ticket:  # it has been evicted or rewritten since
            return
        if key is None or self.find(key) in self._users:
            self.evict(block)
        else:
            self.evict(self.find(key))
            self._block_of[key], self._key_of[block] = block, key

    def find(self, key: Hashable) -> int:
        """The block that is cached under a key, or 0."""
        return self._block_of.get(key, 0)

    def is_cached(self, block: int) -> bool:
        """Whether it is cached or promised."""
        return block in self._key_of

    def count_evictable(self, blocks: Iterable[int]) -> int:
        return sum(block in self._evictable for block in blocks)

    def evict(self, block: int) -> None:
        """Takes a block out of the prefix cache. If no sequence holds it, it becomes free."""
        self._block_of.pop(self._key_of.pop(block, None), None)
        if block in self._evictable:
            del self._evictable[block]
            self._free.append(block)

    def evict_all(self) -> None:
        """Frees every block that is kept only for the prefix cache."""
        for block in list(self._evictable):
            self.evict(block)

    def offer(self, count: int) -> None:
        """Makes `extent` at least this large."""
        if count > self._peak:
            self._peak, self.extent = count, self._doubled(self.extent, count)

    def shrink(self) -> None:
        """Keeps on offer only twice what has been needed of late. No block may be held."""
        extent, self._peak = self._doubled(self._least_extent, 2 * self._peak), 0
        if extent < self.extent:
            for block in [block for block in self._evictable if block > extent]:
                self.evict(block)
            self._free = [block for block in self._free if block <= extent]
            self.extent, self._first_untouched = extent, min(self._first_untouched, extent + 1)

    def _doubled(self, extent: int, count: int) -> int:
        while extent < count:
            extent *= 2
        return min(extent, self.num_blocks)
