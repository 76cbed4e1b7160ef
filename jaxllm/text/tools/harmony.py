"""Calls in Harmony, the format of gpt-oss. They are messages, which text/channels.py reads."""

from collections.abc import Sequence

from jaxllm.text.grammar.rules import Rules
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall, ToolFormat
from jaxllm.text.tools.tool import Tool

START, CHANNEL, MESSAGE, CALL = "<|start|>", "<|channel|>", "<|message|>", "<|call|>"
ENDINGS = ("<|end|>", CALL, "<|return|>")
TAGS = (START, CHANNEL, "<|constrain|>", MESSAGE, *ENDINGS)
NEXT = f"{START}assistant"  # what a prompt ends with, and each further message starts with
# The template writes the first, and the model mostly the second.
HEADERS = (
    f" to=functions.{{}}{CHANNEL}commentary json{MESSAGE}",
    f"{CHANNEL}commentary to=functions.{{}} <|constrain|>json{MESSAGE}",
    f"{CHANNEL}commentary to=functions.{{}} json{MESSAGE}",
)


class Harmony(ToolFormat):
    """A reply has one call at most, since the token that ends it is an end-of-sequence token."""

    sign = CHANNEL
    tags = TAGS

    def write(self, calls: Sequence[PastCall]) -> str:
        each = (HEADERS[0].format(call.name) + json_call.dumps(call.arguments) for call in calls)
        return f"{CALL}{NEXT}".join(each)

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def call(tool: Tool) -> str:
            header = rules.either(*(rules.literal(own.format(tool.name)) for own in HEADERS))
            return f"{header} {rules.json(tool.schema, lenient=not tool.strict)}"

        return rules.either(*map(call, tools))
