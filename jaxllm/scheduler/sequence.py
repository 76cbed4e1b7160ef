"""Sequence: a prompt and its output so far, and how much of them the cache holds."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from jaxllm.scheduler.sampler import Sampler
from jaxllm.spec_decode.ngram import NgramProposer

PLACEHOLDER = -1  # stands for a token that a step in flight is sampling, and only the device has


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the output
    sampler: Sampler
    # A sampled token that leaves it shorter than this is computed next, even before it is known.
    # 0 makes the sequence wait until its owner appends one.
    max_len: int
    num_forks: int = 0  # how many it expects, for which the scheduler keeps seats
    unscored: range = range(0)  # prompt positions whose predictions are still wanted
    planned: int = 0  # the least length that RoPE takes it to have: at first, its prompt's
    num_encoded: int = 0  # leading tokens that are an encoder's, and so must be in one chunk
    adapter: int = -1  # the index of its LoRA adapter, if it has one
    salt: bytes = b""  # it shares cached prefixes only with sequences that have the same
    lookup: NgramProposer | None = field(
        default_factory=NgramProposer
    )  # None if its tokens cannot be guessed
    held: bool = False  # while its owner sets this, it keeps its place and sits out every step

    # The rest is the scheduler's.
    queue: "list[Sequence] | deque[Sequence] | None" = None  # the one that it is in
    arrival: int = 0  # which its forks inherit
    group: Hashable = None  # likewise; those of one group have one fair share between them
    blocks: list[int] = field(default_factory=list)  # the block table
    swapped: list[int] = field(default_factory=list)  # while it waits, its blocks in host memory
    keys: list[bytes] = field(default_factory=list)  # the prefix-cache keys of its full blocks
    row: int = -1  # while it runs, the row of the device's tables that is its own
    num_computed: int = 0  # tokens that are in its blocks, once the steps in flight have run
    num_published: int = 0  # blocks
    num_dropped: int = 0  # leading blocks that lie behind the window, and are now the null block

    @property
    def awaits_siblings(self) -> bool:
        """Whether it is a beam that has run, and cannot go on until the other beams have."""
        return not self.max_len and self.num_computed == len(self.tokens)
