"""The tokenizer that `load` returns: texts and chats to padded arrays, and arrays back to text."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jaxllm.errors import ArgumentError
from jaxllm.images.arrays import Images, to_arrays
from jaxllm.images.prompts import PromptEncoder, tiles_of
from jaxllm.images.reader import ImageReader
from jaxllm.images.sources import MediaAccess
from jaxllm.models.vision.tower import VisionConfig
from jaxllm.text.chat.messages import Messages
from jaxllm.text.chat.template import Chat
from jaxllm.text.chat_encoder import ChatEncoder
from jaxllm.text.tokenizer import Tokenizer

Ids = NDArray[np.int32]


class ArrayTokenizer(Tokenizer):
    def __init__(
        self, folder: Path, chat_template: Path | None = None, vision: VisionConfig | None = None
    ) -> None:
        super().__init__(folder, chat_template)
        self._images = ImageReader(vision.processor, MediaAccess(), math.inf) if vision else None

    def batch(
        self, prompts: str | Sequence[str | Messages], length: int | None = None
    ) -> tuple[Ids, Ids]:
        """Returns token ids [prompts, length], padded on the right with zeros, and the lengths.

        A prompt is a text, or a list of messages for the chat template, which opens the assistant's
        turn unless the chat ends with one. `length` is by default the longest prompt's; a fixed one
        lets every batch use the same compiled program.
        """
        ids, lengths, images = self.batch_with_images(prompts, length)
        if images is not None:
            raise ArgumentError(
                "the prompts have images; use batch_with_images, which returns them"
            )
        return ids, lengths

    def batch_with_images(
        self, prompts: str | Sequence[str | Messages], length: int | None = None
    ) -> tuple[Ids, Ids, Images | None]:
        """Like `batch`, and with the `images` of the chats, for `generate` and `score`."""
        rows = list(map(self._ids, [prompts] if isinstance(prompts, str) else prompts))
        ids, lengths = _padded(rows, length)
        return ids, lengths, to_arrays(list(map(tiles_of, rows)), ids.shape[1])

    def batch_pairs(
        self, pairs: Sequence[tuple[str, str]], length: int | None = None
    ) -> tuple[Ids, Ids, Ids]:
        """Like `batch`, for a cross-encoder's queries and documents, and with `first_lengths`."""
        encode = functools.partial(self.encode, add_special_tokens=False)
        joined = [self.join_pair(encode(query), encode(document)) for query, document in pairs]
        ids, lengths = _padded([tokens for tokens, _ in joined], length)
        return ids, lengths, np.array([first for _, first in joined], np.int32)

    def decode(self, tokens: ArrayLike | Sequence[int], lengths: ArrayLike | None = None) -> Any:
        """The text of each row of tokens [..., T], in nested lists. One row gives a string.

        Tokens past `lengths` [...] are left out, and so are special ones. The text continues its
        prompt, so it keeps any leading space.
        """
        rows = np.asarray(tokens)
        if rows.ndim == 0 or (lengths is not None and np.shape(lengths) != rows.shape[:-1]):
            raise ArgumentError(
                f"tokens has shape {rows.shape}; expected [..., T], with lengths of shape [...]"
            )
        ends: Any = np.broadcast_to(rows.shape[-1] if lengths is None else lengths, rows.shape[:-1])
        if rows.ndim > 1:
            return list(map(self.decode, rows, ends))
        pieces = self.pieces()
        return b"".join(pieces[token] for token in rows[:ends].tolist()).decode(errors="replace")

    def _ids(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt)
        if not isinstance(prompt, list | tuple):
            raise ArgumentError(
                f"a prompt is a text or a list of messages, not a {type(prompt).__name__}; "
                "pass one chat as [messages]"
            )
        last = prompt[-1] if prompt else None
        answered = isinstance(last, Mapping) and last.get("role") == "assistant"
        chat = Chat(prompt, add_generation_prompt=not answered)
        return PromptEncoder(self, self._images).chat(self._chats, chat, frame=False)[0]

    @functools.cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self, self.chat_template)


def _padded(rows: Sequence[list[int]], length: int | None) -> tuple[Ids, Ids]:
    if not rows:
        raise ArgumentError("there are no prompts")
    lengths = np.array(list(map(len, rows)), np.int32)
    if length is not None and length < lengths.max():
        raise ArgumentError(
            f"prompt {lengths.argmax()} has {lengths.max()} tokens, and length is {length}"
        )
    ids = np.zeros((len(rows), length or lengths.max()), np.int32)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return ids, lengths
