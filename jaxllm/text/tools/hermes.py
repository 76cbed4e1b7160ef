"""Hermes, Qwen and SmolLM3: <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>."""

from collections.abc import Mapping, Sequence

from jaxllm.text.cursor import Cursor, Reading
from jaxllm.text.grammar.rules import Rules
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall, ToolFormat
from jaxllm.text.tools.tool import Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    marker = OPEN
    tags = (CLOSE,)

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        if called := (yield from json_call.read(cursor, None)):
            yield from cursor.accept(CLOSE)
        return called

    def write(self, calls: Sequence[PastCall]) -> str:
        return "\n".join(f"{OPEN}\n{json_call.write(call)}\n{CLOSE}" for call in calls)

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        call = rules.define(f'"\\n"? {json_call.rule(rules, tools)} "\\n"? {rules.tag(CLOSE)}')
        return f'{call} ("\\n"? {rules.tag(OPEN)} {call})*' if parallel else call
