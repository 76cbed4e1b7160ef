"""The interface of a tool call format, which parses calls, writes them and gives their grammar."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from jaxllm.text.cursor import Cursor, Reading
from jaxllm.text.grammar.rules import Rules
from jaxllm.text.tools.tool import Tool


class PastCall(NamedTuple):
    name: str
    arguments: Any  # a JSON object, or the model's text if that was not one


class ToolFormat:
    marker: str | None = None  # opens calls anywhere in a reply
    bare: str | None = None  # the character with which a reply may start them, with no marker
    tags: tuple[str, ...] = ()  # the format's other tags, which may be special tokens
    sign: str | None = None  # a token that identifies models of this format; by default, `marker`

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        """Emits the calls that follow the marker, even those of a tool that is not in `tools`."""
        raise NotImplementedError

    def read_bare(self, cursor: Cursor, names: Container[str]) -> Reading[bool]:
        """Emits the calls that start a reply with no marker. Only `names` count as calls."""
        raise NotImplementedError

    def write(self, calls: Sequence[PastCall]) -> str:
        raise NotImplementedError

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """The grammar rule for what follows the first marker."""
        raise NotImplementedError

    def call_id(self, given: str, name: str, index: int) -> str:
        """The id of a chat's call number `index`, as the format's templates accept it."""
        return given
