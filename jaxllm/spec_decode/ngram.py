"""The n-gram proposer, also called prompt lookup.

It drafts the tokens that followed the last time that the sequence ended as it does now.
"""

import itertools
from array import array
from typing import ClassVar

MATCHES = (3, 4, 6, 8, 12, 16)  # lengths of the endings that are looked for
TOKEN_BYTES = array("i").itemsize


class NgramProposer:
    """The longer the ending that has been seen before, the more tokens it drafts."""

    ALWAYS_DRAFTS: ClassVar[bool] = False
    __slots__ = "_doubt", "_text"

    def __init__(self) -> None:
        self._text = bytearray()  # its tokens, which `rfind` searches at the speed of C
        self._doubt = 0  # how many of MATCHES are too short to trust

    def propose(self, tokens: list[int], known: int, skipped: int, most: int) -> list[int]:
        text, source, count = self._text, 0, 0
        text += array("i", tokens[len(text) // TOKEN_BYTES : known]).tobytes()
        for length in MATCHES[min(self._doubt + skipped, len(MATCHES) - 1) :]:
            found = text.rfind(text[-length * TOKEN_BYTES :], 0, len(text) - TOKEN_BYTES)
            if found < 0 or found % TOKEN_BYTES:
                break
            source, count = found // TOKEN_BYTES + length, 2 * (length - skipped - 2)
        end = skipped + (most if count >= MATCHES[-1] else min(count, most))
        following = itertools.cycle(tokens[source : min(source + end, known)])
        return list(itertools.islice(following, skipped, end))

    def observe(self, accepted: int) -> None:
        self._doubt = max(self._doubt - 1, 0) if accepted else min(self._doubt + 1, len(MATCHES))
