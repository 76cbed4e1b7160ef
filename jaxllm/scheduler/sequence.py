"""Sequence: a prompt and its output so far, and how much of them the cache holds."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Sampler(NamedTuple):
    """A sequence's sampling settings, with all defaults filled in."""

    temperature: float
    top_k: int
    top_p: float
    seed: int  # unsigned, 64 bits


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then the output
    sampler: Sampler
    blocks: list[int] = field(default_factory=list)  # the block table
    keys: list[bytes] = field(default_factory=list)  # the prefix-cache keys of its full blocks
    table_row: int = 0  # while it runs, the row of the device's block tables that is its own
    table_is_new: bool = False  # whether no step has run since it was given that row
    num_computed: int = 0  # tokens whose keys and values are in the cache
    num_cached: int | None = None  # prompt tokens that the prefix cache had, once admitted

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed


class Chunk(NamedTuple):
    """The part of a sequence that one step computes."""

    sequence: Sequence
    tokens: list[int]
    start: int
    blocks: list[int]
    samples: bool  # whether it ends at the sequence's last token, and so yields the next one
