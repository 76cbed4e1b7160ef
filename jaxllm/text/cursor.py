"""The input of a streaming parser, which reads text that is still arriving.

A parser is a generator written as if it had the whole text: each method here suspends it until
enough has arrived to answer. So its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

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

    def sees(self, literal: str) -> Reading[bool]:
        while len(self.rest) < len(literal) and literal.startswith(self.rest) and not self.ended:
            yield
        return self.rest.startswith(literal)

    def accept(self, literal: str) -> Reading[bool]:
        """Reads the literal and any white space before it. Reads nothing if it is not next."""
        space = yield from self.run(SPACE)
        if (yield from self.sees(literal)):
            self._take(len(literal))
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

    def prose(self, kind: PartType, marker: str | None) -> Reading[str]:
        """Emits the text up to the marker, and reads the marker.

        Returns the marker with the white space before it, or "" if the text ends without one.
        """
        while not marker or (at := self.rest.find(marker)) < 0:
            safe = len(self.rest)
            if marker and not self.ended:
                safe = len(self.rest[: start_of_partial(self.rest, marker)].rstrip())
            self.say(kind, self._take(safe))
            if self.ended:
                return ""
            yield
        before = self._take(len(self.rest[:at].rstrip()))
        self.say(kind, before)
        return self._take(at - len(before) + len(marker))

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
