"""What the host tells the forward pass, and its trip to the device as a single array."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.batch import Batch, Ints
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
    block_size: int,
    tokens: int,
    seqs: int,
    planned: NDArray[np.int32],
    adapted: bool = False,
) -> ForwardInputs:
    """`planned` has each sequence's planned length, by its row. `adapted` models have adapters."""
    batch = Batch.from_chunks(chunks, block_size=block_size, tokens=tokens, seqs=seqs, max_blocks=0)
    rows = padded([chunk.sequence.row for chunk in chunks], seqs)
    adapters = padded([chunk.sequence.adapter for chunk in chunks], seqs) if adapted else None
    return ForwardInputs(replace(batch, planned_lens=planned[rows], adapters=adapters), rows)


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
            parts.append(Chunk(chunk.sequence, tokens, chunk.start + taken, chunk.blocks, False))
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
