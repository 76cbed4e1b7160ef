"""What the host tells the forward pass, and its trip to the device as a single array."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from jaxllm.batch import Batch, BlockTables, Ints, StateSlots
from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.specs import Recurrent
from jaxllm.ops.planning import Pass
from jaxllm.scheduler.step import Chunk

T = TypeVar("T")


class ForwardInputs(NamedTuple):
    batch: Batch  # without block tables, which stay on the device
    rows: Ints  # [seqs] each sequence's row in the device's tables
    offset: Ints | None = None  # [] of its first token in the step, if a step may have many passes


def forward_inputs(
    chunks: Sequence[Chunk],
    *,
    layout: CacheLayout,
    tokens: int,
    seqs: int,
    planned: NDArray[np.int32],
    adapted: bool = False,
) -> ForwardInputs:
    """`planned` has each sequence's planned length, by its row. `adapted` models have adapters."""
    size = layout.block_size
    batch = Batch.from_chunks(chunks, block_size=size, tokens=tokens, seqs=seqs, max_blocks=0)
    rows = padded([chunk.sequence.row for chunk in chunks], seqs)
    adapters = padded([chunk.sequence.adapter for chunk in chunks], seqs) if adapted else None
    groups = None  # the first group follows the batch's own tables
    if len(layout.groups) > 1:
        makers = (_state_slots if isinstance(g.spec, Recurrent) else _slots for g in layout.groups)
        groups = tuple(make(chunks, i, batch) if i else None for i, make in enumerate(makers))
    batch = replace(batch, planned_lens=planned[rows], adapters=adapters, groups=groups)
    return ForwardInputs(batch, rows)


def _slots(chunks: Sequence[Chunk], group: int, batch: Batch) -> BlockTables:
    size = batch.block_size
    blocks = [
        chunk.tables[group][position // size]
        for chunk in chunks
        for position in range(chunk.start, chunk.start + len(chunk.tokens))
    ]
    slots = padded(blocks, len(batch.tokens)) * size + batch.positions % size
    return BlockTables(slots, batch.block_tables)


def _state_slots(chunks: Sequence[Chunk], group: int, batch: Batch) -> StateSlots:
    """A chunk may be one pass's part of a longer one, and so start or end at a checkpoint."""
    reads, writes = padded([], len(batch.context_lens)), padded([], len(batch.tokens))
    first = 0
    for seq, chunk in enumerate(chunks):
        start, count, own = chunk.start, len(chunk.tokens), chunk.tables[group][0]
        reads[seq], writes[first + count - 1] = own if start else 0, own
        for (index, position), slot in chunk.checkpoints.items() if chunk.checkpoints else ():
            if index == group and position == start:
                reads[seq] = slot
            elif index == group and start < position <= start + count:
                writes[first + position - start - 1] = slot
        first += count
    return StateSlots(reads, writes)


def cut_chunks(chunks: list[Chunk], passes: list[Pass]) -> Iterator[tuple[int, list[Chunk]]]:
    """For each pass, the index in the step of its first chunk, and its parts of the chunks."""
    if len(passes) == 1:
        yield 0, chunks
        return
    index = taken = 0  # the next token is chunks[index].tokens[taken]
    for _, wanted in passes:
        first, parts = index, []
        while wanted:
            chunk = chunks[index]
            tokens = chunk.tokens[taken : taken + wanted]
            parts.append(structs.replace(chunk, tokens=tokens, start=chunk.start + taken))
            wanted, taken = wanted - len(tokens), taken + len(tokens)
            if taken == len(chunk.tokens):
                index, taken = index + 1, 0
        yield first, parts


def pack(inputs: Any) -> NDArray[np.int32]:
    """A pytree of arrays with 32-bit elements, end to end."""
    return np.concatenate([leaf.ravel().view(np.int32) for leaf in jax.tree.leaves(inputs)])


def unpack(packed: jax.Array, like: T) -> T:
    leaves = jax.tree.leaves(like)
    ends = np.cumsum([leaf.size for leaf in leaves])
    parts = [
        packed[end - leaf.size : end].view(leaf.dtype).reshape(leaf.shape)
        for leaf, end in zip(leaves, ends, strict=True)
    ]
    inputs: T = jax.tree.unflatten(jax.tree.structure(like), parts)
    return inputs


def padded(values: Sequence[int], size: int) -> NDArray[np.int32]:
    array = np.zeros(size, np.int32)
    array[: len(values)] = values
    return array
