"""The body of /v1/responses. Nothing is stored, so a request brings its whole history."""

from typing import Literal

import msgspec

from jaxllm.api.bodies import Format, GeneratingBody, effort_variables
from jaxllm.api.job import Job, Json, Reply, Run
from jaxllm.api.protocols import logprobs
from jaxllm.api.protocols.responses_reply import Named, ResponseReply
from jaxllm.engine.intake import RequestFactory
from jaxllm.errors import RequestError
from jaxllm.text.chat_template import Chat
from jaxllm.text.messages import text_of
from jaxllm.text.tools.tool import ToolUse


class Item(msgspec.Struct):
    """A message, reasoning, or a call of a function or a custom tool, or its output."""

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


class FlatTool(msgspec.Struct, omit_defaults=True):
    """To the model, a custom tool is a function of one string."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: "list[FlatTool] | None" = None  # of a namespace

    def for_chat(self, name: str) -> Json:
        function = {"name": name, "description": self.description, "strict": self.strict}
        if self.type != "custom":
            return {"type": self.type, "function": function | {"parameters": self.parameters}}
        text = {"type": "string"}
        if definition := (self.format or {}).get("definition"):
            text["description"] = f"Follows this grammar:\n{definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"function": function | {"parameters": parameters, "strict": True}}


class FlatChoice(msgspec.Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[FlatTool] | None = None


class TextOptions(msgspec.Struct, omit_defaults=True):
    format: Format | None = None


class Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponseBody(GeneratingBody):
    unsupported = GeneratingBody.unsupported | {
        "background": (False,),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
    }

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[FlatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FlatChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None

    def job(self, factory: RequestFactory) -> Job:
        variables = effort_variables(self.reasoning.effort if self.reasoning else None)
        chat = Chat(
            self._messages(), self._tool_use(), variables | (self.chat_template_kwargs or {})
        )
        wanted = self.text.format.structured() if self.text and self.text.format else None
        count = logprobs.check(self.top_logprobs)
        reports = count or "message.output_text.logprobs" in (self.include or ())
        own = {"max_tokens": self.max_output_tokens, "logprobs": count if reports else None}
        return Job(chat, self.sampling_params(None, wanted, **own))

    def reply(self, run: Run) -> Reply:
        repeated = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": self.text or {"format": {"type": "text"}},
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
        }
        named = {
            _full_name(space, tool.name): Named(tool.name, space, tool.type == "custom")
            for space, tool in self._tools()
        }
        return ResponseReply(run, repeated, named)

    def _tools(self) -> list[tuple[str | None, FlatTool]]:
        """Each with its namespace.

        Agents offer hosted tools, such as web search, beside their own, and do without them. If
        there are no others, the request depends on them, and they are kept to be refused.
        """
        tools = [
            (given.name if given.type == "namespace" else None, tool)
            for given in self.tools or ()
            for tool in (given.tools or () if given.type == "namespace" else [given])
        ]
        return [pair for pair in tools if pair[1].type in ("function", "custom")] or tools

    def _tool_use(self) -> ToolUse:
        tools = [tool.for_chat(_full_name(space, tool.name)) for space, tool in self._tools()]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolUse.parse(tools, choice, None, parallel)
        if choice.type != "allowed_tools":
            return ToolUse.parse(tools, "required", [choice.name or ""], parallel=False)
        names = [tool.name or "" for tool in choice.tools or ()]
        return ToolUse.parse(tools, choice.mode or "auto", names, parallel)

    def _messages(self) -> list[Json]:
        """The assistant's items in a row, reasoning to calls, are one message. So are a user's."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        for index, item in enumerate(items):
            kind, where = item.type or "message", f"input[{index}]"
            if kind == "message" and item.role != "assistant":
                if not (messages and messages[-1]["role"] == item.role == "user"):
                    messages.append({"role": item.role, "content": []})
                messages[-1]["content"].append({"text": text_of(item.content or "", where)})
            elif kind in ("function_call_output", "custom_tool_call_output"):
                output = text_of(item.output or "", where)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            elif kind in ("message", "reasoning", "function_call", "custom_tool_call"):
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "tool_calls": []})
                _extend(messages[-1], kind, item, where)
            else:
                raise RequestError(f"{where} has type {kind!r}, which is not supported", where)
        return messages


def _full_name(namespace: str | None, name: str | None) -> str:
    return ".".join(filter(None, (namespace, name)))


def _extend(message: Json, kind: str, item: Item, where: str) -> None:
    if kind.endswith("call"):
        arguments = item.arguments if kind == "function_call" else {"input": item.input or ""}
        function = {"name": _full_name(item.namespace, item.name), "arguments": arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    elif text := text_of(item.content or item.summary or "", where):
        key = "content" if kind == "message" else "reasoning"
        message.setdefault(key, []).append({"text": text})
