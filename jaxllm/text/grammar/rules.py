"""Builds a grammar, rule by rule, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jaxllm.text.grammar import schemas

ANYTHING = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text)


class Rules:
    """Each method returns an expression that other rules can use."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = (f"{name}{how}: {body}" for (body, how), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def define(self, body: str, how: str = "") -> str:
        return self._names.setdefault((body, how), f"rule{len(self._names)}")

    def tag(self, text: str) -> str:
        """Matches a tag. A special token cannot be spelt out in a grammar, so its id is used."""
        token = self._special_id(text)
        return quoted(text) if token is None else f"<[{token}]>"

    def through(self, text: str, before: str = ANYTHING) -> str:
        """Matches `before`, up to and including the first occurrence of the tag `text`."""
        if self._special_id(text) is None:
            return self.define(f"{before} {quoted(text)}", "[lazy]")
        return self.define(f"{before} {self.tag(text)}")

    def json(self, schema: Mapping[str, Any], lenient: bool) -> str:
        prepared = schemas.prepare(schema, lenient, schemas.WHITESPACE)
        return self.define(f"%json {json.dumps(prepared)}")
