"""The scheduler's side of images: a step has a budget of patches for the vision tower to encode.

Without it, a few tokens of a step could stand for seconds of the tower's work.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

MAX_TILES = 32  # in a step


class PlacedTile(Protocol):
    """A part of an image that the tower encodes alone, at its place in a prompt."""

    @property
    def span(self) -> range:
        """Its positions."""

    @property
    def key(self) -> bytes:
        """A digest of its pixels."""

    @property
    def num_patches(self) -> int: ...


T = TypeVar("T", bound=PlacedTile)


def overlapping(tiles: Sequence[T], start: int, stop: int) -> Iterator[T]:
    return (tile for tile in tiles if tile.span.start < stop and start < tile.span.stop)


@dataclass(slots=True)
class PatchBudget:
    """What is left for one step. Its first tile always fits."""

    patches: int
    num_tiles: int = 0

    def fit(self, tiles: Sequence[PlacedTile], start: int, count: int) -> int:
        """How many of `count` tokens from `start` come before the first tile that does not fit."""
        left = self.patches
        for number, tile in enumerate(overlapping(tiles, start, start + count), self.num_tiles):
            left -= tile.num_patches
            if number and (left < 0 or number == MAX_TILES):
                return max(tile.span.start - start, 0)
        return count

    def spend(self, tiles: Sequence[PlacedTile], start: int, count: int) -> None:
        for tile in overlapping(tiles, start, start + count):
            self.patches -= tile.num_patches
            self.num_tiles += 1
