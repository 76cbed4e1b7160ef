"""Custom tools, which take free text. The model sees each as a function of one string.

A grammar for that text has to hold inside a JSON string, where llguidance enforces only a regular
expression. So a Lark grammar is turned into one.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from jaxllm.errors import RequestError
from jaxllm.text.grammar.lark import lark_to_regex

INPUT = "input"
WAY_OUT = "; a custom tool's grammar is not enforced if you move it from `format` to `description`"


def as_function(tool: Mapping[str, Any], where: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The function that the model is shown, and the schema that its arguments are held to."""
    wanted = tool.get("format")
    grammar = wanted.get("grammar") if isinstance(wanted, Mapping) else None
    shown = enforced = {"type": "string"}
    if isinstance(grammar, Mapping) and (source := str(grammar.get("definition") or "")):
        try:
            pattern = source if grammar.get("syntax") == "regex" else lark_to_regex(source)
        except (ValueError, RecursionError) as error:
            reason = "a rule contains itself" if isinstance(error, RecursionError) else error
            message = f"cannot enforce the grammar of {where}, since {reason}{WAY_OUT}"
            raise RequestError(message, where) from None
        shown = shown | {"description": f"Follows this grammar:\n{source}"}
        enforced = enforced | {"pattern": f"^(?:{pattern})$"}
    function = {"name": tool.get("name"), "description": tool.get("description"), "strict": True}
    return function | {"parameters": _taking(shown)}, _taking(enforced)


def input_of(arguments: str) -> str:
    """The text that a call passes to the tool. It is empty if the call was cut short."""
    try:
        return str(msgspec.json.decode(arguments)[INPUT])
    except (msgspec.DecodeError, KeyError, TypeError):
        return ""


def _taking(text: dict[str, str]) -> dict[str, Any]:
    return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
