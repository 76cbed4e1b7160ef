"""Rewrites a conversation's tool calls and their results, so that a template shows them all."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

from jaxllm.text.chat.capabilities import TemplateCapabilities
from jaxllm.text.chat.messages import Message, join
from jaxllm.text.tools import json_call
from jaxllm.text.tools.format import PastCall


def fit(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    if capabilities.needs_call_before_result and capabilities.max_calls == 1:
        messages = list(_one_call_a_turn(messages))
    return [
        _with_calls(message, capabilities) if "tool_calls" in message else message
        for message in _with_ids(messages, capabilities)
    ]


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Turns parallel calls into a row of calls, each followed by its own result."""
    for index, message in enumerate(messages):
        if message["role"] == "tool" and index:
            continue  # it comes with the turn before it
        end = index + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        results: defaultdict[str, deque[Message]] = defaultdict(deque)
        for result in messages[index + 1 : end]:
            results[str(result.get("tool_call_id", ""))].append(result)
        if "tool_calls" not in message:
            yield message
        for number, call in enumerate(message.get("tool_calls", ())):
            turn = {"role": message["role"], "content": ""} if number else message
            yield turn | {"tool_calls": [call]}
            if results[call["id"]]:
                yield results[call["id"]].popleft()
        yield from itertools.chain(*results.values())


def _with_ids(messages: list[Message], capabilities: TemplateCapabilities) -> Iterator[Message]:
    """Gives each call an id that the template accepts, and each result its call's id and name."""
    call_id, numbers = capabilities.calls.call_id, itertools.count()
    known: dict[str, Message] = {}
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                name = call["function"]["name"]
                calls.append(call | {"id": call_id(call["id"], name, next(numbers))})
                known[call["id"]] = {"name": name, "tool_call_id": calls[-1]["id"]}
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            given = str(message.get("tool_call_id", ""))
            own = known.get(given) or {"tool_call_id": call_id(given, message.get("name", ""), 0)}
            message = own | message | {"tool_call_id": own["tool_call_id"]}
        yield message


def _with_calls(message: Message, capabilities: TemplateCapabilities) -> Message:
    """If the template cannot show the calls, they are written into the turn's text."""
    calls = [PastCall(**call["function"]) for call in message["tool_calls"]]
    is_broken = not all(isinstance(call.arguments, Mapping) for call in calls)
    takes_broken = capabilities.wants_strings or capabilities.needs_call_before_result
    if len(calls) > capabilities.max_calls or (is_broken and not takes_broken):
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": join(message["content"], capabilities.calls.write(calls))}
    shown = []
    for given, (name, arguments) in zip(message["tool_calls"], calls, strict=True):
        if capabilities.wants_strings and not isinstance(arguments, str):
            arguments = json_call.dumps(arguments)
        elif not capabilities.wants_strings and not isinstance(arguments, Mapping):
            arguments = {"arguments": arguments}  # in the text, the call would lose its result
        shown.append(given | {"function": {"name": name, "arguments": arguments}})
    if capabilities.reads_thinking and "reasoning" in message:
        # Such a template takes a calling turn's text for reasoning too, and refuses to have both.
        thinking = join(message["reasoning"], message["content"])
        message = message | {"thinking": thinking, "content": ""}
    return message | {"tool_calls": shown}
