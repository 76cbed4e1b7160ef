"""Checks a conversation, and brings its messages into the one form that templates expect."""

import itertools
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxllm.errors import RequestError
from jaxllm.text.chat.control_tokens import Escaper
from jaxllm.text.tools import custom, json_call

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

MAX_MESSAGES = 32_768
ROLES = ("system", "user", "assistant", "tool")
# the values of `status` that mark a tool's result as an error
FAILED = ("failed", "error", "incomplete")
# An image's part has one of these types, in OpenAI's two protocols, Anthropic's, or vLLM's Python.
IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil")
OPTIONAL = "is_optional"  # marks an image's part that gives way to LEFT_OUT if it cannot be read
LEFT_OUT = {"type": "text", "text": "[an image that cannot be shown]"}
# Stands for an image in a message's text, until the template gets parts. No client can spell it.
IMAGE = f"\ue000{secrets.token_hex(16)}\ue000"


def check(messages: Messages, own_roles: Collection[str]) -> list[Message]:
    """Returns messages as templates expect them: content is a string, and no field is empty."""
    if not messages:
        raise RequestError("messages is empty; a chat needs at least one", "messages")
    if len(messages) > MAX_MESSAGES:
        message = f"there are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}"
        raise RequestError(message, "messages")
    return [_plain(message, f"messages[{i}]", own_roles) for i, message in enumerate(messages)]


def escape(message: Message, escaper: Escaper) -> Message:
    """Escapes a message, but keeps the tags in what the model itself wrote.

    A call's name is escaped in full, since the call's result repeats it.
    """
    escaped: Message = escaper.escape(message)
    if message["role"] == "assistant":
        for name in message.keys() & {"content", "reasoning", "reasoning_content"}:
            escaped[name] = escaper.escape(message[name], is_reply=True)
        for call, copy in zip(*(m.get("tool_calls", ()) for m in (message, escaped)), strict=True):
            copy["function"]["arguments"] = escaper.escape(call["function"]["arguments"], True)
    return escaped


def join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise RequestError(
        f"{where} must be a string or a list of text parts; only a user's message or a tool's "
        "result may also have images",
        where,
    )


def parts_of(content: Any, where: str) -> list[Any]:
    """A content as a list of checked parts: texts, and images in any protocol's form."""
    if not isinstance(content, list):
        return [{"text": text_of(content, where)}]
    return [part if _is_image(part) else {"text": text_of([part], where)} for part in content]


def has_image(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list) and any(map(_is_image, content))


def take_images(messages: Any) -> tuple[list[Any], list[Any]]:
    """Returns the messages with IMAGE in place of each image, and the images' sources.

    Few templates show an image in a tool's result, so those move to a user's turn that follows.
    """
    taken: list[Any] = []
    sources: list[Any] = []
    moved = ""
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, Mapping) else None
        where, is_result = f"messages[{index}].content", role in ("tool", "function")
        if moved and not is_result and role != "user":
            taken.append({"role": "user", "content": moved})
        if (has_image(message) and is_result) or role == "user":
            parts = parts_of(message.get("content") or "", where)
            sources += [_source(part, where) for part in parts if _is_image(part)]
            text = _with_markers(parts)
            if is_result:
                moved, text = moved + IMAGE * text.count(IMAGE), text.replace(IMAGE, "[image]")
            message = {**message, "content": text if is_result else moved + text}
        taken.append(message)
        moved = moved if is_result else ""
    return taken + [{"role": "user", "content": moved}] * bool(moved), sources


def leave_out_images(messages: Any, choose: Callable[[list[Any]], list[bool]]) -> list[Any]:
    """Replaces optional images by text.

    `choose` gets the sources of all the images, with None for a part that has none, and says which
    can stay.
    """
    parts = [part for m in messages if has_image(m) for part in m["content"] if _is_image(part)]
    stays = iter(choose(list(map(_find_source, parts))))

    def own(part: Any) -> Any:
        return LEFT_OUT if _is_image(part) and not next(stays) and part.get(OPTIONAL) else part

    return [m | {"content": list(map(own, m["content"]))} if has_image(m) else m for m in messages]


def as_parts(text: str) -> list[dict[str, str]]:
    """A content in the form that the templates of vision-language models take."""
    parts = []
    for index, piece in enumerate(text.split(IMAGE)):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": piece}] * bool(piece)
    return parts or [{"type": "text", "text": ""}]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _with_markers(parts: list[Any]) -> str:
    runs = ((is_image, list(run)) for is_image, run in itertools.groupby(parts, _is_image))
    return "".join(IMAGE * len(run) if is_image else text_of(run, "") for is_image, run in runs)


def _find_source(part: Mapping[str, Any]) -> Any:
    keys = "image_url", "image", "image_pil", "url", "source"
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        data = source.get("data")
        return f"data:;base64,{data}" if isinstance(data, str) else source.get("url")
    return source


def _source(part: Mapping[str, Any], where: str) -> Any:
    if (source := _find_source(part)) is None:
        raise RequestError(f"{where} has an image with no URL or data; files are not stored", where)
    return source


def _plain(message: Any, where: str, own_roles: Collection[str]) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", where)
    role = message["role"]
    if role == "developer" and role not in own_roles:
        role = "system"
    elif role == "function":  # OpenAI's older name
        role = "tool"
    if role not in ROLES and role not in own_roles:  # many templates would skip the message
        raise RequestError(f"{where}.role is {role!r}; use one of {', '.join(ROLES)}", where)
    fields = {name: value for name, value in message.items() if value not in (None, [])}
    fields |= {"role": role, "content": text_of(fields.get("content", ""), f"{where}.content")}
    if refusal := text_of(fields.pop("refusal", ""), f"{where}.refusal"):
        fields["content"] = "\n".join(filter(None, (fields["content"], refusal)))
    if role == "tool" and (fields.pop("is_error", False) or fields.get("status") in FAILED):
        fields["content"] = f"Error: {fields['content']}"
    if older := fields.pop("function_call", None):
        fields.setdefault("tool_calls", [{"function": older}])
    if thought := fields.get("reasoning") or fields.get("reasoning_content"):
        fields["reasoning"] = fields["reasoning_content"] = text_of(thought, f"{where}.reasoning")
    if "tool_calls" in fields:
        calls = fields["tool_calls"] if isinstance(fields["tool_calls"], list) else [None]
        fields["tool_calls"] = [_plain_call(call, f"{where}.tool_calls") for call in calls]
    return fields


def _plain_call(call: Any, where: str) -> Message:
    """Normalizes a past call. Arguments that are not a JSON object stay as text.

    They are not refused, since the model may well have written them.
    """
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(call, Mapping) and isinstance(given := call.get("custom"), Mapping):
        function = {"name": given.get("name"), "arguments": {custom.INPUT: given.get("input")}}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must be a list of calls, each with a function's name", where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and isinstance(parsed := json_call.loads(arguments), dict):
        arguments = parsed
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}
