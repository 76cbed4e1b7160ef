"""Arguments that each have their own tags, as in Qwen's XML calls and GLM's.

A string is written as it is, and any other value as JSON. So only the tool's schema tells the
string "12" from the number.
"""

import re
from collections.abc import Mapping
from typing import Any

from jaxllm.text.cursor import Cursor, Reading
from jaxllm.text.grammar import schemas
from jaxllm.text.grammar.rules import TAG, Rules
from jaxllm.text.parts import Arguments
from jaxllm.text.tools import json_call
from jaxllm.text.tools.arguments import strings
from jaxllm.text.tools.arguments.literals import evaluate
from jaxllm.text.tools.arguments.strings import JSON_TYPES, Schema
from jaxllm.text.tools.arguments.syntax import JsonObject, stream_string, words
from jaxllm.text.tools.tool import ANY_OBJECT, Tool

UP_TO_BRACKET = re.compile(r"[^<>\n]*")
KEY = re.compile(r"[^<>\s]([^<>\n]*[^<>\s])?")


class Tagged(JsonObject):
    def __init__(self, argument: str) -> None:
        """`argument` has {key} and {value} in it."""
        self._before, self._between, self._after = re.split("{key}|{value}", argument)
        self.starts, self.tags = (self._before,), tuple(TAG.findall(argument))
        # White space between the tags and a value is the format's, and may be missing.
        self._padding = self._between.removeprefix(self._between.rstrip())
        self._closings = self._after.rstrip(), self._after.strip()

    def read(self, cursor: Cursor, schema: Schema) -> Reading[None]:
        if not (yield from cursor.sees(self._before)):
            return (yield from super().read(cursor, schema))
        properties, opening = schema.get("properties"), "{"
        while (yield from cursor.accept(self._before)):
            key = (yield from cursor.run(UP_TO_BRACKET)).strip()
            for word in words(self._between):
                yield from cursor.accept(word)
            yield from cursor.skip(self._padding)
            cursor.say(Arguments, f"{opening}{json_call.dumps(key)}: ")
            own = properties.get(key) if isinstance(properties, Mapping) else None
            if not (yield from self._read_value(cursor, own, schema)):
                return None
            opening = ", "
        if not self._before.startswith(cursor.rest.lstrip()):  # or else it was cut short here
            cursor.say(Arguments, "}")
        return None

    def _read_value(self, cursor: Cursor, schema: Any, root: Schema) -> Reading[bool]:
        bare = strings.bare_string(schema, root)
        if bare and not bare.nullable:
            return (yield from stream_string(cursor, *self._closings))
        text, closed = yield from cursor.whole_text(*self._closings)
        if closed:
            value = _typed(text, strings.types_of(schema, root), may_be_quoted=not bare)
            cursor.say(Arguments, json_call.dumps(value))
        return bool(closed)

    def write(self, arguments: Any) -> str:
        if not isinstance(arguments, Mapping):
            return str(arguments)
        return "".join(
            f"{self._before}{key}{self._between}"
            f"{value if isinstance(value, str) else json_call.dumps(value)}{self._after}"
            for key, value in arguments.items()
        )

    def rule(self, rules: Rules, tool: Tool) -> str:
        lenient, (closing, tag) = not tool.strict, self._closings
        gap = rules.literal(self._after.removeprefix(closing))
        if tool.parameters == ANY_OBJECT:
            key = (
                rf"{rules.literal(self._before)} /[^<>\n]{{1,256}}/ {rules.literal(self._between)}"
            )
            return f"({key} {strings.text_rule(rules, {}, closing, tag, lenient)} {gap})*"
        properties = schemas.separate(tool.parameters)
        if properties is None or not all(map(KEY.fullmatch, properties)):
            return f"{super().rule(rules, tool)} {gap and f'{gap}?'}"

        def value(schema: Schema) -> str:
            if schema.keys() <= strings.ANNOTATIONS:
                return strings.text_rule(rules, {}, closing, tag, lenient)
            if not (bare := strings.bare_string(schema, schema)):
                return f"{rules.json(schema, lenient)} {rules.literal(closing)}"
            text = strings.text_rule(rules, bare.schema, closing, tag, lenient)
            return rules.either(text, bare.nullable and rules.closed('"null"', closing, tag))

        each = {
            key: f"{rules.literal(self._before + key + self._between)} {value(schema)} {gap}"
            for key, schema in properties.items()
        }
        return rules.in_order(each, tool.parameters.get("required", ()))


def _typed(text: str, types: set[str], may_be_quoted: bool) -> Any:
    """The value that a text stands for. It stays text if it is no literal of one of the types."""
    value = evaluate(text)
    is_json = value is None or json_call.loads(text) is not None
    if isinstance(value, str):
        return value if is_json and may_be_quoted else text
    if not types:  # Python's literals go too far: the text "1, 2" would be a list
        return value if is_json or isinstance(value, bool) else text
    return value if "string" not in types or JSON_TYPES[type(value)] in types else text
