"""Llama 3.1 and later: {"name": "f", "parameters": {"x": 1}}, perhaps after <|python_tag|>."""

from collections.abc import Container, Mapping, Sequence

from jaxllm.text.cursor import Cursor, Reading
from jaxllm.text.grammar.rules import Rules
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall, ToolFormat
from jaxllm.text.tools.tool import Tool


class Llama3Json(ToolFormat):
    marker = "<|python_tag|>"
    bare = "{"

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        return json_call.read_all(cursor, None, ";")

    def read_bare(self, cursor: Cursor, names: Container[str]) -> Reading[bool]:
        return json_call.read_all(cursor, names, ";")

    def write(self, calls: Sequence[PastCall]) -> str:
        return "; ".join(json_call.write(call, "parameters") for call in calls)

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        call = json_call.rule(rules, tools, "parameters")
        return f'{call} (("; " | "\\n") {call})*' if parallel else call
