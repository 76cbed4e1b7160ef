"""A call as one JSON object, {"name": ..., "arguments": {...}}, which three formats share."""

import functools
import json
from collections.abc import Container, Sequence
from typing import Any

from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar.rules import Rules
from jaxllm.text.parts import Arguments, Call
from jaxllm.text.tools.format import PastCall
from jaxllm.text.tools.tool import Tool

ARGUMENT_KEYS = ("arguments", "parameters")


def read(cursor: Cursor, names: Container[str] | None) -> Reading[bool]:
    """Reads one call. Arguments that follow the name are emitted as they arrive."""
    if not (yield from cursor.accept("{")):
        return False
    name, arguments, called = None, None, False
    while True:
        key = loads((yield from cursor.whole_value()))
        if not isinstance(key, str) or not (yield from cursor.accept(":")):
            break
        if names is not None and not called and key not in ("name", "type", *ARGUMENT_KEYS):
            return False  # this JSON is an answer, not a call
        yield from cursor.run(SPACE)
        if key in ARGUMENT_KEYS and name and not called and (yield from cursor.sees("{")):
            yield from stream(cursor, name)
            called = True
        else:
            source = yield from cursor.whole_value()
            value = loads(source)
            if key == "name" and not called:
                if not isinstance(value, str) or (names is not None and value not in names):
                    return False
                name = value
            elif key in ARGUMENT_KEYS:
                arguments = (value if isinstance(value, str) else source) if value else "{}"
        if not (yield from cursor.accept(",")):
            break
    closed = yield from cursor.accept("}")
    # With no marker, a name alone may well be an answer.
    if called or not (name and closed and (arguments or names is None)):
        return called
    cursor.emit(Call(name))
    cursor.emit(Arguments(arguments or "{}"))
    return True


def read_all(cursor: Cursor, names: Container[str] | None, separator: str) -> Reading[bool]:
    """Reads one call or more. The separators between them may be missing."""

    def read_next() -> Reading[bool]:
        yield from cursor.accept(separator)
        return (yield from read(cursor, names))

    called = yield from read(cursor, names)
    while called and (yield from cursor.attempt(read_next())):
        pass
    return called


def stream(cursor: Cursor, name: str) -> Reading[None]:
    """Emits a call whose arguments are next."""
    cursor.emit(Call(name))
    yield from cursor.value(functools.partial(cursor.say, Arguments))


def write(call: PastCall, key: str = "arguments") -> str:
    return dumps({"name": call.name, key: call.arguments})


def rule(rules: Rules, tools: Sequence[Tool], key: str = "arguments") -> str:
    """The rule for a call of any of the tools.

    It is a JSON schema, since only then can it share its opening "{" with a JSON answer.
    """

    def call(tool: Tool) -> str:
        # With an id of its own, the tool's references still lead into its own schema.
        arguments = {"$id": "urn:tool", **tool.schema}
        fields: dict[str, Any] = {"properties": {"name": {"const": tool.name}, key: arguments}}
        fields |= {"required": ["name", key], "additionalProperties": False}
        return rules.json({"type": "object", **fields}, lenient=not tool.strict)

    return rules.define(" | ".join(map(call, tools)))


def loads(source: str) -> Any:
    """Parses JSON. Returns None if it is invalid, or holds infinity or half a character."""
    try:
        value = json.loads(source)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
