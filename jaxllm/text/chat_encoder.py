"""Turns a chat into token ids, in which only the template can have made control tokens."""

import functools
import math
from typing import NamedTuple

from jaxllm.errors import RequestError
from jaxllm.text.chat.control_tokens import ControlTokens, Escaper
from jaxllm.text.chat.template import Chat, ChatTemplate, RefusedError
from jaxllm.text.encoding import SealedEncoder
from jaxllm.text.reply import ReplyForm
from jaxllm.text.tokenizer import Tokenizer, well_formed


class Expansions(NamedTuple):
    """The token that a template writes for an image, and the text that replaces each in turn."""

    placeholder: str
    texts: list[str]


class ChatEncoder:
    """A chat whose texts spell no control token gets exactly the ids that transformers gives."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self.template = tokenizer, template

    def prepare(self) -> None:
        """Builds the sealed encoder now, so that no request has to wait for it."""
        if self.template.default or self.template.for_tools:
            self._sealed  # noqa: B018

    def encode(
        self, chat: Chat, most: float = math.inf, images: Expansions | None = None
    ) -> tuple[list[int], ReplyForm]:
        """Returns the prompt's ids and the form of the reply.

        The tokenizer adds no special token of its own. `most` is as in `Tokenizer.encode`.
        """
        tokenizer = self._tokenizer
        if isinstance(chat.messages, str):
            prompt, form = self.template.render(chat)
            return tokenizer.encode(prompt, add_special_tokens=False, most=most), form
        if images:
            return self._encode_with_images(chat, most, images)
        try:
            prompt, form = self.template.render(chat)
        except RefusedError:  # the template may have mistaken the client's text for a token
            escaper = Escaper(self._controls, "")
            escaped, form = self.template.render(chat, escaper)
            return self._encode_parts(escaper.split(escaped), most), form
        tokens = tokenizer.encode(prompt, add_special_tokens=False, most=most)
        escaper = Escaper(self._controls, prompt)
        parts = escaper.split(self.template.render(chat, escaper, unescaped=prompt)[0])
        # Compare ids, not texts: a normalizer can turn other characters into a control token.
        ids = self._control_ids
        if [ids[token] for token in tokens if token in ids] != parts[1::2]:
            tokens = self._encode_parts(parts, most)
        return tokens, form

    def _encode_with_images(
        self, chat: Chat, most: float, images: Expansions
    ) -> tuple[list[int], ReplyForm]:
        escaper = Escaper(self._controls, self.template.render(chat)[0])
        escaped, form = self.template.render(chat, escaper)
        first, *rest = escaped.split(images.placeholder)
        if len(rest) != len(images.texts):
            raise RequestError(
                f"the chat has {len(images.texts)} images, and the chat template shows {len(rest)}",
                "messages",
            )
        escaped = first + "".join(map(str.__add__, images.texts, rest))
        return self._encode_parts(escaper.split(escaped), most), form

    def _encode_parts(self, parts: list[str], most: float) -> list[int]:
        return self._sealed.encode(list(map(well_formed, parts)), most)

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._tokenizer.added_tokens, self.template.written())

    @functools.cached_property
    def _control_ids(self) -> dict[int | None, str]:
        return {self._tokenizer.token_id(text): text for text in self._controls.all}

    @functools.cached_property
    def _sealed(self) -> SealedEncoder:
        return SealedEncoder(self._tokenizer.description, self._controls.all)
