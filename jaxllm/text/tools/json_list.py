"""Granite 3 and the older Mistrals: a marker, and then a JSON list of calls."""

from collections.abc import Mapping, Sequence

from jaxllm.text.cursor import Cursor, Reading
from jaxllm.text.grammar.rules import Rules
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall, ToolFormat
from jaxllm.text.tools.tool import Tool


class JsonList(ToolFormat):
    def __init__(self, marker: str) -> None:
        self.marker = marker

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        if not (yield from cursor.accept("[")):
            return False
        called = yield from json_call.read_all(cursor, None, ",")
        yield from cursor.accept("]")
        return called

    def write(self, calls: Sequence[PastCall]) -> str:
        return f"{self.marker}[{', '.join(map(json_call.write, calls))}]"

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        call = json_call.rule(rules, tools)
        return f'" "? "[" {call} (", " {call})* "]"' if parallel else f'" "? "[" {call} "]"'
