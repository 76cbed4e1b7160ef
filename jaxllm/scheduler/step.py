"""Step: what the scheduler asks the device to do next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from jaxllm.scheduler.kv.allocation import Allocation, Table
from jaxllm.scheduler.sequence import PLACEHOLDER, Sequence

Move = tuple[int, int]  # from one block to another


class Chunk(msgspec.Struct, gc=False):  # made several times faster than a dataclass; in no cycle
    """The part of a sequence that one step computes."""

    sequence: Sequence
    tokens: list[int]
    start: int
    tables: list[Table]  # of each cache group
    samples: bool  # whether it ends at the sequence's last token, and so yields the next one
    # By a recurrent group and a position in the chunk, the slot that gets the state there. The
    # state at the chunk's end goes to the sequence's own slot, unless this names another.
    checkpoints: Mapping[tuple[int, int], int] | None = None

    @property
    def blocks(self) -> Table:
        return self.tables[0]


class Moves(NamedTuple):
    """The blocks that move in one pool, in the order of these fields."""

    swap_outs: list[Move]
    copies: list[Move]  # a target may be an earlier one's source
    swap_ins: list[Move]


class Promise(NamedTuple):
    """Blocks of one group that go into the prefix cache, if the step computes no NaN in them."""

    sequence: Sequence
    allocation: Allocation
    group: int
    blocks: list[tuple[int, int]]  # each with the index of the hash that names it


@dataclass(eq=False, slots=True)
class Step:
    """Its blocks move first, and then its chunks are computed."""

    moves: list[Moves]  # for each pool
    extents: tuple[int, ...] = ()  # how many of each pool's blocks the device must have
    chunks: list[Chunk] = field(default_factory=list)
    num_tokens: int = 0
    new_rows: list[Chunk] = field(default_factory=list)  # those whose sequences have a new row
    promises: list[Promise] = field(default_factory=list)
    # For prompt logprobs: the index of a chunk, and its positions whose predictions are wanted.
    scored: list[tuple[int, range]] = field(default_factory=list)
    # The chunks, by index, whose tokens after the first are drafts. Such a step must be finished,
    # and its drafts committed, before the next is scheduled.
    drafted: list[int] = field(default_factory=list)

    def add(self, sequence: Sequence, count: int, tables: list[Table]) -> Chunk:
        """Takes this many of the sequence's pending tokens, which then count as computed."""
        tokens, start = sequence.tokens, sequence.num_computed
        end = sequence.num_computed = start + count
        chunk = Chunk(sequence, tokens[start:end], start, tables, end == len(tokens))
        if sequence.unscored and (wanted := end - sequence.unscored.start) > 0:
            self.scored.append((len(self.chunks), sequence.unscored[:wanted]))
            sequence.unscored = sequence.unscored[wanted:]
        if chunk.samples and end + 1 < sequence.max_len:
            tokens.append(PLACEHOLDER)
        self.chunks.append(chunk)
        self.num_tokens += count
        return chunk
