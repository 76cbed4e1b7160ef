"""Prompt lookup: guesses that a sequence will go on as it did after the same tokens before.

A step computes the guesses behind the sequence's last token, and draws a token after each as it
always would. Guesses count only as far as those draws agree, so they never change the output.
"""

import itertools
from array import array
from dataclasses import dataclass

MATCHES = (3, 4, 6, 8, 12, 16)  # lengths of the endings that are looked for
TOKEN_BYTES = array("i").itemsize


@dataclass(frozen=True)
class Drafting:
    most: int = 0  # guesses for one sequence in one step
    # A step of up to this many tokens spends its time on reading the weights, and so has
    # arithmetic to spare.
    cheap_tokens: int = 0

    @property
    def largest_step(self) -> int:
        return max(self.cheap_tokens, self.most + 1) if self.most else 0

    def room(self, num_tokens: int) -> int:
        """For guesses, in a step that has this many tokens without them."""
        return self.largest_step - num_tokens if 4 * num_tokens <= self.cheap_tokens else 0


class NgramProposer:
    """One sequence's. The longer an ending has been seen before, the more it guesses."""

    __slots__ = "_doubt", "_text"

    def __init__(self) -> None:
        self._text = bytearray()  # its tokens, which `rfind` searches at the speed of C
        self._doubt = 0  # how many of MATCHES are too short to trust

    def draft(self, tokens: list[int], known: int, skipped: int, most: int) -> list[int]:
        """What may follow the `known` tokens, and the `skipped` ones that are being drawn."""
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

    def judge(self, accepted: int) -> None:
        self._doubt = max(self._doubt - 1, 0) if accepted else min(self._doubt + 1, len(MATCHES))
