"""Constrained decoding: rules that mask out tokens, on the host, before each one is sampled.

Bans and thinking budgets are here. The constraint for grammars is in structured_output.py.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Protocol, Self

from jaxllm.text.detokenizer import Detokenizer


class Constraint(Protocol):
    """Tracks one output, and says which tokens may come next in it."""

    def mask(self, stop_ids: Iterable[int] = ()) -> bytes:
        """A bitmask of the tokens that may come next, with token 0 in the lowest bit."""

    def advance(self, token: int, stops: bool = False) -> bool:
        """Consumes a token, and returns whether the output is complete.

        If the token `stops` the output, it is not part of the constrained text.
        """

    def fork(self) -> Self: ...


class Bans:
    """Rules out a token that would complete a banned sequence, or repeat an n-gram."""

    def __init__(self, vocab_size: int, words: Iterable[Sequence[int]], ngram_size: int) -> None:
        self._ngram_size = ngram_size
        # Each token is kept as one character, so that Python's string search does the work.
        self._history = ""
        # The last token of each banned sequence, keyed by the tokens before it.
        self._endings: dict[str, set[int]] = {}
        for word in words:
            self._endings.setdefault(_as_text(word[:-1]), set()).add(word[-1])
        self._usual = self._without(_all_but_padding(vocab_size), self._endings.pop("", set()))
        self._lengths = set(map(len, self._endings))

    def after(self, prompt: Iterable[int]) -> Self:
        forked = self.fork()
        forked._history = _as_text(prompt)
        return forked

    def mask(self, stop_ids: Iterable[int] = ()) -> bytes:
        history = self._history
        banned = set[int]().union(*(self._endings.get(history[-n:], ()) for n in self._lengths))
        if self._ngram_size == 1:
            banned.update(map(ord, set(history)))
        elif 1 < self._ngram_size <= len(history):
            start, at = history[1 - self._ngram_size :], -1
            while (at := history.find(start, at + 1, -1)) >= 0:
                banned.add(ord(history[at + len(start)]))
        return self._without(self._usual, banned)

    @staticmethod
    def _without(mask: bytes, banned: Iterable[int]) -> bytes:
        """Clears the bits of the banned tokens, unless that would leave no token at all."""
        bits = bytearray(mask)
        for token in banned:
            bits[token // 8] &= ~(1 << token % 8)
        return bytes(bits) if bits.count(0) < len(bits) else mask

    def advance(self, token: int, stops: bool = False) -> bool:
        self._history += chr(token)
        return False

    def fork(self) -> Self:
        return copy.copy(self)


class ThinkingBudget:
    """Limits reasoning: once its budget is spent, only the tag that ends it may follow."""

    def __init__(
        self, vocab_size: int, budget: int, ending: Sequence[int], detokenizer: Detokenizer
    ) -> None:
        """`ending` has that tag's tokens. `detokenizer` tells when the output is reasoning."""
        self._left, self._ending = budget, ending
        self._detokenizer = detokenizer
        self._anything = _all_but_padding(vocab_size)

    def mask(self, stop_ids: Iterable[int] = ()) -> bytes:
        if self._left > 0 or self._detokenizer.thinking != "begun" or not self._ending:
            return self._anything
        return (1 << self._ending[0]).to_bytes(len(self._anything), "little")

    def advance(self, token: int, stops: bool = False) -> bool:
        if self._detokenizer.thinking == "begun":
            if self._left <= 0 and self._ending and token == self._ending[0]:
                self._ending = self._ending[1:]
            self._left -= 1
        self._detokenizer.push(token)
        return False

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._detokenizer = copy.copy(self._detokenizer)
        return forked


class AllOf:
    """Applies several constraints, of which the earlier ones take priority.

    A constraint is skipped for one token if it would rule out all that the earlier ones allow.
    """

    def __init__(self, constraints: Sequence[Constraint]) -> None:
        self._constraints = constraints

    def mask(self, stop_ids: Iterable[int] = ()) -> bytes:
        first, *others = (constraint.mask(stop_ids) for constraint in self._constraints)
        allowed = int.from_bytes(first, "little")
        for other in others:
            allowed = allowed & int.from_bytes(other, "little") or allowed
        return allowed.to_bytes(len(first), "little")

    def advance(self, token: int, stops: bool = False) -> bool:
        complete = [constraint.advance(token, stops) for constraint in self._constraints]
        return any(complete)

    def fork(self) -> Self:
        return type(self)([constraint.fork() for constraint in self._constraints])


def combine(constraints: Sequence[Constraint]) -> Constraint | None:
    return AllOf(constraints) if len(constraints) > 1 else next(iter(constraints), None)


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _all_but_padding(vocab_size: int) -> bytes:
    """A mask that allows the whole vocabulary. Masks are padded to whole 32-bit words."""
    return ((1 << vocab_size) - 1).to_bytes(-(-vocab_size // 32) * 4, "little")
