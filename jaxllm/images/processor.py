"""ImageProcessor: how a family resizes and cuts a picture, and what stands for it in a prompt."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = Annotated[int, msgspec.Meta(gt=0, le=1 << 15)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
# It has no bounds, since msgspec corrupts memory if a union has those beside a tuple.
Colours = float | tuple[float, float, float]
Shape = tuple[int, int]  # a height and a width


class Token(NamedTuple):
    id: int


class ImagePlan(NamedTuple):
    """What becomes of a picture of some size. A *tile* is a part that the tower encodes alone."""

    tiles: list[Shape]  # in pixels
    # What replaces the template's placeholder. A number stands for so many image tokens.
    pieces: list[str | Token | int]


class ImageProcessor(msgspec.Struct, frozen=True, kw_only=True):
    """Its fields are those of preprocessor_config.json, but for the first four."""

    patch_size: int
    merge_size: int  # a square of so many patches on a side becomes one token
    image_token_id: int
    placeholder_id: int  # the token that the chat template writes for an image

    do_resize: Literal[True] = True
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Colours = 0.5
    image_std: Colours = 0.5

    def __post_init__(self) -> None:
        if not np.isfinite(np.add(self.image_mean, self.image_std)).all():
            raise ValueError("image_mean and image_std must be finite")
        if self.do_normalize and not np.all(self.image_std):
            raise ValueError("image_std has a zero")

    @classmethod
    def settings(cls) -> list[str]:
        """The fields that config.json does not decide, which are those that have a default."""
        return [field.name for field in msgspec.structs.fields(cls) if not field.required]

    def plan(self, height: int, width: int) -> ImagePlan:
        raise NotImplementedError

    @property
    def token_range(self) -> tuple[int, int]:
        """The fewest tokens that a tile usually has, and the most that it can have."""
        raise NotImplementedError

    def cut(self, image: Image.Image) -> list[Image.Image]:
        """Returns the tiles of `plan`."""
        return [self.resize(image, tile) for tile in self.plan(image.height, image.width).tiles]

    def resize(self, image: Image.Image, shape: Shape) -> Image.Image:
        return image.resize(shape[::-1], self.resample)

    def grid(self, tile: Shape) -> Shape:
        """A tile's rows and columns of tokens."""
        side = self.patch_size * self.merge_size
        return tile[0] // side, tile[1] // side

    def num_tokens(self, tile: Shape) -> int:
        return math.prod(self.grid(tile))

    def patches(self, tile: Image.Image) -> NDArray[np.uint8]:
        """[patches, 3 * patch_size ** 2], in which the patches of each token are consecutive."""
        size, merge = self.patch_size, self.merge_size
        rows, columns = self.grid((tile.height, tile.width))
        pixels = np.asarray(tile)[: rows * merge * size, : columns * merge * size]
        squares = pixels.reshape(rows, merge, size, columns, merge, size, 3)
        return squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * size * size)

    def normalization(self) -> tuple[Any, Any]:
        """For each of a patch's values, what to multiply it by and then what to add."""
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0, 1)
        factor = self.rescale_factor if self.do_rescale else 1
        terms = factor / np.array(std), -np.array(mean) / np.array(std)
        scale, shift = (np.broadcast_to(x, 3).repeat(self.patch_size**2) for x in terms)
        return scale.astype(np.float32), shift.astype(np.float32)
