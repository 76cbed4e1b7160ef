"""Calls as Python writes them, [f(x=1), g()]: LFM2, Olmo 3, and some templates for Llama."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar import schemas
from jaxllm.text.grammar.rules import Rules, quoted
from jaxllm.text.parts import Arguments, Call
from jaxllm.text.tools import json_call
from jaxllm.text.tools.arguments.literals import evaluate
from jaxllm.text.tools.format import PastCall, ToolFormat
from jaxllm.text.tools.tool import ANY_OBJECT, NAME, Tool

TO_BRACKET = re.compile(r"[^)]*")
KEYWORD = re.compile(r"[\w-]*")


class Pythonic(ToolFormat):
    def __init__(self, marker: str | None = None, closer: str = "", listed: bool = True) -> None:
        """If calls are not `listed`, they have no square brackets, and each has its own line."""
        self.marker, self.bare = marker, None if marker else "["
        self.tags, self._closer, self._listed = (closer,) if closer else (), closer, listed

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        return self._read(cursor, None)

    def read_bare(self, cursor: Cursor, names: Container[str]) -> Reading[bool]:
        return self._read(cursor, names)

    def _read(self, cursor: Cursor, names: Container[str] | None) -> Reading[bool]:
        listed = yield from cursor.accept("[")
        if not (listed or self.marker) or not (yield from _read_call(cursor, names)):
            return False
        while (yield from cursor.attempt(_read_call(cursor, names))):
            pass
        for ending in (",", "]", *self.tags):
            yield from cursor.accept(ending)
        return True

    def write(self, calls: Sequence[PastCall]) -> str:
        each = [f"{call.name}({_write_arguments(call.arguments)})" for call in calls]
        body = f"[{', '.join(each)}]" if self._listed else "\n".join(each)
        return f"{self.marker or ''}{body}{self._closer}"

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        call = rules.define(
            " | ".join(f'{quoted(t.name + "(")} {_arguments_rule(rules, t)} ")"' for t in tools)
        )
        separator = quoted(", " if self._listed else "\n")
        calls = f"{call} ({separator} {call})*" if parallel else call
        calls = f'"[" {calls} "]"' if self._listed else calls
        return " ".join([calls, *map(rules.tag, self.tags)])


def _read_call(cursor: Cursor, names: Container[str] | None) -> Reading[bool]:
    """Emits a call's arguments one by one, as JSON. If the text ends early, so does the JSON."""
    yield from cursor.accept(",")
    yield from cursor.run(SPACE)
    name = yield from cursor.run(NAME)
    if not name or (names is not None and name not in names) or not (yield from cursor.accept("(")):
        return False
    cursor.emit(Call(name))
    opening = "{"
    while not (yield from cursor.accept(")")):
        yield from cursor.run(SPACE)
        if (yield from cursor.accept("**")):
            found = evaluate((yield from cursor.whole_value("\"'")))
        else:
            keyword = yield from cursor.run(KEYWORD)
            if not keyword or not (yield from cursor.accept("=")):
                rest = yield from cursor.run(TO_BRACKET)
                yield from cursor.accept(")")
                cursor.say(Arguments, opening + keyword + rest)  # not JSON, which the client sees
                return True
            found = {keyword: evaluate((yield from cursor.whole_value("\"'")))}
        yield from cursor.run(SPACE)
        if not cursor.rest:  # the value may be cut short
            return True
        if found and isinstance(found, dict):
            cursor.say(Arguments, opening + json_call.dumps(found)[1:-1])
            opening = ", "
        yield from cursor.accept(",")
    cursor.say(Arguments, "{}" if opening == "{" else "}")
    return True


def _write_arguments(arguments: Any) -> str:
    if not isinstance(arguments, Mapping):
        return str(arguments)
    return ", ".join(f"{key}={json_call.dumps(value)}" for key, value in arguments.items())


def _arguments_rule(rules: Rules, tool: Tool) -> str:
    """The rule for keyword arguments with JSON values.

    If the schema has rules beyond its properties, the arguments are one object after **.
    """
    if tool.parameters == ANY_OBJECT:
        argument = rules.define(f"/[A-Za-z0-9_-]+=/ {rules.json({}, lenient=True)}")
        return f'({argument} (", " {argument})*)?'
    properties = schemas.separate(tool.parameters)
    if properties is None or not all(name and KEYWORD.fullmatch(name) for name in properties):
        return f'"**" {rules.json(tool.schema, lenient=not tool.strict)}'
    each = {
        name: f"{quoted(name + '=')} {rules.json(schema, lenient=not tool.strict)}"
        for name, schema in properties.items()
    }
    return rules.in_order(each, tool.parameters.get("required", ()), ", ")
