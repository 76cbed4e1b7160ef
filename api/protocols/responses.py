"""The body of /v1/responses. Nothing is stored, so a request brings its whole history."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from jaxllm.api.errors import StreamedError
from jaxllm.api.jobs.bodies import GeneratingBody, ReasoningConfig, TextFormat
from jaxllm.api.jobs.job import Job, Json, Reply, Submission
from jaxllm.api.protocols import logprobs, placeholders
from jaxllm.api.protocols.responses_reply import ClientTool, ResponseReply, overflow_events
from jaxllm.errors import ContextError, RequestError
from jaxllm.request.factory import RequestFactory
from jaxllm.text.chat.messages import parts_of, text_of
from jaxllm.text.chat.template import Chat
from jaxllm.text.tools import custom
from jaxllm.text.tools.tool import WHERE_POSSIBLE, ToolUse

OWN_TOOLS = ("function", "custom")  # the types that are the client's to run
CALLS = "function_call", "custom_tool_call"
OUTPUTS = "function_call_output", "custom_tool_call_output"
OWN_ITEMS = None, "message", "reasoning", *CALLS, *OUTPUTS
NOTE = "placeholder"  # the type that an item of any other is given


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
    tools: "list[FlatTool] | None" = None  # that the item makes available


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


class FlatChoice(msgspec.Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[FlatTool] | None = None


class TextOptions(msgspec.Struct, omit_defaults=True):
    format: TextFormat | None = None


class ResponseBody(GeneratingBody):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[FlatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FlatChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None

    @classmethod
    def adopt(cls, given: dict[str, Any]) -> None:
        """Items of other types have fields of any shape, so they are replaced before parsing."""
        super().adopt(given)
        if isinstance(items := given.get("input"), list):
            given["input"] = list(map(_own_item, items))

    def job(self, factory: RequestFactory) -> Job:
        reasoning = self.reasoning or ReasoningConfig()
        if reasoning.exclude:
            raise RequestError("reasoning.exclude is only for chats; leave it out", "reasoning")
        variables = reasoning.variables()
        chat = Chat(
            self._messages(), self._tool_use(), variables | (self.chat_template_kwargs or {})
        )
        wanted = self.text.format.structured() if self.text and self.text.format else None
        count = logprobs.check(self.top_logprobs)
        reports = count or "message.output_text.logprobs" in (self.include or ())
        own = {"max_tokens": self.max_output_tokens, "logprobs": count if reports else None}
        own["thinking_token_budget"] = reasoning.max_tokens
        return Job(chat, self.sampling_params(None, wanted, **own), self.stream)

    def overflow(self, error: ContextError, model: str) -> Exception:
        """Codex compacts its history only if a stream fails with this error."""
        if not self.stream:
            return error
        return StreamedError(error, overflow_events(error, self._repeated(), model))

    def reply(self, submission: Submission) -> Reply:
        named = {
            _full_name(space, tool.name): ClientTool(tool.name, space, tool.type == "custom")
            for space, tool in self._tools()
        }
        return ResponseReply(submission, self._repeated(), named)

    def _repeated(self) -> Json:
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": self.text or {"format": {"type": "text"}},
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
        }

    def _items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def _tools(self) -> list[tuple[str | None, FlatTool]]:
        """The tools to offer the model, each with its namespace.

        Agents offer hosted tools, such as web search, beside their own, and do without them. If
        there are no others, the request depends on them, and they are kept to be refused.
        """
        tools = _flattened(self.tools)
        own = [pair for pair in tools if pair[1].type in OWN_TOOLS]
        # A search for tools may find one again, and its latest description holds.
        added = (pair for item in self._items() for pair in _flattened(item.tools))
        found = {(space, tool.name): tool for space, tool in added if tool.type in OWN_TOOLS}
        for space, tool in own:
            found.pop((space, tool.name), None)
        return own + [(space, tool) for (space, _), tool in found.items()] or tools

    def _tool_use(self) -> ToolUse:
        tools = [tool.for_chat(_full_name(space, tool.name)) for space, tool in self._tools()]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolUse.parse(tools, choice, None, parallel)
        if choice.type != "allowed_tools":
            name = self._resolve(choice.namespace, choice.name)
            return ToolUse.parse(tools, "required", [name], parallel=False)
        names = []
        for tool in choice.tools or ():
            if tool.type == "namespace" and tool.tools is None:
                inside = [own for space, own in self._tools() if space == tool.name]
                names += [_full_name(tool.name, own.name) for own in inside]
            elif tool.type == "namespace":
                names += [_full_name(tool.name, own.name) for own in tool.tools or ()]
            elif tool.type in OWN_TOOLS:
                names.append(self._resolve(tool.namespace, tool.name))
        return ToolUse.parse(tools, choice.mode or "auto", names, parallel)

    def _resolve(self, namespace: str | None, name: str | None) -> str:
        """The model's name for a tool. Its namespace may be left out, if only one has the name."""
        spaces = [space for space, tool in self._tools() if tool.name == name]
        if not namespace and len(spaces) > 1 and None not in spaces:
            message = f"tool_choice names {name!r}, which several namespaces have; add `namespace`"
            raise RequestError(message, "tool_choice")
        return _full_name(namespace or (spaces[0] if len(spaces) == 1 else None), name)

    def _messages(self) -> list[Json]:
        """Converts the input to chat messages. Consecutive items of one speaker are merged."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        asked = None if self.tools or not self.input else len(self._items()) - 1
        for index, item in _in_order(self._items()):
            kind, where = item.type or "message", f"input[{index}]"
            if kind in OUTPUTS:
                output = parts_of(placeholders.lenient(item.output or ""), where)
                result = {"role": "tool", "tool_call_id": item.call_id, "status": item.status}
                messages.append(result | {"content": output})
            elif kind in ("message", NOTE) and item.role != "assistant":
                speaker = {"role": item.role, "name": item.name}
                if not (
                    messages and item.role == "user" and speaker.items() <= messages[-1].items()
                ):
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


def _own_item(item: Any) -> Any:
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


def _flattened(tools: list[FlatTool] | None) -> list[tuple[str | None, FlatTool]]:
    return [
        (given.name if given.type == "namespace" else None, tool)
        for given in tools or ()
        for tool in (given.tools or () if given.type == "namespace" else [given])
    ]


def _full_name(namespace: str | None, name: str | None) -> str:
    return ".".join(filter(None, (namespace, name)))


def _extend(message: Json, kind: str, item: Item, where: str) -> None:
    if kind in CALLS:
        arguments = item.arguments if kind == "function_call" else {custom.INPUT: item.input or ""}
        function = {"name": _full_name(item.namespace, item.name), "arguments": arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    elif text := text_of(placeholders.lenient(item.content or item.summary or "", False), where):
        key = "reasoning" if kind == "reasoning" else "content"
        message.setdefault(key, []).append({"text": text})
