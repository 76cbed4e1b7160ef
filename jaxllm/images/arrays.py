"""The images of a padded batch of prompts as arrays, which `generate` and `score` take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxllm.images.prompts import PlacedTile, rope_offsets


class Images(NamedTuple):
    """The images of prompts [B, L]. It is a pytree, and so may be an argument of `jax.jit`."""

    patches: Any  # uint8 [tiles, patches, values], padded to the largest tile
    grids: Any  # [tiles, 2] each one's rows and columns of tokens
    rows: Any  # [B, L] which of all tiles' embeddings replaces each token's own, or -1
    rope_offsets: Any  # [B, L, 3]
    spans: Any  # [B, most tiles, 2] where each of a prompt's tiles starts and ends


def to_arrays(prompts: Sequence[Sequence[PlacedTile]], width: int) -> Images | None:
    tiles = list({placed.key: placed.tile for own in prompts for placed in own}.values())
    if not tiles:
        return None
    largest = max(tiles, key=lambda tile: tile.num_tokens)
    patches = np.zeros((len(tiles), *largest.patches.shape), np.uint8)
    for padded, tile in zip(patches, tiles, strict=True):
        padded[: len(tile.patches)] = tile.patches
    firsts = {tile.key: index * largest.num_tokens for index, tile in enumerate(tiles)}
    rows = np.full((len(prompts), width), -1, np.int32)
    spans = np.zeros((len(prompts), max(map(len, prompts)), 2), np.int32)
    for row, own in enumerate(prompts):
        for index, (tile, span, places) in enumerate(own):
            rows[row, span.start : span.stop] = np.where(places < 0, -1, firsts[tile.key] + places)
            spans[row, index] = span.start, span.stop
    offsets = np.stack([rope_offsets(own, 0, width) for own in prompts])
    return Images(patches, np.array([tile.grid for tile in tiles], np.int32), rows, offsets, spans)
