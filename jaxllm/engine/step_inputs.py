"""What the host tells each of a step's programs, and its trip to the device as a single array."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.batch import Batch, Ints
from jaxllm.sampling import RowSettings
from jaxllm.scheduler.sequence import Chunk

T = TypeVar("T")


class ForwardInputs(NamedTuple):
    batch: Batch  # without block tables, which stay on the device
    table_rows: Ints  # [seqs] where each sequence's table is
    wanted: Ints  # [seqs] the tokens whose successors are sampled


class HeadInputs(NamedTuple):
    settings: RowSettings
    live: Ints  # []


def forward_inputs(
    chunks: Sequence[Chunk], block_size: int, tokens: int, seqs: int
) -> ForwardInputs:
    batch = Batch.from_chunks(chunks, block_size=block_size, tokens=tokens, seqs=seqs, max_blocks=0)
    ends = batch.query_starts[1:].tolist()
    wanted = [end - 1 for end, chunk in zip(ends, chunks, strict=False) if chunk.samples]
    rows = [chunk.sequence.table_row for chunk in chunks]
    return ForwardInputs(batch, _padded(rows, seqs), _padded(wanted, seqs))


def head_inputs(chunks: Sequence[Chunk], rows: int) -> HeadInputs:
    """For the chunks that sample."""
    samplers = [chunk.sequence.sampler for chunk in chunks]
    seeds = _padded([sampler.seed for sampler in samplers], rows, ">u8")
    settings = RowSettings(
        _padded([sampler.temperature for sampler in samplers], rows, np.float32),
        _padded([sampler.top_k for sampler in samplers], rows),
        _padded([sampler.top_p for sampler in samplers], rows, np.float32),
        seeds.view(">u4").astype(np.uint32).reshape(rows, 2),
        _padded([chunk.start + len(chunk.tokens) for chunk in chunks], rows),
    )
    return HeadInputs(settings, np.array(len(chunks), np.int32))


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


def _padded(values: Sequence[float], size: int, dtype: Any = np.int32) -> NDArray[Any]:
    padded = np.zeros(size, dtype)
    padded[: len(values)] = values
    return padded
