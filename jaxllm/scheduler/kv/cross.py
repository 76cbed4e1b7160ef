"""The group of a model whose sequences start with an encoder's tokens, or have no others."""

from jaxllm.scheduler.kv.allocation import Allocation
from jaxllm.scheduler.kv.full import FullGroup
from jaxllm.scheduler.sequence import Sequence


class CrossAttentionGroup(FullGroup):
    """Each of the encoder's tokens depends on all the others.

    So they must be computed in one chunk, and no part of them is of use to another prompt.
    """

    CACHES_PREFIXES = False

    def resumable(self, allocation: Allocation, computed: int, position: int) -> int:
        return position if position >= allocation.num_encoded else 0

    def most_at_once(self, length: int) -> int:
        return length

    def smallest_chunk(self, sequence: Sequence) -> int:
        return max(sequence.num_encoded - sequence.num_computed, 1)
