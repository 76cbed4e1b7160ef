"""Turns a sequence's new tokens into text that is safe to send, and finds its stop strings."""

import codecs
from collections.abc import Callable, Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back an incomplete character, and any text that could still become a stop string.

    The work for a token does not depend on how many came before it.
    """

    def __init__(
        self, token_bytes: Callable[[int], bytes], prompt: Sequence[int], stops: Sequence[str] = ()
    ) -> None:
        self.stopped = False
        self._token_bytes = token_bytes
        self._stops = stops
        self._held = ""
        self._utf8 = _Utf8Decoder("replace")
        # A prompt given as ids may end inside a character, which the output then completes.
        self._utf8.decode(b"".join(map(token_bytes, prompt[-3:])))

    def push(self, token: int) -> str:
        """The text that this token releases. Once `stopped` is set, the output is complete."""
        text = self._held + self._utf8.decode(self._token_bytes(token))
        matches = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, now that no token follows."""
        return "" if self.stopped else self._held + self._utf8.decode(b"", final=True)


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; len(text) if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
