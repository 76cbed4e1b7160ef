"""The items of a Responses request, and the chat messages that they become."""

from collections.abc import Iterator
from typing import Any

import msgspec

from jaxllm.api.jobs.job import Json
from jaxllm.api.protocols import placeholders
from jaxllm.text.chat.messages import parts_of, text_of
from jaxllm.text.tools import custom
from jaxllm.text.tools.tool import WHERE_POSSIBLE

CALLS = "function_call", "custom_tool_call"
OUTPUTS = "function_call_output", "custom_tool_call_output"
OWN_ITEMS = None, "message", "reasoning", *CALLS, *OUTPUTS
NOTE = "placeholder"  # the type that an item of any other is given


class FlatTool(msgspec.Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: "list[FlatTool] | None" = None  # the tools inside a namespace
    namespace: str | None = None  # used only in a list of allowed tools

    def for_chat(self, name: str) -> Json:
        if self.type == "custom":
            tool = {"name": name, "description": self.description}
            return {"type": "custom", "custom": tool | {"format": {"grammar": self.format}}}
        function = {"name": name, "description": self.description, "parameters": self.parameters}
        strict = WHERE_POSSIBLE if self.strict is None else self.strict
        return {"type": self.type, "function": function | {"strict": strict}}


class Item(msgspec.Struct):
    """A message, reasoning, or a call of a function or a custom tool, or its output.

    An item of another type becomes a placeholder.
    """

    type: str | None = None
    role: str | None = None
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[Json] | None = None
    status: str | None = None
    tools: list[FlatTool] | None = None  # that the item makes available


def to_messages(items: list[Item], has_tools: bool) -> list[Json]:
    """Consecutive items of one speaker are merged."""
    messages: list[Json] = []
    asked = None if has_tools else len(items) - 1  # the one whose parts may be refused
    for index, item in _in_order(items):
        kind, where = item.type or "message", f"input[{index}]"
        if kind in OUTPUTS:
            output = parts_of(placeholders.lenient(item.output or ""), where)
            result = {"role": "tool", "tool_call_id": item.call_id, "status": item.status}
            messages.append(result | {"content": output})
        elif kind in ("message", NOTE) and item.role != "assistant":
            speaker = {"role": item.role, "name": item.name}
            if not (messages and item.role == "user" and speaker.items() <= messages[-1].items()):
                messages.append(speaker | {"content": []})
            content = item.content or ""
            if index != asked:
                content = placeholders.lenient(content, item.role == "user")
            messages[-1]["content"] += parts_of(content, where)
        else:
            if not messages or messages[-1]["role"] != "assistant":
                name = item.name if kind == "message" else None
                messages.append({"role": "assistant", "name": name, "tool_calls": []})
            _extend(messages[-1], kind, item, where)
    return messages


def own_item(item: Any) -> Any:
    """A hosted tool's call is the assistant's, and any other item is told to it."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type")
    if kind is None and item.keys() <= {"type", "id"}:
        item, kind = {"type": "item_reference"}, "item_reference"
    if kind in OWN_ITEMS:
        return item
    role = "assistant" if str(kind).endswith(("_call", "_request", "program")) else "user"
    tools = item.get("tools") if kind in ("additional_tools", "tool_search_output") else None
    return {"type": NOTE, "role": role, "content": placeholders.describe(item), "tools": tools}


def _in_order(items: list[Item]) -> Iterator[tuple[int, Item]]:
    """Numbers the items. Templates need a call's output right after it, so placeholders wait."""
    awaited: set[str | None] = set()
    held: list[tuple[int, Item]] = []
    for index, item in enumerate(items):
        if item.type in CALLS:
            awaited.add(item.call_id)
        elif item.type in OUTPUTS:
            awaited.discard(item.call_id)
        elif item.type == NOTE and awaited:
            held.append((index, item))
            continue
        elif item.role not in (None, "assistant"):  # those calls will have no output
            awaited.clear()
            yield from held
            held.clear()
        yield index, item
        if not awaited:
            yield from held
            held.clear()
    yield from held


def flattened(tools: list[FlatTool] | None) -> list[tuple[str | None, FlatTool]]:
    return [
        (given.name if given.type == "namespace" else None, tool)
        for given in tools or ()
        for tool in (given.tools or () if given.type == "namespace" else [given])
    ]


def full_name(namespace: str | None, name: str | None) -> str:
    return ".".join(filter(None, (namespace, name)))


def _extend(message: Json, kind: str, item: Item, where: str) -> None:
    if kind in CALLS:
        arguments = item.arguments if kind == "function_call" else {custom.INPUT: item.input or ""}
        function = {"name": full_name(item.namespace, item.name), "arguments": arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    elif text := text_of(placeholders.lenient(item.content or item.summary or "", False), where):
        key = "reasoning" if kind == "reasoning" else "content"
        message.setdefault(key, []).append({"text": text})
