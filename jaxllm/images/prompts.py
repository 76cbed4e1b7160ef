"""Puts images into a prompt: their tokens, where each tile's embeddings go, and their positions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import RequestError
from jaxllm.images.processor import Token
from jaxllm.images.reader import ImageReader, ProcessedImage, Tile
from jaxllm.text.chat.messages import leave_out_images, take_images
from jaxllm.text.chat.template import Chat
from jaxllm.text.chat_encoder import ChatEncoder, Expansions
from jaxllm.text.reply import ReplyForm
from jaxllm.text.tokenizer import Tokenizer

ONLY_TEXT = (
    "an image needs a vision-language model with its vision tower loaded, and this model reads "
    "only text"
)


class PlacedTile(NamedTuple):
    tile: Tile
    span: range  # of positions, from its first token to its last
    rows: NDArray[np.int32]  # for each of those, the row of the tile's embeddings, or -1 for text

    @property
    def key(self) -> bytes:
        return self.tile.key

    @property
    def num_patches(self) -> int:
        return len(self.tile.patches)


class ImagePrompt(list[int]):
    """A prompt's token ids, of which some stand for the embeddings of tiles."""

    tiles: tuple[PlacedTile, ...] = ()


def tiles_of(prompt: object) -> tuple[PlacedTile, ...]:
    return prompt.tiles if isinstance(prompt, ImagePrompt) else ()


@dataclass(frozen=True)
class PromptEncoder:
    """Encodes prompts that may have images.

    A placeholder is expanded as text, as in transformers, since what comes of it may merge with the
    text beside it. Each run of image tokens is one token until the end.
    """

    tokenizer: Tokenizer
    reader: ImageReader | None  # None if the model reads only text
    salt: bytes = b""
    most: float = math.inf  # as in `Tokenizer.encode`

    def chat(self, encoder: ChatEncoder, chat: Chat, frame: bool) -> tuple[list[int], ReplyForm]:
        """With `frame`, the tokenizer adds its special tokens."""
        images, expansions = list[ProcessedImage](), None
        if chat.has_images:
            try:
                chat, images, expansions = self._take_images(chat)
            except RequestError:
                kept = leave_out_images(chat.messages, self._readable)
                if kept == chat.messages:
                    raise
                chat = replace(chat, messages=kept)
                if chat.has_images:
                    chat, images, expansions = self._take_images(chat)
        tokens, form = encoder.encode(chat, self.most, expansions)
        tokens = self.tokenizer.with_special_tokens(tokens) if frame else tokens
        return self._place(tokens, images) if images else tokens, form

    def text(self, text: str, sources: Sequence[Any]) -> list[int]:
        """The text has the model's own placeholder for each image."""
        images, (placeholder, texts) = self._read(sources)
        first, *rest = text.split(placeholder)
        if len(rest) != len(images):
            message = f"the prompt has {len(images)} images, and {placeholder} {len(rest)} times"
            raise RequestError(message, "prompt")
        text = first + "".join(map(str.__add__, texts, rest))
        return self._place(self.tokenizer.encode(text, most=self.most), images)

    def _take_images(self, chat: Chat) -> tuple[Chat, list[ProcessedImage], Expansions]:
        messages, sources = take_images(chat.messages)
        return replace(chat, messages=messages), *self._read(sources)

    def _readable(self, sources: list[Any]) -> list[bool]:
        return self.reader.readable(sources, self.salt) if self.reader else [False] * len(sources)

    def _read(self, sources: Sequence[Any]) -> tuple[list[ProcessedImage], Expansions]:
        if self.reader is None:
            raise RequestError(ONLY_TEXT, "messages")
        processor, entry = self.reader.processor, self.tokenizer.entry

        def spell(piece: str | Token | int) -> str:
            if isinstance(piece, str):
                return piece
            return entry(piece.id if isinstance(piece, Token) else processor.image_token_id)

        images = self.reader.read(sources, self.salt, self.most)
        texts = ["".join(map(spell, image.plan.pieces)) for image in images]
        return images, Expansions(entry(processor.placeholder_id), texts)

    def _place(self, tokens: list[int], images: list[ProcessedImage]) -> ImagePrompt:
        assert self.reader
        image_token = self.reader.processor.image_token_id
        runs = [piece for image in images for piece in image.plan.pieces if isinstance(piece, int)]
        if tokens.count(image_token) != len(runs):
            name = self.tokenizer.entry(image_token)
            raise RequestError(f"the prompt has {name} where there is no image", "prompt")
        is_image = np.array(tokens) == image_token
        counts = np.ones(len(tokens), np.int64)
        counts[is_image] = runs
        prompt = ImagePrompt(np.repeat(tokens, counts).tolist())
        tiles = [tile for image in images for tile in image.tiles]
        ends = list(itertools.accumulate(tile.num_tokens for tile in tiles))
        positions = np.split(np.flatnonzero(is_image.repeat(counts)), ends[:-1])
        prompt.tiles = tuple(map(_placed, tiles, positions))
        return prompt


def _placed(tile: Tile, positions: NDArray[np.intp]) -> PlacedTile:
    span = range(positions[0], positions[-1] + 1)
    rows = np.full(len(span), -1, np.int32)
    rows[positions - span.start] = np.arange(len(positions))
    return PlacedTile(tile, span, rows)


def rope_offsets(tiles: Sequence[PlacedTile], start: int, stop: int) -> NDArray[np.int32]:
    """[stop - start, 3] what M-RoPE adds to these positions, for time, height and width.

    An image's tokens count rows and columns from where it starts, and the text after it goes on
    from the highest of those.
    """
    offsets, shift = np.zeros((stop - start, 3), np.int32), 0
    for tile, span, _ in tiles:
        height, width = tile.grid
        if inside := range(max(start, span.start), min(stop, span.stop)):
            index = np.arange(inside.start - span.start, inside.stop - span.start)
            places = np.stack([0 * index, index // width, index % width], axis=1)
            offsets[inside.start - start : inside.stop - start] = shift + places - index[:, None]
        shift += max(height, width) - len(span)
        offsets[max(span.stop - start, 0) :] = shift
    return offsets
