"""Mistral: [TOOL_CALLS] and a JSON list of calls, or in newer models [TOOL_CALLS]f[ARGS]{...}."""

import hashlib
from collections.abc import Mapping, Sequence

from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar.rules import Rules, quoted
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall
from jaxllm.text.tools.json_list import JsonList
from jaxllm.text.tools.tool import NAME, Tool

CALLS, ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(JsonList):
    """Both variants read both forms. The variant whose sign is [ARGS] writes the newer one."""

    tags = (ID, ARGS)

    def __init__(self, sign: str | None = None) -> None:
        super().__init__(CALLS)
        self.sign = sign

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        yield from cursor.run(SPACE)
        if (yield from cursor.sees("[")):
            return (yield from super().read(cursor, tools))
        name = yield from cursor.run(NAME)
        if (yield from cursor.accept(ID)):
            yield from cursor.run(NAME)
        yield from cursor.accept(ARGS)
        yield from cursor.run(SPACE)
        if not name or not (yield from cursor.sees("{")):
            return False
        yield from json_call.stream(cursor, name)
        return True

    def write(self, calls: Sequence[PastCall]) -> str:
        if self.sign:
            return "".join(f"{CALLS}{c.name}{ARGS}{json_call.dumps(c.arguments)}" for c in calls)
        return super().write(calls)

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        if not self.sign:
            return super().rule(rules, tools, parallel)
        between = rules.define(f"({rules.tag(ID)} /[A-Za-z0-9]{{9}}/)? {rules.tag(ARGS)}")
        call = rules.define(
            " | ".join(
                f"{quoted(t.name)} {between} {rules.json(t.schema, not t.strict)}" for t in tools
            )
        )
        return f"{call} ({rules.tag(CALLS)} {call})*" if parallel else call

    def call_id(self, given: str, name: str, index: int) -> str:
        """Mistral's templates accept only ids of nine letters and digits."""
        if len(given) == 9 and given.isalnum():
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
