"""Gemma 4's arguments: JSON whose keys have no quotes, and whose strings lie between two tags.

Nothing in a string is escaped: {city:<|"|>Oslo<|"|>,days:[1,2]}.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar import schemas
from jaxllm.text.grammar.rules import Rules, quoted
from jaxllm.text.parts import Arguments
from jaxllm.text.tools import json_call
from jaxllm.text.tools.arguments import strings
from jaxllm.text.tools.arguments.literals import evaluate
from jaxllm.text.tools.arguments.strings import Schema
from jaxllm.text.tools.arguments.syntax import Syntax, stream_string
from jaxllm.text.tools.tool import ANY_OBJECT, Tool

QUOTE = '<|"|>'
WORD = re.compile(r"[^\[\]{}<:,]*")
KEY = re.compile(r'[^\[\]{}<:,"\s]([^\[\]{}<:,]*[^\[\]{}<:,\s])?')
SCALAR = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"
DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1, ",": 0, ":": 0}
ABOUT_ARRAYS = {"type", "items", "minItems", "maxItems", *strings.ANNOTATIONS}


class GemmaObject(Syntax):
    tags = (QUOTE,)

    def read(self, cursor: Cursor, schema: Schema) -> Reading[None]:
        if not (yield from cursor.skip("{")):
            cursor.say(Arguments, "{}")
            return
        cursor.say(Arguments, "{")
        depth = 1
        while depth:
            yield from cursor.run(SPACE)
            if (yield from cursor.skip(QUOTE)):
                yield from stream_string(cursor, QUOTE)
            elif (yield from cursor.sees('"')):
                yield from cursor.value(functools.partial(cursor.say, Arguments))
            elif word := (yield from cursor.run(WORD)).strip():
                is_key = yield from cursor.sees(":")
                cursor.say(Arguments, json_call.dumps(word if is_key else evaluate(word)))
            elif (mark := cursor.rest[:1]) in DEPTHS:
                yield from cursor.skip(mark)
                cursor.say(Arguments, mark if DEPTHS[mark] else f"{mark} ")
                depth += DEPTHS[mark]
            else:  # the call's closing tag, or the end of the text
                return

    def write(self, arguments: Any) -> str:
        return _write(arguments) if isinstance(arguments, Mapping) else str(arguments)

    def rule(self, rules: Rules, tool: Tool) -> str:
        if tool.parameters == ANY_OBJECT:
            return _free_object_rule(rules, _any_value_rule(rules))
        schemas.check_depth(tool.parameters)
        native = _object_rule(rules, tool.parameters, not tool.strict)
        return native or rules.json(tool.schema, lenient=not tool.strict)


def _write(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, Mapping):
        keys = {key: key if KEY.fullmatch(key) else _write(key) for key in value}
        return f"{{{','.join(f'{keys[key]}:{_write(own)}' for key, own in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return json_call.dumps(value)


def _value_rule(rules: Rules, schema: Schema, lenient: bool) -> str:
    if schema.keys() <= strings.ANNOTATIONS:
        return _any_value_rule(rules)
    if bare := strings.bare_string(schema, schema):
        return rules.either(_string_rule(rules, bare.schema, lenient), bare.nullable and '"null"')
    native = None
    if schema.get("type") == "object":
        native = _object_rule(rules, schema, lenient)
    elif schema.get("type") == "array":
        native = _array_rule(rules, schema, lenient)
    return native or rules.json(schema, lenient)


def _string_rule(rules: Rules, schema: Schema, lenient: bool) -> str:
    return f"{rules.tag(QUOTE)} {strings.text_rule(rules, schema, QUOTE, QUOTE, lenient)}"


def _object_rule(rules: Rules, schema: Schema, lenient: bool) -> str | None:
    """The keys are in alphabetical order, in which the template shows them to the model."""
    properties = schemas.separate(schema)
    if properties is None or not all(map(KEY.fullmatch, properties)):
        return None
    each = {
        key: f"{quoted(f'{key}:')} {_value_rule(rules, properties[key], lenient)}"
        for key in sorted(properties, key=str.lower)
    }
    return rules.define(f'"{{" {rules.in_order(each, schema.get("required", ()), ",")} "}}"')


def _array_rule(rules: Rules, schema: Schema, lenient: bool) -> str | None:
    items, least, most = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems")
    is_counted = type(least) is int and (most is None or (type(most) is int and most > 0))
    if schema.keys() - ABOUT_ARRAYS or not isinstance(items, dict) or not is_counted:
        return None
    item = _value_rule(rules, schemas.definitions(schema) | items, lenient)
    counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    listed = item if most == 1 else f'{item} ("," {item}){counts}'
    return rules.define(f'"[" ({listed}){"" if least else "?"} "]"')


def _any_value_rule(rules: Rules) -> str:
    name = "any_value"
    array = f'"[" ({name} ("," {name})*)? "]"'
    choices = _string_rule(rules, {}, lenient=True), SCALAR, _free_object_rule(rules, name), array
    return rules.define(" | ".join(choices), name=name)


def _free_object_rule(rules: Rules, value: str) -> str:
    member = rf"/[\w.$-]{{1,256}}:/ {value}"
    return rules.define(f'"{{" ({member} ("," {member})*)? "}}"')
