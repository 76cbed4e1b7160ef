"""Rewrites a conversation so that a template shows all of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.text.chat import past_calls
from jaxllm.text.chat.capabilities import TemplateCapabilities
from jaxllm.text.chat.messages import Message, join
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall

RESULT = "<tool_response>\n{}\n</tool_response>"
# The assistant's turn between a tool's result and a user's turn, where roles must alternate.
BRIDGE = {"role": "assistant", "content": "I have the results."}
OPENING = {"role": "user", "content": "[earlier turns are left out]"}
DOCUMENT_INSTRUCTIONS = "You can draw on these documents:\n\n{documents}"
TOOL_INSTRUCTIONS = """\
You can call these functions:

{tools}

To call a function, write:

{example}

You will then be given its result. If you need no function, or have the results, just answer."""


def fit(
    messages: list[Message],
    tools: Sequence[Mapping[str, Any]],
    documents: Any,
    capabilities: TemplateCapabilities,
) -> list[Message]:
    """Rewrites what the template would drop or refuse as text in its turn, or a user's turn."""
    leading = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if leading > 1:
        messages = [_merge(messages[:leading]), *messages[leading:]]
    named = capabilities.named_roles | {"tool"}
    messages = [m if m["role"] in named else _with_name_inline(m) for m in messages]
    messages = past_calls.fit(messages, capabilities)
    fitted = list(map(_merge, _turns(messages, capabilities)))
    if documents and not shows_documents(documents, capabilities):
        listed = documents if isinstance(documents, list | tuple) else [documents]
        text = DOCUMENT_INSTRUCTIONS.format(documents="\n".join(map(json_call.dumps, listed)))
        fitted = _with_instructions(fitted, text, capabilities)
    if tools and not capabilities.shows_tools:
        instructions = TOOL_INSTRUCTIONS.format(
            tools="\n".join(json_call.dumps(tool["function"]) for tool in tools),
            example=example_call(capabilities),
        )
        fitted = _with_instructions(fitted, instructions, capabilities)
    return _with_system_moved(fitted) if capabilities.needs_user_last else fitted


def alternating(messages: list[Message]) -> list[Message]:
    """For a chat that its template has refused: a user speaks first, and the roles take turns.

    An agent's history loses that form when it is compacted, or when a reply was only reasoning.
    """
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else {"role": "system"}
        if message["role"] == "tool" and not (last["role"] == "tool" or "tool_calls" in last):
            message = {"role": "user", "content": RESULT.format(message["content"])}
        role, is_empty = message["role"], not (message["content"] or "tool_calls" in message)
        if role == "assistant" and is_empty and message is not messages[-1]:
            continue
        if role == last["role"] and role in ("user", "assistant") and "tool_calls" not in last:
            turns[-1].append(message)
        else:
            turns.append([message])
    merged = [
        _merge(turn) | {k: v for k, v in turn[-1].items() if k == "tool_calls"} for turn in turns
    ]
    first = next((i for i, message in enumerate(merged) if message["role"] != "system"), None)
    if first is not None and merged[first]["role"] != "user":
        merged.insert(first, OPENING)
    return merged


def shows_documents(documents: Any, capabilities: TemplateCapabilities) -> bool:
    if not capabilities.document_keys or not isinstance(documents, list | tuple):
        return False
    shows_any_key = len(capabilities.document_keys) > 1
    return shows_any_key or all(
        isinstance(document, Mapping) and capabilities.document_keys & document.keys()
        for document in documents
    )


def example_call(capabilities: TemplateCapabilities) -> str:
    return capabilities.calls.write([PastCall("function_name", {"parameter": "value"})])


def _turns(messages: list[Message], capabilities: TemplateCapabilities) -> list[list[Message]]:
    """Groups the rewritten messages into turns. Each group is then merged into one message."""
    turns: list[list[Message]] = []
    joins = False  # whether the last turn is a user's turn that this function made
    for index, message in enumerate(messages):
        role, moved = message["role"], None
        last = turns[-1][-1] if turns else {"role": None}
        in_call = last["role"] == "tool" or "tool_calls" in last
        if role == "tool":
            is_stray = capabilities.needs_call_before_result and not in_call
            kept = capabilities.shows_results and not is_stray
            moved = None if kept else RESULT.format(message["content"])
        elif role == "system":
            # If the template refuses a leading system message, its own error is the clearest.
            keeps_first = capabilities.shows_system or capabilities.refuses_system
            kept = capabilities.shows_later_system if index else keeps_first
            moved = None if kept else _with_name_inline(message)["content"]
        if moved is not None:
            message = {"role": "user", "content": moved}
        if message["role"] == "user" and in_call and not capabilities.takes_user_after_result:
            turns.append([BRIDGE])
        if not (last["role"] == message["role"] == "user" and (joins or moved is not None)):
            turns.append([])
        turns[-1].append(message)
        joins = moved is not None
    return turns


def _with_name_inline(message: Message) -> Message:
    """Writes a message's `name` before its text.

    A turn that has only calls is left alone, or the model would learn to write text before a call.
    """
    if not (message.get("name") and message["content"]):
        return message
    rest = {key: value for key, value in message.items() if key != "name"}
    return rest | {"content": f"{message['name']}: {message['content']}"}


def _with_instructions(
    messages: list[Message], instructions: str, capabilities: TemplateCapabilities
) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": join(first["content"], instructions)}, *rest]
    if capabilities.shows_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": join(instructions, first["content"])}, *rest]


def _with_system_moved(messages: list[Message]) -> list[Message]:
    """Moves the system prompt into the last user turn.

    That is where the template would put it if the chat ended there.
    """
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] != "system" or not users or users[-1] == len(rest) - 1:
        return messages
    user = rest[users[-1]]
    rest[users[-1]] = user | {"content": join(system["content"], user["content"])}
    return rest


def _merge(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    first, *rest = map(_with_name_inline, messages)
    return first | {"content": join(*(message["content"] for message in (first, *rest)))}
