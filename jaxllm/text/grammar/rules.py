"""Builds a grammar, rule by rule, in llguidance's dialect of Lark."""

import json
import re
import time
from collections.abc import Callable, Container, Mapping
from typing import Any, Literal

import llguidance

from jaxllm.errors import RequestError
from jaxllm.text.grammar import schemas

ANYTHING = "/(?s:.*)/"
MAX_GRAMMAR_BYTES = 2 << 20
SECONDS = 10  # for building one
TAG = re.compile(r"(<[^<>=\s]+>)")  # a part of a format's text that may be a special token


def check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the grammar is over {MAX_GRAMMAR_BYTES >> 20} MiB")


def quoted(text: str) -> str:
    return json.dumps(text)


class Rules:
    """Each method returns an expression that other rules can use."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._names: dict[tuple[str, str], str] = {}
        self._size, self._deadline = 0, time.thread_time() + SECONDS

    def source(self, start: str) -> str:
        rules = (f"{name}{how}: {body}" for (body, how), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def define(self, body: str, how: str = "", name: str = "") -> str:
        """A rule needs a `name` of its own only to refer to itself."""
        # The rule of each property may repeat a schema's definitions, or go through them again.
        self._size += 0 if (body, how) in self._names else len(body)
        check_size(self._size)
        if time.thread_time() > self._deadline:
            raise RequestError(f"the tools' schemas take over {SECONDS} s to turn into a grammar")
        return self._names.setdefault((body, how), name or f"rule{len(self._names)}")

    def either(self, *choices: str | Literal[False] | None) -> str:
        return self.define(" | ".join(choice for choice in choices if choice))

    def in_order(
        self, parts: Mapping[str, str], required: Container[str], between: str = ""
    ) -> str:
        """Matches the parts in order. Those whose keys are not `required` may be left out."""
        # The rules for the remaining parts: `first` if none came before them, and otherwise `rest`.
        first = rest = '""'
        for key, part in reversed(list(parts.items())):
            part = self.define(part)
            if key in required:
                first = self.define(f"{part} {rest}")
                rest = self.define(f"{self.literal(between)} {first}")
            else:
                first = self.define(f"{part} {rest} | {first}")
                rest = self.define(f"({self.literal(between)} {part})? {rest}")
        return first

    def literal(self, text: str) -> str:
        """Matches a text that may have tags in it."""
        parts, plain = [], ""
        for piece in TAG.split(text):
            if TAG.fullmatch(piece) and self._special_id(piece) is not None:
                parts += [quoted(plain), self.tag(piece)] if plain else [self.tag(piece)]
                plain = ""
            else:
                plain += piece
        return " ".join([*parts, quoted(plain)] if plain else parts)

    def tag(self, text: str) -> str:
        """Matches a tag. A special token cannot be spelt out in a grammar, so its id is used."""
        token = self._special_id(text)
        return quoted(text) if token is None else f"<[{token}]>"

    def through(self, text: str, before: str = ANYTHING) -> str:
        """Matches `before`, up to and including the first occurrence of the tag `text`."""
        if self._special_id(text) is None:
            return self.define(f"{before} {quoted(text)}", "[lazy]")
        return self.define(f"{before} {self.tag(text)}")

    def closed(self, terminal: str, closing: str, tag: str) -> str:
        """Matches a text that does not have `tag` in it, and then `closing`, which ends in that."""
        spelt = llguidance.regex_to_lark(re.sub(r"([|\[\]])", r"\\\1", tag))
        text = f"(({terminal}) & ~/(?s:.*){spelt}(?s:.*)/)"
        name = f"TEXT{len(self._names)}"
        if self._special_id(tag) is None:
            return self.define(self.define(f"{text} {quoted(closing)}", name=name), "[lazy]")
        padded = f"{text} {quoted(padding)}" if (padding := closing.removesuffix(tag)) else text
        return f"{self.define(padded, name=name)} {self.tag(tag)}"

    def json(self, schema: Mapping[str, Any], lenient: bool) -> str:
        prepared = schemas.prepare(schema, lenient, schemas.WHITESPACE)
        return self.define(f"%json {json.dumps(prepared)}")
