"""The tools that a request offers, and what it asks the model to do with them."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jaxllm.errors import RequestError
from jaxllm.text.grammar.keywords import NOT_STRICT
from jaxllm.text.grammar.schemas import NOTES
from jaxllm.text.tools import custom

MAX_TOOLS = 1024
ANY_OBJECT = {"additionalProperties": True}
NAME = re.compile(r"[\w.:/-]*")
WHERE_POSSIBLE = "where possible"  # a value of `strict`: enforce as much as can be


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool  # whether a keyword that cannot be enforced is an error
    always_enforced: bool  # whether its schema holds even where the model need not call a tool
    definition: Mapping[str, Any]  # what a template gets, with the keys in the client's order
    way_out: str  # what to tell the client if the schema cannot be enforced

    @classmethod
    def parse(cls, given: Any, where: str) -> Self:
        """Reads a tool in the form of OpenAI's chat API."""
        kind = given.get("type", "function") if isinstance(given, Mapping) else "function"
        if kind not in ("function", "custom"):
            message = f"{where} has type {kind!r}; only functions and custom tools are supported"
            raise RequestError(message, where)
        function = given.get(kind) if isinstance(given, Mapping) else None
        held_to = None
        if kind == "custom" and isinstance(function, Mapping):
            function, held_to = custom.as_function(function, where)
        name = function.get("name") if isinstance(function, Mapping) else None
        if not (function and isinstance(name, str) and 0 < len(name) <= 256):
            raise RequestError(f"{where} needs a name of 1 to 256 characters", where)
        if not NAME.fullmatch(name):
            raise RequestError(f"{where} is named {name!r}; use letters, digits and _-.:/", where)
        shown = {key: value for key, value in function.items() if value is not None}
        strict = shown.pop("strict", given.get("strict"))
        shown.setdefault("description", "")
        parameters = shown.setdefault("parameters", {"type": "object", "properties": {}})
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise RequestError(f"{where} must take a JSON schema of type object", where)
        enforced = strict is True or strict == WHERE_POSSIBLE
        definition = {"type": "function", "function": shown}
        way_out = NOT_STRICT if strict is True else ""
        if held_to:  # a custom tool is always strict, and only its grammar can fail
            way_out = custom.WAY_OUT if "pattern" in held_to["properties"][custom.INPUT] else ""
        return cls(name, held_to or parameters, strict is True, enforced, definition, way_out)

    def loosened(self) -> Self:
        """The same tool, taking any object."""
        return replace(self, parameters=ANY_OBJECT)

    @property
    def schema(self) -> dict[str, Any]:
        """The schema to enforce. A function that names no parameter may be given none."""
        schema = {"type": "object", **self.parameters}
        schema.pop("$schema", None)  # it will be part of another
        has_no_rules = schema.keys() <= {"type", "properties", "required", *NOTES}
        if has_no_rules and not schema.get("properties"):
            schema["additionalProperties"] = bool(schema.get("required"))
        return schema


@dataclass(frozen=True)
class ToolUse:
    offered: tuple[Tool, ...] = ()  # the tools that the prompt shows
    allowed: tuple[Tool, ...] = ()  # those of them that may be called
    required: bool = False
    parallel: bool = True
    well_formed: bool = False  # whether arguments must at least be a JSON object

    @classmethod
    def parse(
        cls,
        tools: Sequence[Any] | None,
        mode: str = "auto",
        names: Sequence[str] | None = None,
        parallel: bool = True,
    ) -> Self:
        """`mode` is auto, none or required. With `names`, only those may be called."""
        if len(tools or ()) > MAX_TOOLS:
            raise RequestError(f"there are more than {MAX_TOOLS:,} tools", "tools")
        by_name: dict[str, Tool] = {}
        for index, given in enumerate(tools or ()):
            tool = Tool.parse(given, f"tools[{index}]")
            if by_name.setdefault(tool.name, tool) is not tool:
                raise RequestError(f"two tools are named {tool.name!r}", "tools")
        for name in names or ():
            if name not in by_name:
                message = f"tool_choice names {name!r}, which is not among the tools"
                raise RequestError(message, "tool_choice")
        allowed = tuple(
            by_name[name] for name in dict.fromkeys(by_name if names is None else names)
        )
        if mode == "required" and not allowed:
            raise RequestError("tool_choice asks for a call, and there is no tool", "tool_choice")
        if mode == "none" or not allowed:
            return cls()
        return cls(tuple(by_name.values()), allowed, mode == "required", parallel)

    @functools.cached_property
    def by_name(self) -> dict[str, Tool]:
        """The allowed tools."""
        return {tool.name: tool for tool in self.allowed}

    @property
    def restricted(self) -> bool:
        """Whether the request asks for something that only a grammar can ensure."""
        narrowed = len(self.allowed) < len(self.offered)
        held = any(tool.always_enforced for tool in self.allowed)
        return self.required or self.well_formed or narrowed or held

    @property
    def enforced(self) -> list[Tool]:
        """The allowed tools, as the grammar enforces them.

        A grammar fixes the order of keys, so a tool whose schema need not hold takes any object.
        """
        return [
            tool if self.required or tool.always_enforced else tool.loosened()
            for tool in self.allowed
        ]
