"""Incremental detokenization: turns new tokens into text to send, and finds stop strings."""

from codecs import utf_8_decode
from collections.abc import Container, Mapping, Sequence
from typing import Literal

from jaxllm.text.reasoning import THINK_TAGS, ReasoningFormat, Thinking


class Detokenizer:
    """Holds back an incomplete character, and any text that could still become a stop string.

    The work for a token does not depend on how many came before it. A shallow copy is a fork.
    """

    __slots__ = (
        "_held",
        "_hidden",
        "_hidden_spans",
        "_keep_stop",
        "_opens",
        "_partial",
        "_passes_all",
        "_pieces",
        "_reasoning",
        "_starts",
        "_stops",
        "stopped_by",
        "thinking",
    )

    def __init__(
        self,
        pieces: Mapping[int, bytes],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        opens: bool = False,
        thinking: Thinking = "never",
        hidden: Container[int] = (),
        reasoning: ReasoningFormat = THINK_TAGS,
    ) -> None:
        """If the output `opens` a new text, the space before its first word is dropped.

        Stop strings apply only after any reasoning. They can match the pieces of `hidden` tokens,
        which are otherwise left out of the text.
        """
        self._opens, self._reasoning = opens, reasoning
        self.stopped_by: str | None = None
        #: The state of the reasoning. It is "ended" between the reasoning and the answer, and
        #: "never" from the answer on.
        self.thinking: Thinking | Literal["ended"] = thinking
        self._pieces, self._stops, self._keep_stop, self._hidden = pieces, stops, keep_stop, hidden
        self._passes_all = False  # set once it is known that no whole character will be held back
        self._held = ""
        self._hidden_spans: tuple[tuple[int, int], ...] = ()  # positions in the held text
        # For each stop string, the earliest position in the held text where it could begin.
        self._starts = [0] * len(stops)
        # A prompt given as ids may end inside a character, which the output then completes.
        tail = b"".join(pieces[token] for token in prompt[-3:])
        self._partial = tail[utf_8_decode(tail, "replace")[1] :]

    def push(self, token: int, may_stop: bool = True) -> str:
        """Returns the text that this token releases. `stopped_by` is set if that ends it."""
        piece = self._pieces[token]
        if self._passes_all and not self._partial and piece.isascii():  # as for most tokens
            return piece.decode()
        data = self._partial + piece
        text, used = utf_8_decode(data, "replace")
        self._partial = data[used:]
        if self._opens and text:
            text, self._opens = text.removeprefix(" "), False
        if not self._stops and self.thinking == "never" and not self._hidden:
            self._passes_all = not self._opens
            return text
        self._held += text
        if token in self._hidden:
            end = len(self._held)
            self._hidden_spans += ((end - len(piece.decode()), end),)
        reasoning = self._pass_reasoning()
        return reasoning + self._pass_answer(may_stop) if self.thinking == "never" else reasoning

    def flush(self) -> str:
        """Returns the text that was held back. Call it when no more tokens will follow."""
        if self.stopped_by:
            return ""
        return self._release(len(self._held)) + self._partial.decode(errors="replace")

    def _pass_reasoning(self) -> str:
        released, tags = "", self._reasoning
        if self.thinking == "maybe":
            start = self._held.lstrip()[: len(tags.opening)]
            if start == tags.opening:
                self.thinking = "begun"
            elif not tags.opening.startswith(start):
                self.thinking = "ended" if tags.before_answer else "never"
        if self.thinking == "begun":
            if (at := self._held.find(tags.closing)) < 0:
                return self._release(start_of_partial(self._held, tags.closing))
            if any(tags.closing in stop for stop in self._stops):  # only the reasoning is wanted
                self.thinking = "never"
                return self._release(at)
            self.thinking, released = "ended", self._release(at + len(tags.closing))
        if self.thinking == "ended" and (header_end := tags.before_answer):
            if (at := self._held.find(header_end)) < 0:
                return released + self._release(start_of_partial(self._held, header_end))
            self.thinking, released = "never", released + self._release(at + len(header_end))
        elif self.thinking == "ended":
            released += self._release(len(self._held) - len(self._held.lstrip()))
            self.thinking = "never" if self._held else "ended"
        return released

    def _pass_answer(self, may_stop: bool) -> str:
        text, searches = self._held, list(zip(self._stops, self._starts, strict=True))
        matches = [
            (at, len(stop)) for stop, start in searches if (at := text.find(stop, start)) >= 0
        ]
        if matches and may_stop:
            at, length = min(matches)
            self.stopped_by = text[at : at + length]
            return self._release(at) + (self.stopped_by if self._keep_stop else "")
        starts = [start_of_partial(text, stop, start) for stop, start in searches]
        safe = min(starts, default=len(text))
        self._starts = [start - safe for start in starts]
        return self._release(safe)

    def _release(self, count: int) -> str:
        """Takes the first characters of the held text, and leaves out the hidden ones."""
        text, self._held = self._held[:count], self._held[count:]
        if spans := self._hidden_spans:
            for start, end in reversed(spans):
                text = text[:start] + text[end:]
            self._hidden_spans = tuple(
                (max(a - count, 0), b - count) for a, b in spans if b > count
            )
        return text


def start_of_partial(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending of `text` that begins `stop` starts; len(text) if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, earliest))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
