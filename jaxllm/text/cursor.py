"""The input of a streaming parser, which reads text that is still arriving.

A parser is a generator written as if it had the whole text: each method here suspends it until
enough has arrived to answer. So its result cannot depend on how the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar, cast

from jaxllm.text.detokenizer import start_of_partial
from jaxllm.text.parts import Arguments, Part, Text, Thought

T = TypeVar("T")
Reading = Generator[None, None, T]
PartType = type[Text] | type[Thought] | type[Arguments]

SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self) -> None:
        self.rest = ""  # what has arrived and has not been read
        self.ended = False
        self.parts: list[Part] = []  # the parsed parts, which the caller takes
        self.in_reasoning = False  # whether the parser is now reading reasoning
        self._tentative: list[str] | None = None  # what was read since `attempt` began

    def emit(self, part: Part) -> None:
        """Outputs a part. After this, the attempt in progress can no longer be undone."""
        self._tentative = None
        self.parts.append(part)

    def say(self, kind: PartType, text: str) -> None:
        if text:
            self.emit(kind(text))

    def attempt(self, reading: Reading[bool]) -> Reading[bool]:
        """Runs a parser, and puts back what it read if it fails before it emits anything."""
        self._tentative = []
        succeeded = yield from reading
        taken, self._tentative = self._tentative, None
        if taken is None or succeeded:
            return True
        self.rest = "".join(taken) + self.rest
        return False

    def peek(self, parser: Callable[["Cursor"], Reading[T]]) -> Reading[T]:
        """Runs a parser on a copy of the text, so that it reads and emits nothing."""
        copy, copied = Cursor(), 0
        reading = parser(copy)
        while True:
            copy.rest, copy.ended = copy.rest + self.rest[copied:], self.ended
            copied = len(self.rest)
            try:
                next(reading)
            except StopIteration as stop:
                return cast(T, stop.value)
            yield

    def sees(self, literal: str) -> Reading[bool]:
        while len(self.rest) < len(literal) and literal.startswith(self.rest) and not self.ended:
            yield
        return self.rest.startswith(literal)

    def skip(self, literal: str) -> Reading[bool]:
        """Reads the literal, if it is next."""
        if is_next := (yield from self.sees(literal)):
            self._take(len(literal))
        return is_next

    def accept(self, literal: str) -> Reading[bool]:
        """Reads the literal and any white space before it. Reads nothing if it is not next."""
        space = yield from self.run(SPACE)
        if (yield from self.skip(literal)):
            return True
        self.rest = space + self.rest
        if self._tentative is not None:
            self._tentative.pop()
        return False

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads the longest run of these characters."""
        while True:
            match = characters.match(self.rest)
            end = match.end() if match else 0
            if end < len(self.rest) or self.ended:
                return self._take(end)
            yield

    def until(
        self, sink: Callable[[str], object], *markers: str, trims: bool = False
    ) -> Reading[str]:
        """Gives `sink` the text up to the first of the markers, and reads that marker.

        Returns the marker, or "" if the text ends without one. If it `trims`, the white space
        before the marker goes with the marker.
        """

        def text_before(end: int) -> str:
            return self._take(len(self.rest[:end].rstrip()) if trims else end)

        while not (found := [(at, m) for m in markers if (at := self.rest.find(m)) >= 0]):
            if self.ended or not markers:
                sink(self._take(len(self.rest)))
            else:
                sink(text_before(min(start_of_partial(self.rest, marker) for marker in markers)))
            if self.ended:
                return ""
            yield
        at, marker = min(found)
        sink(before := text_before(at))
        return self._take(at - len(before) + len(marker))

    def prose(self, kind: PartType, *markers: str) -> Reading[str]:
        """Like `until`, for text that is emitted, and trimmed."""
        return self.until(functools.partial(self.say, kind), *markers, trims=True)

    def whole_text(self, *markers: str) -> Reading[tuple[str, str]]:
        """Returns the text up to the first of the markers, and what `until` does."""
        pieces: list[str] = []
        marker = yield from self.until(pieces.append, *markers)
        return "".join(pieces), marker

    def value(self, sink: Callable[[str], object], quotes: str = '"') -> Reading[None]:
        """Reads one value of JSON or Python, by its brackets and quotes alone.

        A "<" outside a string ends it too, so that a missing bracket does not hide a closing tag.
        """
        depth, quote, escaped = 0, "", False
        while True:
            end = None
            for at, char in enumerate(self.rest):
                if quote:
                    quote = "" if char == quote and not escaped else quote
                    escaped = char == "\\" and not escaped
                elif char in quotes:
                    quote = char
                elif char in "{[(":
                    depth += 1
                elif char == "<" or (not depth and char in ",:}])"):
                    end = at
                elif char in "}])" and not (depth := depth - 1):
                    end = at + 1
                if end is not None:
                    break
            sink(self._take(len(self.rest) if end is None else end))
            if end is not None or self.ended:
                return
            yield

    def whole_value(self, quotes: str = '"') -> Reading[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append, quotes)
        return "".join(pieces).strip()

    def _take(self, count: int) -> str:
        taken, self.rest = self.rest[:count], self.rest[count:]
        if self._tentative is not None:
            self._tentative.append(taken)
        return taken
