"""The body of /v1/responses. Nothing is stored, so a request brings its whole history."""

from typing import Any, Literal

import msgspec

from jaxllm.api.errors import StreamedError
from jaxllm.api.jobs.bodies import GeneratingBody, ReasoningConfig, TextFormat
from jaxllm.api.jobs.job import Job, Json, Reply, Submission
from jaxllm.api.protocols import logprobs
from jaxllm.api.protocols.responses_items import (
    FlatTool,
    Item,
    flattened,
    full_name,
    own_item,
    to_messages,
)
from jaxllm.api.protocols.responses_reply import ClientTool, ResponseReply, overflow_events
from jaxllm.errors import ContextError, RequestError
from jaxllm.request.factory import RequestFactory
from jaxllm.text.chat.template import Chat
from jaxllm.text.tools.tool import MAX_TOOLS, ToolUse

OWN_TOOLS = ("function", "custom")  # the types that are the client's to run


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
            given["input"] = list(map(own_item, items))

    def job(self, factory: RequestFactory) -> Job:
        reasoning = self.reasoning or ReasoningConfig()
        if reasoning.exclude:
            raise RequestError("reasoning.exclude is only for chats; leave it out", "reasoning")
        variables = reasoning.variables()
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += to_messages(self._items(), has_tools=bool(self._tools()))
        chat = Chat(messages, self._tool_use(), variables | (self.chat_template_kwargs or {}))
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
            full_name(space, tool.name): ClientTool(tool.name, space, tool.type == "custom")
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
        tools = flattened(self.tools)
        own = [pair for pair in tools if pair[1].type in OWN_TOOLS]
        # A search for tools may find one again, and its latest description holds.
        added = (pair for item in self._items() for pair in flattened(item.tools))
        found = {(space, tool.name): tool for space, tool in added if tool.type in OWN_TOOLS}
        for space, tool in own:
            found.pop((space, tool.name), None)
        return own + [(space, tool) for (space, _), tool in found.items()] or tools

    def _tool_use(self) -> ToolUse:
        offered = self._tools()
        tools = [tool.for_chat(full_name(space, tool.name)) for space, tool in offered]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolUse.parse(tools, choice, None, parallel)
        if choice.type != "allowed_tools":
            name = _resolve(offered, choice.namespace, choice.name)
            return ToolUse.parse(tools, "required", [name], parallel=False)
        if max(len(offered), len(choice.tools or ())) > MAX_TOOLS:
            raise RequestError(f"there are more than {MAX_TOOLS:,} tools", "tools")
        names = []
        for tool in choice.tools or ():
            if tool.type == "namespace" and tool.tools is None:
                inside = [own for space, own in offered if space == tool.name]
                names += [full_name(tool.name, own.name) for own in inside]
            elif tool.type == "namespace":
                names += [full_name(tool.name, own.name) for own in tool.tools or ()]
            elif tool.type in OWN_TOOLS:
                names.append(_resolve(offered, tool.namespace, tool.name))
        return ToolUse.parse(tools, choice.mode or "auto", names, parallel)


def _resolve(
    offered: list[tuple[str | None, FlatTool]], namespace: str | None, name: str | None
) -> str:
    """The model's name for a tool. Its namespace may be left out, if only one has the name."""
    spaces = [space for space, tool in offered if tool.name == name]
    if not namespace and len(spaces) > 1 and None not in spaces:
        message = f"tool_choice names {name!r}, which several namespaces have; add `namespace`"
        raise RequestError(message, "tool_choice")
    return full_name(namespace or (spaces[0] if len(spaces) == 1 else None), name)
