"""Batch: the tokens of one step, flat and ragged, and where each belongs in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxllm import arrays
from jaxllm.errors import ArgumentError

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


class Pool(Protocol):
    @property
    def num_blocks(self) -> int: ...

    @property
    def block_size(self) -> int: ...


class BlockTables(NamedTuple):
    """An attention group's own version of the two fields of a Batch that have these names."""

    slots: Ints
    block_tables: Ints


class StateSlots(NamedTuple):
    """Where a recurrent group's states are. Slot 0 is the null slot, which padding may write to.

    The last token of each sequence has a write, which is usually to the slot that it read. Any
    other write is a checkpoint, at the end of a block or before a draft token. No sequence reads
    what another one writes.
    """

    reads: Ints  # [seqs] the slot with the state before the first token, or 0 to start from zeros
    writes: Ints  # [tokens] the slot that gets the state after the token, or 0


class ImageInputs(NamedTuple):
    """What images change in a forward pass."""

    rows: Ints  # [tokens] the row of `embeddings` that replaces each token's own, or -1
    embeddings: jax.Array | None = None  # from the vision tower
    rope_offsets: Ints | None = None  # [tokens, 3] what M-RoPE adds to a position on each axis
    # [spans, 3] a sequence, and the start and the end of positions in it that all see each other.
    # A chunk does not end inside one.
    spans: Ints | None = None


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
    block_size: int = field(metadata={"static": True})
    # [seqs] For RoPEs that depend on a sequence's length, when its prompt comes in several steps.
    planned_lens: Ints | None = None
    # [seqs] Each sequence's index in the stacked adapters, or -1 for none. By default, the first.
    adapters: Ints | None = None
    # The table of each cache group. A group that has None follows `slots` and `block_tables`.
    groups: tuple[BlockTables | StateSlots | None, ...] | None = None
    # These two are the backend's: the static room for its attention, and what `plan` worked out.
    tiling: Any = field(default=None, metadata={"static": True})
    plans: Any = None
    # Its maker promises that each sequence has one token, and that none is an encoder's.
    only_decodes: bool = field(default=False, metadata={"static": True})
    # [seqs] The engine's: how many tokens, from each sequence's first, need no hidden states.
    unread: Ints | None = None
    # [tokens, hidden] For an MTP head, the hidden state from which each token was predicted.
    hidden: jax.Array | None = None
    # [seqs] For a cross-encoder, the position at which the second text of each pair starts.
    second_texts: Ints | None = None
    images: ImageInputs | None = None
    # Its maker has checked every id, position and block, so the model need not.
    validated: bool = field(default=False, metadata={"static": True})

    @property
    def num_tokens(self) -> Any:
        """How many tokens are not padding, as a scalar array."""
        return self.query_starts[-1]

    @property
    def last(self) -> jax.Array:
        """[seqs] where each sequence's last token lies, to index the hidden states with.

        For a sequence with no token in this step, it is a place of padding.
        """
        if self.validated:  # its maker reads nothing for such a sequence
            return jnp.maximum(self.query_starts[1:] - 1, 0)
        starts, ends = self.query_starts[:-1], self.query_starts[1:]
        return jnp.where(ends > starts, ends, len(self.tokens)) - 1

    @property
    def owners(self) -> jax.Array:
        """[tokens] each token's sequence. Padding belongs to the last."""
        return arrays.owners(jnp.asarray(self.query_starts[1:]), len(self.tokens))

    @property
    def token_types(self) -> jax.Array | None:
        if self.second_texts is None:
            return None
        return (jnp.asarray(self.second_texts)[self.owners] <= self.positions).astype(jnp.int32)

    def state_in_blocks(self) -> StateSlots:
        """For a cache with a slot for each block, which has the state after its last token."""
        size, counts = self.block_size, jnp.diff(self.query_starts)
        starts = self.context_lens - counts
        columns = jnp.maximum(starts - 1, 0) // size
        reads = jnp.asarray(self.block_tables)[jnp.arange(len(starts)), columns]
        keeps = self._is_last | (self.positions % size == size - 1)
        return StateSlots(jnp.where(starts > 0, reads, 0), jnp.where(keeps, self.slots // size, 0))

    def state_in_slots(self, slots: Ints) -> StateSlots:
        """For sequences that each keep their state in one of the `slots` [seqs]."""
        reads = jnp.where(self.context_lens > jnp.diff(self.query_starts), slots, 0)
        return StateSlots(reads, jnp.where(self._is_last, jnp.asarray(slots)[self.owners], 0))

    @property
    def _is_last(self) -> jax.Array:
        """[tokens] whether each is its sequence's last in this step."""
        ends = jnp.asarray(self.query_starts)[1:][self.owners]
        return ends == jnp.arange(1, len(self.tokens) + 1)

    @classmethod
    def start(cls, cache: Pool, seqs: int) -> Self:
        """Sequences with no tokens yet, which divide the cache's blocks evenly among them."""
        if not 0 < seqs < cache.num_blocks:
            raise ArgumentError(
                f"{seqs} sequences cannot share {cache.num_blocks} blocks, less the null one"
            )
        each = (cache.num_blocks - 1) // seqs
        return cls.over(1 + np.arange(seqs * each).reshape(seqs, each), cache.block_size)

    @classmethod
    def over(cls, block_tables: ArrayLike, block_size: int) -> Self:
        """Sequences with no tokens yet, and these block tables [seqs, max_blocks]."""
        tables = jnp.asarray(block_tables, jnp.int32)
        none, zeros = jnp.zeros(0, jnp.int32), jnp.zeros(len(tables) + 1, jnp.int32)
        return cls(none, none, none, zeros, zeros[1:], tables, block_size)

    def extend(self, tokens: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """The step after this one, in which each sequence gets its row of `tokens`.

        They are [seqs], or [seqs, width] with `lengths` [seqs] of them real. If it is traced,
        it cannot refuse a wrong length or a sequence that outgrows its block table. The model then
        gives that sequence NaN.
        """
        ids, (seqs, max_blocks) = jnp.asarray(tokens), self.block_tables.shape
        if ids.ndim not in (1, 2) or len(ids) != seqs or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ArgumentError(
                f"tokens is {ids.dtype}{list(ids.shape)}; expected int[{seqs}] or int[{seqs}, L]"
            )
        ids = ids.reshape(seqs, -1).astype(jnp.int32)
        width = ids.shape[1]
        counts = jnp.asarray([width] * seqs if lengths is None else lengths, jnp.int32)
        if counts.shape != (seqs,):
            raise ArgumentError(f"lengths has shape {counts.shape}; expected ({seqs},)")
        fits = (counts >= 0) & (counts <= width)
        if not isinstance(fits, jax.core.Tracer) and not fits.all():
            row = fits.argmin()
            raise ArgumentError(f"lengths[{row}] is {counts[row]}; it must be from 0 to {width}")
        ids, counts = jnp.where(fits[:, None], ids, -1), jnp.where(fits, counts, width)
        context_lens, room = self.context_lens + counts, max_blocks * self.block_size
        if not isinstance(context_lens, jax.core.Tracer) and context_lens.max() > room:
            raise ArgumentError(
                f"a sequence has {context_lens.max()} tokens, and its blocks hold {room}; use a "
                "larger cache"
            )

        query_starts = jnp.pad(arrays.running_total(counts), (1, 0))
        index = jnp.arange(ids.size, dtype=jnp.int32)
        seq, real = arrays.owners(query_starts[1:], ids.size), index < query_starts[-1]
        column = jnp.where(real, index - query_starts[seq], 0)
        positions = jnp.where(real, jnp.asarray(self.context_lens)[seq] + column, 0)
        places = jnp.minimum(positions // self.block_size, max_blocks - 1)
        blocks = jnp.where(positions < room, jnp.asarray(self.block_tables)[seq, places], 0)
        slots = blocks * self.block_size + positions % self.block_size
        flat = jnp.where(real, jnp.stack([ids[seq, column], positions, slots]), 0)
        layout = query_starts, context_lens, self.block_tables, self.block_size
        return type(self)(flat[0], flat[1], flat[2], *layout, self.planned_lens, self.adapters)

    @classmethod
    def from_chunks(
        cls, chunks: Sequence[Chunk], *, block_size: int, tokens: int, seqs: int, max_blocks: int
    ) -> Self:
        """Lays chunks out on the host, padded to `tokens` tokens and `seqs` sequences.

        Block tables are cut or padded to `max_blocks`. The chunks must be valid for the model.
        """
        ids: list[int] = []
        starts: list[int] = []
        homes: list[int] = []  # each token's block
        counts = np.zeros(seqs + 1, np.int32)
        counts[1 : len(chunks) + 1] = 1
        for chunk in chunks:
            start, own = chunk.start, chunk.tokens
            ids += own
            starts.append(start)
            if len(own) == 1:  # most are
                homes.append(chunk.blocks[start // block_size])
            else:
                counts[len(starts)], blocks = len(own), chunk.blocks
                homes += [blocks[at // block_size] for at in range(start, start + len(own))]
        query_starts, context_lens = counts.cumsum(dtype=np.int32), counts[1:].copy()
        context_lens[: len(chunks)] += np.fromiter(starts, np.int32, len(chunks))
        padded = np.zeros((3, tokens), np.int32)
        real = padded[:, : len(ids)]
        real[0] = np.fromiter(ids, np.int32, len(ids))
        real[1] = (context_lens - query_starts[1:]).repeat(counts[1:]) + np.arange(len(ids))
        real[2] = np.fromiter(homes, np.int32, len(ids)) * block_size + real[1] % block_size
        block_tables = np.zeros((seqs, max_blocks), np.int32)
        for row, chunk in enumerate(chunks if max_blocks else ()):
            block_tables[row, : len(chunk.blocks)] = chunk.blocks[:max_blocks]
        layout = query_starts, context_lens, block_tables, block_size
        return cls(padded[0], padded[1], padded[2], *layout, validated=True)
