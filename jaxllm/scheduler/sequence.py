"""Sequence: a prompt and its output so far, and how much of them the cache holds."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jaxllm.scheduler.kv.allocation import Allocation
from jaxllm.scheduler.sampler import Sampler
from jaxllm.spec_decode.proposer import Proposer

PLACEHOLDER = -1  # stands for a token that a pending step is drawing, and only the device has


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the output
    sampler: Sampler
    # A drawn token that leaves it shorter than this is computed next, even before it is known.
    # 0 makes the sequence wait until its owner appends one.
    max_len: int
    num_forks: int = 0  # how many it expects, for which the scheduler keeps rows
    unscored: range = range(0)  # prompt positions whose predictions are still wanted
    planned: int = 0  # the least length that RoPE takes it to have: at first, its prompt's
    num_encoded: int = 0  # how many of its leading tokens are an encoder's
    tiles: tuple[Any, ...] = ()  # of its prompt's images, each a PlacedTile
    whole: tuple[range, ...] = ()  # spans of positions, inside which no chunk may end
    second_text: int = 0  # for a cross-encoder, the position at which its token type becomes 1
    num_unpooled: int = 0  # how many of its leading tokens a pooler leaves out
    adapter: int = -1  # the index of its LoRA adapter, if it has one
    salt: bytes = b""  # it shares cached prefixes only with sequences that have the same
    takes_drafts: bool = True
    held: bool = False  # while its owner sets this, it keeps its place and sits out every step

    # The scheduler sets these.
    queue: "list[Sequence] | deque[Sequence] | None" = None  # the one that it is in
    arrival: int = 0  # its forks inherit this
    tenant: Hashable = None  # and this; a tenant's sequences have one fair share between them
    row: int = -1  # while it runs, the row of the device's tables that is its own
    proposer: Proposer | None = None  # of its draft tokens

    # The cache manager sets these.
    allocation: Allocation | None = None  # while it runs, or is swapped out
    num_computed: int = 0  # tokens that are in the cache, once the pending steps have run
    hashes: list[bytes] = field(default_factory=list)  # of its blocks, so each is made only once

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the cache: those before the first that must predict."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def span_around(self, position: int) -> range:
        """The span of `whole` that has this position, or else the position alone."""
        return next((s for s in self.whole if position in s), range(position, position + 1))

    @property
    def awaits_siblings(self) -> bool:
        """Whether it has run, and its owner will not go on until its siblings have run too."""
        return not self.max_len and self.num_computed == len(self.tokens)
