"""The parts of a parsed reply. Adjacent parts of one type, other than Call, join up."""

from typing import Literal

import msgspec

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["never", "maybe", "begun"]  # "begun" if the prompt has opened the tag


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
