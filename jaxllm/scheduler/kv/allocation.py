"""Allocation: what one sequence holds of the cache, and the hashes that name its prefixes."""

import hashlib
from array import array
from dataclasses import dataclass, field

from jaxllm.scheduler.images import PlacedTile, overlapping

#: A group's blocks for one sequence. 0 is no block, and -n is block n of the swap space.
Table = list[int]


@dataclass(eq=False, slots=True)
class Allocation:
    tokens: list[int]  # the sequence's own list
    salt: bytes
    block_size: int
    num_encoded: int  # how many of the leading tokens are an encoder's
    tiles: tuple[PlacedTile, ...] = ()
    tables: list[Table] = field(default_factory=list)  # one for each group
    hashes: list[bytes] = field(default_factory=list)  # of its first full blocks
    num_cached: int = 0  # its leading blocks that have been offered to the prefix cache
    ready_until: int = 0  # a chunk that ends before this position needs no work by any group
    # The places, counted in blocks, where a later sequence is likely to branch off from this one.
    # Windows and recurrent states are kept for prefix hits mainly there. `tail` is one of them.
    branch_points: frozenset[int] = frozenset()
    tail: int = 0  # just before the end of the prompt

    def hash(self, index: int) -> bytes:
        """Names a full block by its tokens, its images, and the hash of the block before."""
        hashes, size = self.hashes, self.block_size
        while (count := len(hashes)) <= index:
            tokens = array("i", self.tokens[count * size : (count + 1) * size]).tobytes()
            for tile in overlapping(self.tiles, count * size, (count + 1) * size):
                tokens += b"%b at %d" % (tile.key, tile.span.start)
            hashes.append(hashlib.sha256((hashes[-1] if count else self.salt) + tokens).digest())
        return hashes[index]
