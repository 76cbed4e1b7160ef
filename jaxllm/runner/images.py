"""Runs the vision tower for a step's images, and keeps its results for later steps and requests.

Before the forward pass, the embeddings of the step's image tokens are copied into one array, with a
row for each of the step's tokens. So the forward programs are the same for any images.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.batch import ImageInputs
from jaxllm.images.prompts import PlacedTile, rope_offsets
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.vision.tower import VisionConfig
from jaxllm.ops.planning import Pass, PassShape, StepPlanner
from jaxllm.scheduler.images import MAX_TILES, overlapping
from jaxllm.scheduler.step import Chunk

FEWEST_TOKENS = 64  # of a bucket. A smaller tile is cheap enough with padding.
CACHED_BYTES = 256 << 20  # of embeddings, beside room for the largest tile's
WITH_SPANS = "spans"  # a bucket of the forward pass


def tile_buckets(model: Decoder, max_model_len: int) -> list[int]:
    """The numbers of tokens that the tower is compiled for."""
    if model.config.vision is None:
        return []
    fewest, most = model.config.vision.processor.token_range
    *smaller, largest = model.backend.buckets(min(most, max_model_len))
    return [*(size for size in smaller if size >= max(fewest, FEWEST_TOKENS)), largest]


def longest_span(model: Decoder) -> int:
    """The most tokens of an image that all see each other, or 0 if they attend causally."""
    vision = model.config.vision
    is_whole = vision is not None and any(map(vision.sees_ahead, model.config.kinds))
    return int(vision.processor.token_range[1]) if is_whole else 0


def cache_bytes(model: Decoder, max_model_len: int) -> int:
    buckets = tile_buckets(model, max_model_len)
    return CACHED_BYTES + 4 * buckets[-1] * int(model.config.vision.output_size) if buckets else 0


def new_cache(model: Decoder, max_model_len: int) -> MutableMapping[bytes, jax.Array]:
    """The tiles' embeddings by their keys. All hosts make the same calls, and so keep the same."""
    return cachetools.LRUCache(cache_bytes(model, max_model_len), lambda array: array.nbytes)


def encode(model: Decoder, tower: Params, patches: jax.Array, grid: jax.Array) -> Any:
    return model.apply({"params": {"vision": tower}}, patches, grid, method="encode_tile")


def place(staged: jax.Array, embeddings: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(rows[:, None] < 0, staged, embeddings[rows.clip(0)])


def placements(
    chunks: Sequence[Chunk], size: int
) -> Iterator[tuple[PlacedTile, NDArray[np.int32]]]:
    """Each tile that the chunks have a part of, with its row for each of `size` tokens, or -1."""
    first = 0
    for chunk in chunks:
        start, stop = chunk.start, chunk.start + len(chunk.tokens)
        for tile in overlapping(chunk.sequence.tiles, start, stop):
            low, high = max(start, tile.span.start), min(stop, tile.span.stop)
            rows = np.full(size, -1, np.int32)
            own = tile.rows[low - tile.span.start : high - tile.span.start]
            rows[first + low - start : first + high - start] = own
            yield tile, rows
        first += stop - start


def image_inputs(
    vision: VisionConfig, chunks: Sequence[Chunk], size: int, offset: int, has_spans: bool
) -> ImageInputs:
    """Those of a pass with room for `size` tokens, which starts at the step's token `offset`."""
    rows = np.full(size, -1, np.int32)
    offsets = np.zeros((size, 3), np.int32) if vision.mrope_section else None
    spans = np.zeros((MAX_TILES, 3), np.int32) if has_spans else None
    if not any(chunk.sequence.tiles for chunk in chunks):
        return ImageInputs(rows, None, offsets, spans)
    for _, own in placements(chunks, size):
        rows[own >= 0] = offset + np.flatnonzero(own >= 0)
    first = 0
    for chunk in chunks:
        count, tiles = len(chunk.tokens), chunk.sequence.tiles
        if tiles and offsets is not None:
            offsets[first : first + count] = rope_offsets(tiles, chunk.start, chunk.start + count)
        first += count
    if spans is not None and (found := _spans(chunks)):
        spans[: len(found)] = found
    return ImageInputs(rows, None, offsets, spans)


class SpanPlanner:
    """Adds a forward program for the steps in which an image's tokens all see each other.

    That takes a second call of attention in each layer, which no other step should pay for. The
    inner planner must not cut steps.
    """

    max_offset = 0

    def __init__(self, planner: StepPlanner) -> None:
        self._planner = planner
        *_, largest = planner.buckets.values()
        self.buckets: Mapping[Any, PassShape] = {**planner.buckets, WITH_SPANS: largest}

    def split(self, chunks: Sequence[Any], num_tokens: int) -> list[Pass]:
        if _spans(chunks):
            return [Pass(WITH_SPANS, num_tokens)]
        return self._planner.split(chunks, num_tokens)

    def scratch_bytes(self, expert_bytes: int) -> int:
        return self._planner.scratch_bytes(expert_bytes)


def _spans(chunks: Sequence[Chunk]) -> list[tuple[int, int, int]]:
    return [
        (index, span.start, span.stop)
        for index, chunk in enumerate(chunks)
        for span in chunk.sequence.whole
        if span.start < chunk.start + len(chunk.tokens) and chunk.start < span.stop
    ]
