"""ToolFormat: one way to write calls. It reads them, writes them, and gives their grammar."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from jaxllm.text.cursor import Cursor, Reading
from jaxllm.text.grammar.rules import Rules
from jaxllm.text.tools.tool import Tool


class PastCall(NamedTuple):
    name: str
    arguments: Any  # an object, or a text that is not one


class ToolFormat:
    marker: str | None = None  # opens calls anywhere in a reply
    bare: str | None = None  # the character with which a reply may start them, with no marker
    tags: tuple[str, ...] = ()  # what else it writes that may be a special token
    sign: str | None = None  # a token that gives away a model that uses it; by default, the marker

    def read(self, cursor: Cursor, names: Container[str] | None) -> Reading[bool]:
        """Emits the calls that follow the marker. Without one, only `names` make a call."""
        raise NotImplementedError

    def write(self, calls: Sequence[PastCall]) -> str:
        raise NotImplementedError

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """What may follow the first marker."""
        raise NotImplementedError

    def call_id(self, given: str) -> str:
        """A call's id as the format's templates accept it."""
        return given
