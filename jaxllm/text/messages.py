"""Checks a conversation, and rewrites it so that a template shows all of it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxllm.errors import RequestError
from jaxllm.text.habits import Habits
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall
from jaxllm.text.tools.tool import Tool

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

MAX_MESSAGES = 32_768
ROLES = ("system", "user", "assistant", "tool")
TOOL_GUIDE = """\
You can call these functions:

{tools}

To call a function, write:

{example}

You will then be given its result. If you need no function, or have the results, just answer."""


def check(messages: Messages, own_roles: Collection[str]) -> list[Message]:
    """Messages as templates expect them: content is a string, and no field is empty."""
    if not messages:
        raise RequestError("messages is empty; a chat needs at least one", "messages")
    if len(messages) > MAX_MESSAGES:
        message = f"there are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}"
        raise RequestError(message, "messages")
    plain = [_plain(message, f"messages[{i}]", own_roles) for i, message in enumerate(messages)]
    leading = next((i for i, m in enumerate(plain) if m["role"] != "system"), len(plain))
    if leading > 1:
        plain[:leading] = [_merge(plain[:leading])]
    return plain


def fit(messages: list[Message], tools: Sequence[Tool], habits: Habits) -> list[Message]:
    """What the template would drop or refuse becomes text of the same turn, or a user's turn."""
    turns: list[list[Message]] = []  # each becomes one message
    names: dict[str, str] = {}  # of the calls so far, by id
    joins = False  # whether the last turn is a user's of our own making
    for index, message in enumerate(messages):
        role, moved = message["role"], None
        if "tool_calls" in message:
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
            message = _with_calls(message, habits)
        elif role == "tool" and habits.shows_results:
            given = str(message.get("tool_call_id", ""))
            name = {"name": names[given]} if given in names else {}
            message = name | message | {"tool_call_id": habits.calls.call_id(given)}
        elif role == "tool":
            moved = f"<tool_response>\n{message['content']}\n</tool_response>"
        elif role == "system":
            # If a template refuses the first, its own words tell the client best.
            kept = (
                habits.shows_later_system if index else habits.shows_system or habits.refuses_system
            )
            moved = None if kept else message["content"]
        if moved is not None:
            message = {"role": "user", "content": moved}
        both_users = turns and turns[-1][-1]["role"] == message["role"] == "user"
        if not (both_users and (joins or moved is not None)):
            turns.append([])
        turns[-1].append(message)
        joins = moved is not None
    fitted = list(map(_merge, turns))
    return _with_tool_guide(fitted, tools, habits) if tools and not habits.shows_tools else fitted


def text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise RequestError(
        f"{where} must be a string or a list of text parts; this model reads only text", where
    )


def _plain(message: Any, where: str, own_roles: Collection[str]) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", where)
    role = message["role"]
    if role == "developer" and role not in own_roles:
        role = "system"
    if role not in ROLES and role not in own_roles:  # many templates would skip the message
        raise RequestError(f"{where}.role is {role!r}; use one of {', '.join(ROLES)}", where)
    fields = {name: value for name, value in message.items() if value not in (None, [])}
    fields |= {"role": role, "content": text_of(fields.get("content", ""), f"{where}.content")}
    if thought := fields.get("reasoning") or fields.get("reasoning_content"):
        fields["reasoning"] = fields["reasoning_content"] = text_of(thought, f"{where}.reasoning")
    if "tool_calls" in fields:
        calls = fields["tool_calls"] if isinstance(fields["tool_calls"], list) else [None]
        fields["tool_calls"] = [_plain_call(call, f"{where}.tool_calls") for call in calls]
    return fields


def _plain_call(call: Any, where: str) -> Message:
    """Arguments that are no JSON object stay a text, since a model may well have written them."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must be a list of calls, each with a function's name", where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and isinstance(parsed := json_call.loads(arguments), dict):
        arguments = parsed
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _with_calls(message: Message, habits: Habits) -> Message:
    calls = [PastCall(**call["function"]) for call in message["tool_calls"]]
    broken = not all(isinstance(call.arguments, Mapping) for call in calls)
    if len(calls) > habits.most_calls or (broken and not habits.wants_strings):
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": _join(message["content"], habits.calls.write(calls))}
    shown = []
    for given, (name, arguments) in zip(message["tool_calls"], calls, strict=True):
        if habits.wants_strings and not isinstance(arguments, str):
            arguments = json_call.dumps(arguments)
        function = {"name": name, "arguments": arguments}
        shown.append(given | {"id": habits.calls.call_id(given["id"]), "function": function})
    return message | {"tool_calls": shown}


def _with_tool_guide(
    messages: list[Message], tools: Sequence[Tool], habits: Habits
) -> list[Message]:
    guide = TOOL_GUIDE.format(
        tools="\n".join(json_call.dumps(tool.definition["function"]) for tool in tools),
        example=habits.calls.write([PastCall("function_name", {"parameter": "value"})]),
    )
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": _join(first["content"], guide)}, *rest]
    if habits.shows_system:
        return [{"role": "system", "content": guide}, *messages]
    return [first | {"content": _join(guide, first["content"])}, *rest]


def _merge(messages: list[Message]) -> Message:
    return messages[0] | {"content": _join(*(message["content"] for message in messages))}


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
