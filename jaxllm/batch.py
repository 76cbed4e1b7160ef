"""Batch: the tokens of one step, flat and ragged, and where each belongs in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax
import numpy as np
from numpy.typing import NDArray

Ints = jax.Array | NDArray[np.int32]


class Chunk(Protocol):
    """Consecutive tokens of one sequence."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def start(self) -> int:
        """The position of the first token. All before it are in the cache already."""

    @property
    def blocks(self) -> Sequence[int]:
        """The sequence's block table, at least as far as the last token."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Sequences lie end to end, followed by padding. A prefill and a decode differ only in length.

    Padding tokens have slot 0, in the null block; padding sequences have no tokens.
    """

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    slots: Ints  # [tokens] block * block_size + offset
    query_starts: Ints  # [seqs + 1] sequence s owns tokens query_starts[s] : query_starts[s + 1]
    context_lens: Ints  # [seqs] tokens in the cache once this step's are written
    block_tables: Ints  # [seqs, max_blocks]

    @property
    def num_tokens(self) -> Any:
        """How many tokens are not padding, as a scalar array."""
        return self.query_starts[-1]

    @classmethod
    def from_chunks(
        cls, chunks: Sequence[Chunk], *, block_size: int, tokens: int, seqs: int, max_blocks: int
    ) -> Self:
        """Lays chunks out on the host, padded to `tokens` tokens and `seqs` sequences.

        Block tables are cut or padded to `max_blocks`.
        """
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        query_starts = np.zeros(seqs + 1, np.int32)
        context_lens = np.zeros(seqs, np.int32)
        block_tables = np.zeros((seqs, max_blocks), np.int32)
        for row, chunk in enumerate(chunks):
            blocks, span = chunk.blocks, range(chunk.start, chunk.start + len(chunk.tokens))
            ids += chunk.tokens
            positions += span
            slots += [blocks[at // block_size] * block_size + at % block_size for at in span]
            query_starts[row + 1] = len(ids)
            context_lens[row] = span.stop
            if max_blocks:
                block_tables[row, : len(blocks)] = blocks[:max_blocks]
        query_starts[len(chunks) :] = len(ids)
        padded = np.zeros((3, tokens), np.int32)
        padded[:, : len(ids)] = ids, positions, slots
        return cls(padded[0], padded[1], padded[2], query_starts, context_lens, block_tables)
