"""Sequence: a prompt and its output so far, and how much of them the cache holds."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxllm.scheduler.drafts import Lookup

AWAITED = -1  # stands for a token that a step in flight is sampling, and only the device has

Biases = tuple[tuple[int, float], ...]  # tokens, with what is added to their logits


class Sampler(NamedTuple):
    """How a sequence's tokens are chosen, with all defaults filled in."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int = 0  # unsigned, 64 bits
    detail: "Detail | None" = None


class Detail(NamedTuple):
    """Settings that cost more passes over the vocabulary."""

    num_prompt_tokens: int
    min_p: float = 0
    repetition: float = 1
    presence: float = 0
    frequency: float = 0
    window: int = 0  # how many of the last tokens the penalties see
    biases: Biases = ()
    banned: tuple[int, ...] = ()
    banned_until: int = 0  # a position
    first_penalized: int = 0  # a position, after any encoder's tokens
    is_beam: bool = False
    reports: bool = False  # ranks and the likeliest tokens, for logprobs or beams

    @property
    def adjusts(self) -> bool:
        """Whether it needs the sequence's earlier tokens, its biases or its bans."""
        return bool(self.window or self.biases or self.banned)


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
    lookup: Lookup | None = field(default_factory=Lookup)  # None if its tokens cannot be guessed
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
