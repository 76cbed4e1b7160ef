"""Step: what the scheduler asks the device to do next."""

from dataclasses import dataclass, field

import msgspec

from jaxllm.scheduler.sequence import Sequence

Move = tuple[int, int]  # from one block to another


class Chunk(msgspec.Struct, gc=False):  # made several times faster than a dataclass; in no cycle
    """The part of a sequence that one step computes."""

    sequence: Sequence
    tokens: list[int]
    start: int
    blocks: list[int]
    samples: bool  # whether it ends at the sequence's last token, and so yields the next one


@dataclass(slots=True)
class Step:
    """Blocks move first, in the order of these fields."""

    swap_outs: list[Move] = field(default_factory=list)
    copies: list[Move] = field(default_factory=list)  # a target may be an earlier one's source
    swap_ins: list[Move] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    seated: list[Chunk] = field(default_factory=list)  # those whose sequences have a new row
    num_tokens: int = 0
    extent: int = 0  # how many of the pool's blocks the device must have
    # The index of a chunk that leaves blocks to publish, and how many its sequence has filled.
    filled: list[tuple[int, int]] = field(default_factory=list)
    # For prompt logprobs: the index of a chunk, and its positions whose predictions are wanted.
    scored: list[tuple[int, range]] = field(default_factory=list)
    # The chunks, by index, whose tokens after the first are guesses. Such a step must be finished
    # and settled before the next is scheduled.
    drafted: list[int] = field(default_factory=list)
