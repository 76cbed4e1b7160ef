"""How a backend plans a step on the host: which forward programs exist, and which ones run."""

import bisect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxllm.batch import Chunk


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    """The largest steps that an engine can make, and the shape of its model's attention."""

    max_tokens: int
    max_seqs: int
    max_model_len: int
    num_blocks: int
    block_size: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None  # the widest, if every layer has one
    has_encoder: bool  # if so, the chunk that starts a sequence cannot be cut


class PassShape(NamedTuple):
    """The static sizes of one forward program."""

    tokens: int
    seqs: int
    tiling: Any = None  # for `Batch.tiling`
    only_decodes: bool = False  # for `Batch.only_decodes`


class Pass(NamedTuple):
    """One run of a forward program, over the step's next tokens."""

    bucket: Hashable
    num_tokens: int


class StepPlanner(Protocol):
    @property
    def buckets(self) -> Mapping[Any, PassShape]:
        """The forward programs to compile, by a key of the planner's choosing."""

    @property
    def max_offset(self) -> int:
        """The latest token of a step at which a pass may start."""

    def split(self, chunks: Sequence[Chunk], num_tokens: int) -> list[Pass]:
        """The passes that compute a step. Their tokens, end to end, are those of the chunks."""

    def scratch_bytes(self, expert_bytes: int) -> int:
        """The memory that a pass needs beyond its activations.

        `expert_bytes` is the size of the model's largest stack of experts' matrices.
        """


class SinglePass:
    """Runs a whole step in the smallest program that holds its tokens."""

    max_offset = 0

    def __init__(self, bucket_sizes: Callable[[int], list[int]], limits: StepLimits) -> None:
        self._sizes, seqs = bucket_sizes(limits.max_tokens), bucket_sizes(limits.max_seqs)
        self.buckets = {
            tokens: PassShape(tokens, fit(seqs, min(tokens, limits.max_seqs)))
            for tokens in self._sizes
        }

    def split(self, chunks: Sequence[Chunk], num_tokens: int) -> list[Pass]:
        return [Pass(fit(self._sizes, num_tokens), num_tokens)]

    def scratch_bytes(self, expert_bytes: int) -> int:
        return 0


def fit(buckets: list[int], count: int) -> int:
    """The smallest of the sorted `buckets` that holds `count`."""
    return buckets[bisect.bisect_left(buckets, count)]


def powers(base: int, largest: int) -> list[int]:
    """The powers of `base` below `largest`, and `largest` itself."""
    sizes = [1]
    while sizes[-1] < largest:
        sizes.append(min(sizes[-1] * base, largest))
    return sizes
