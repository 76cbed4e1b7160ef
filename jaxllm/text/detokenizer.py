"""Turns a sequence's new tokens into text that is safe to send, and finds its stop strings."""

from codecs import utf_8_decode
from collections.abc import Mapping, Sequence


class Detokenizer:
    """Holds back an incomplete character, and any text that could still become a stop string.

    The work for a token does not depend on how many came before it. A shallow copy is a fork.
    """

    __slots__ = (
        "_held",
        "_keep_stop",
        "_opens",
        "_partial",
        "_pieces",
        "_starts",
        "_stops",
        "stopped_by",
    )

    def __init__(
        self,
        pieces: Mapping[int, bytes],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        opens: bool = False,
    ) -> None:
        """If the output `opens` a text of its own, the space before its first word is dropped."""
        self._opens = opens
        self.stopped_by: str | None = None
        self._pieces, self._stops, self._keep_stop = pieces, stops, keep_stop
        self._held = ""
        self._starts = [0] * len(stops)  # in the held text, before which each can no longer begin
        # A prompt given as ids may end inside a character, which the output then completes.
        tail = b"".join(pieces[token] for token in prompt[-3:])
        self._partial = tail[utf_8_decode(tail, "replace")[1] :]

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token releases. Once `stopped_by` is set, the output is complete."""
        data = self._partial + self._pieces[token]
        text, used = utf_8_decode(data, "replace")
        self._partial = data[used:]
        if self._opens and text:
            text, self._opens = text.removeprefix(" "), False
        if not self._stops:
            return text
        text, searches = self._held + text, list(zip(self._stops, self._starts, strict=True))
        matches = [
            (at, len(stop)) for stop, start in searches if (at := text.find(stop, start)) >= 0
        ]
        if matches and may_stop:
            at, length = min(matches)
            self.stopped_by, self._held = text[at : at + length], ""
            return text[: at + length if self._keep_stop else at]
        starts = [start_of_partial(text, stop, start) for stop, start in searches]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, now that no token follows."""
        return "" if self.stopped_by else self._held + self._partial.decode(errors="replace")


def start_of_partial(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending of `text` that begins `stop` starts; len(text) if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, earliest))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
