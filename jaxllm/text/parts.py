"""The parts of a parsed reply. Adjacent parts of one type, other than Call, join up."""

import msgspec


class Text(msgspec.Struct):
    text: str


class Thought(msgspec.Struct):
    text: str


class Call(msgspec.Struct):
    """Starts a tool call."""

    name: str


class Arguments(msgspec.Struct):
    """The next piece of the last call's arguments. Together the pieces are a JSON object."""

    text: str


Part = Text | Thought | Call | Arguments
