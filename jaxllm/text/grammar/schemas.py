"""Prepares a client's JSON schema for llguidance."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm.errors import RequestError
from jaxllm.text.grammar import keywords

MAX_DEPTH = 100  # levels of JSON, or about 50 nested objects; llguidance reads at most 128
# White space is bounded, or a weak model can write spaces until it runs out of tokens.
WHITESPACE = r"\x20|\n[\x20\t]{0,32}"

DEFINITIONS = ("$defs", "definitions")
COMBINERS = {"anyOf", "oneOf", "$ref"}
NOTES = {"title", "description", "$schema", "examples", "default"}


def deeper_than(value: Any, limit: int) -> bool:
    """Whether a JSON value has more than `limit` levels of objects and arrays."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for children in inner for child in children if type(child) in (dict, list)]
    return bool(level)


def check_depth(schema: Mapping[str, Any]) -> None:
    if deeper_than(schema, MAX_DEPTH):
        raise RequestError(f"a JSON schema is nested more than {MAX_DEPTH} levels deep")


def prepare(schema: Mapping[str, Any], lenient: bool, whitespace: str | None) -> dict[str, Any]:
    """A copy of the schema for llguidance. If `lenient`, unenforceable keywords are ignored."""
    check_depth(schema)
    own: dict[str, Any] = _copy(schema)
    nodes = list(_subschemas(own))
    options = own.get("x-guidance")
    given = options if isinstance(options, dict) else {}
    keywords.prune(nodes, lenient or given.get("lenient") is True)
    # Models go on inventing keys unless an object ends with its properties. But closing the parts
    # of an intersection could leave nothing that satisfies them all.
    if not any("allOf" in n or ("properties" in n and COMBINERS & n.keys()) for n in nodes):
        for node in filter(_has_only_named_properties, nodes):
            node["additionalProperties"] = False
    spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    return own | {"x-guidance": spacing | {"lenient": lenient} | given}


def separate(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """Splits an object's schema into one for each property, or None if that would lose rules."""
    plain = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *NOTES}
    closable = {key: value for key, value in schema.items() if key != "additionalProperties"}
    if schema.keys() - plain or not _has_only_named_properties(closable, or_none=True):
        return None
    inside = tuple(f"#/{key}/" for key in DEFINITIONS)
    if not all(str(n["$ref"]).startswith(inside) for n in _subschemas(schema) if "$ref" in n):
        return None
    properties = schema["properties"]
    if not all(isinstance(own, dict) for own in properties.values()):
        return None
    return {name: definitions(schema) | own for name, own in properties.items()}


def definitions(schema: Mapping[str, Any]) -> dict[str, Any]:
    """What a part of this schema needs beside it, for its references to hold."""
    return {key: schema[key] for key in DEFINITIONS if key in schema}


def _has_only_named_properties(node: Mapping[str, Any], or_none: bool = False) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    if node.keys() & {"additionalProperties", "patternProperties", "minProperties"}:
        return False
    named = all(isinstance(name, str) and name in properties for name in required)
    return named and bool(properties or or_none)


def _subschemas(node: Any) -> Iterator[Any]:
    if isinstance(node, list):
        for child in node:
            yield from _subschemas(child)
    elif isinstance(node, Mapping):
        yield node
        for key in ("properties", "patternProperties", *DEFINITIONS):
            if isinstance(node.get(key), dict):
                yield from _subschemas(list(node[key].values()))
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _subschemas(node.get(key))


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(child) for key, child in value.items()}
    return list(map(_copy, value)) if isinstance(value, list | tuple) else value
