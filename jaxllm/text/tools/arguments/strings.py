"""Which of a tool's parameters are strings, for the formats that write those with no quotes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import llguidance

from jaxllm.text.grammar import keywords, schemas
from jaxllm.text.grammar.rules import ANYTHING, Rules, quoted

Schema = Mapping[str, Any]

JSON_TYPES: dict[type, str] = {
    **{str: "string", bool: "boolean", int: "number", float: "number"},
    **{list: "array", tuple: "array", dict: "object", type(None): "null"},
}
UNDERSTOOD = {"type", "enum", "const", "pattern", "minLength", "maxLength", "anyOf", "$ref"}
ANNOTATIONS = {*schemas.NOTES, *schemas.DEFINITIONS, "deprecated"}


class BareString(NamedTuple):
    """A parameter that is a string, whose every rule a grammar can enforce on unquoted text."""

    schema: Schema
    nullable: bool


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names, with integers as numbers. Empty if it names none."""
    found = set()
    for node in _reachable(schema, root):
        named = node.get("type")
        found |= {str(name) for name in (named if isinstance(named, list) else [named]) if name}
        found |= {JSON_TYPES.get(type(value), "") for value in _choices(node) or ()}
    return {"number" if name == "integer" else name for name in found}


def bare_string(schema: Any, root: Schema) -> BareString | None:
    """None for any other parameter. A grammar then asks for JSON, with its strings in quotes."""
    types = types_of(schema, root)
    if types - {"null"} != {"string"}:
        return None
    leaves = []
    for node in _reachable(schema, root):
        rules = node.keys() - ANNOTATIONS
        refers = rules & {"anyOf", "$ref"}
        if rules - UNDERSTOOD or (refers and len(rules) > 1):
            return None
        leaves += [] if refers or node.get("type") == "null" else [node]
    if len(leaves) != 1 or not _is_expressible(leaves[0]):
        return None
    named, choices = leaves[0].get("type"), _choices(leaves[0])
    excludes_null = isinstance(named, list) and choices is not None and None not in choices
    return BareString(leaves[0], "null" in types and not excludes_null)


def text_rule(rules: Rules, schema: Schema, closing: str, tag: str, lenient: bool) -> str:
    """The rule for a bare string's text and then `closing`. The text never has `tag` in it."""
    schema = schemas.prepare(schema, lenient, None)
    if (choices := _choices(schema)) is not None:
        text = " | ".join(quoted(own) for own in choices if isinstance(own, str))
        return rules.closed(text, closing, tag)
    parts = [ANYTHING]
    if schema.keys() & {"minLength", "maxLength"}:
        parts = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    if pattern := schema.get("pattern"):
        starts, inside, ends = _without_anchors(pattern)
        whole = f"{'' if starts else '(?s:.*)'}(?:{inside}){'' if ends else '(?s:.*)'}"
        parts.append(f"/{llguidance.regex_to_lark(whole, 'dw')}/")
    return rules.closed(" & ".join(parts), closing, tag)


def _choices(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _is_expressible(schema: Schema) -> bool:
    limits = schema.keys() & {"pattern", "minLength", "maxLength"}
    if (choices := _choices(schema)) is not None:
        return not limits and any(isinstance(own, str) for own in choices)
    if not all(type(schema[key]) is (str if key == "pattern" else int) for key in limits):
        return False
    inside = _without_anchors(schema.get("pattern", ""))[1]
    return not re.search(r"[$^]", keywords.REGEX_PART.sub("", inside))


def _without_anchors(pattern: str) -> tuple[bool, str, bool]:
    """Whether a pattern starts with ^, what lies between its anchors, and whether $ ends it."""
    ends = pattern.endswith("$") and not pattern.endswith(r"\$")
    return pattern.startswith("^"), pattern[: len(pattern) - ends].removeprefix("^"), ends


def _reachable(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and those that it refers to or combines, each once."""
    waiting, seen = [schema], set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += node[key] if isinstance(node.get(key), list) else []
        if str(node.get("$ref")).startswith("#/"):
            target: Any = root
            for key in node["$ref"].split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            waiting.append(target)
