"""The parts that a reply is made of. Neighbours of one kind, other than Call, belong together."""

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
    """More of the last call's arguments, which add up to a JSON object."""

    text: str


Part = Text | Thought | Call | Arguments
