"""The interface of a way to write arguments, and the plainest way: a JSON object."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxllm.text.cursor import Cursor, Reading
from jaxllm.text.grammar.rules import TAG, Rules
from jaxllm.text.parts import Arguments
from jaxllm.text.tools import json_call
from jaxllm.text.tools.tool import Tool


class Syntax:
    """Each also reads a JSON object, which its grammar asks for if it cannot express a schema."""

    starts: tuple[str, ...] = ()  # what arguments may start with, beside a brace
    tags: tuple[str, ...] = ()  # which may be special tokens

    def read(self, cursor: Cursor, schema: Mapping[str, Any]) -> Reading[None]:
        """Emits the arguments as JSON. If the text ends early, so does the JSON."""
        raise NotImplementedError

    def write(self, arguments: Any) -> str:
        raise NotImplementedError

    def rule(self, rules: Rules, tool: Tool) -> str:
        raise NotImplementedError


class JsonObject(Syntax):
    def read(self, cursor: Cursor, schema: Mapping[str, Any]) -> Reading[None]:
        if (yield from cursor.sees("{")):
            yield from cursor.value(functools.partial(cursor.say, Arguments))
        else:
            cursor.say(Arguments, "{}")

    def write(self, arguments: Any) -> str:
        return json_call.dumps(arguments)

    def rule(self, rules: Rules, tool: Tool) -> str:
        return rules.json(tool.schema, lenient=not tool.strict)


def words(text: str) -> list[str]:
    """The tags and words of a format's text. A parser takes any white space between them."""
    return [word for piece in TAG.split(text) for word in piece.split()]


def stream_string(cursor: Cursor, *closings: str) -> Reading[bool]:
    """Emits the text up to a closing tag as a JSON string. False if the text ends before one."""
    cursor.say(Arguments, '"')
    closed = yield from cursor.until(
        lambda text: cursor.say(Arguments, json_call.dumps(text)[1:-1]), *closings
    )
    cursor.say(Arguments, '"' if closed else "")
    return bool(closed)
