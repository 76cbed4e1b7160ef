"""OpenAI's /v1/chat/completions."""

import copy
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec

from jaxllm.api.jobs.bodies import ReasoningConfig, ThinkingConfig
from jaxllm.api.jobs.job import Event, Job, Json, Reply, Submission, new_id
from jaxllm.api.protocols import logprobs, placeholders
from jaxllm.api.protocols.choices import ChoicesBody, ChoicesReply
from jaxllm.request.factory import RequestFactory
from jaxllm.request.output import Ranked
from jaxllm.request.request import Request
from jaxllm.text.chat.messages import ROLES
from jaxllm.text.chat.template import Chat
from jaxllm.text.parts import Call, Text, Thought
from jaxllm.text.tools import custom
from jaxllm.text.tools.tool import ToolUse


def _described(required: str, **properties: Json) -> Json:
    return {"type": "object", "required": [required], "properties": properties}


# Messages and tools must reach the template with all their fields, in order. So they stay plain
# dicts, and these schemas only describe them in the OpenAPI document.
STRING: Json = {"type": "string"}
FUNCTION = _described("name", name=STRING, description=STRING, parameters={"type": "object"})
CALL = _described("function", id=STRING, function=_described("name", name=STRING, arguments=STRING))
CUSTOM = _described("name", name=STRING, description=STRING, format={"type": "object"})
TOOL = {"anyOf": [_described("function", function=FUNCTION), _described("custom", custom=CUSTOM)]}
IMAGE = _described("type", type={"const": "image_url"}, image_url=_described("url", url=STRING))
PART = {"anyOf": [_described("text", text=STRING), IMAGE]}
MESSAGE = _described(
    "role",
    role={"enum": [*ROLES, "developer"]},
    content={"type": ["string", "array", "null"], "items": PART},
    reasoning=STRING,
    tool_calls={"type": "array", "items": CALL},
    tool_call_id=STRING,
)
MessageJson = Annotated[Json, msgspec.Meta(extra_json_schema=MESSAGE)]
ToolJson = Annotated[Json, msgspec.Meta(extra_json_schema=TOOL)]


class ToolName(msgspec.Struct):
    name: str


class NamedFunction(msgspec.Struct, tag="function"):
    function: ToolName


class NamedCustomTool(msgspec.Struct, tag="custom"):
    custom: ToolName


NamedTool = NamedFunction | NamedCustomTool


class Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: Allowed


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


class ChatBody(ChoicesBody):
    """`messages` may also be one string, which is the prompt as it stands."""

    unsupported = ("echo",)

    messages: str | list[MessageJson]
    tools: list[ToolJson] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningConfig | bool | None = None
    thinking: ThinkingConfig | bool | None = None
    include_reasoning: bool | None = None
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def job(self, factory: RequestFactory) -> Job:
        if self.thinking_token_budget is None:
            self.thinking_token_budget = self.merged_reasoning().max_tokens
        params = self.params(default_max_tokens=None)
        return Job(self.chat(), params, self.stream, self.add_special_tokens)

    def reply(self, submission: Submission) -> Reply:
        return ChatReply(submission, self)

    def merged_reasoning(self) -> ReasoningConfig:
        """Merges all the ways in which chat clients ask for reasoning into one setting."""
        given, thinking = self.reasoning, self.thinking
        merged = ReasoningConfig(enabled=given) if isinstance(given, bool | None) else given
        merged = copy.copy(merged)
        merged.effort = self.reasoning_effort or merged.effort
        merged.exclude = merged.exclude or self.include_reasoning is False
        if isinstance(thinking, ThinkingConfig):
            merged.enabled, merged.max_tokens = thinking.is_enabled, thinking.budget_tokens
        elif thinking is not None:
            merged.enabled = thinking
        return merged

    def chat(self) -> Chat:
        variables = self.merged_reasoning().variables() | (self.chat_template_kwargs or {})
        variables |= {"documents": self.documents} if self.documents else {}
        ending = self.add_generation_prompt, bool(self.continue_final_message)
        return Chat(self._messages(), self._tool_use(), variables, *ending)

    def _messages(self) -> str | list[Json]:
        if isinstance(self.messages, str):
            return self.messages
        asks = not self.tools and self.messages and self.messages[-1].get("role") == "user"
        count = len(self.messages) - bool(asks)
        return [*map(_lenient, self.messages[:count]), *self.messages[count:]]

    def _tool_use(self) -> ToolUse:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolUse.parse(self.tools, choice, None, parallel)
        if isinstance(choice, AllowedTools):
            names = list(map(_name, choice.allowed_tools.tools))
            return ToolUse.parse(self.tools, choice.allowed_tools.mode, names, parallel)
        return ToolUse.parse(self.tools, "required", [_name(choice)], parallel=False)


def _lenient(message: Json) -> Json:
    if not isinstance(content := message.get("content"), list):
        return message
    may_have_images = message.get("role") in ("user", "tool", "function")
    return message | {"content": placeholders.lenient(content, may_have_images)}


def _name(tool: NamedTool) -> str:
    return (tool.function if isinstance(tool, NamedFunction) else tool.custom).name


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, submission: Submission, body: ChatBody) -> None:
        super().__init__(submission, body)
        self._shows_thought = not body.merged_reasoning().exclude
        self._num_calls: Counter[int] = Counter()
        self._has_text: set[int] = set()
        self._interrupted: set[int] = set()  # choices with a call since their last text
        tools = body.tools or ()
        self._custom = {tool["custom"]["name"] for tool in tools if tool.get("type") == "custom"}
        self._custom_calls: dict[int, list[str]] = {}  # the arguments of each choice's open call

    def begin(self) -> list[Json]:
        """A client that asks about tokens expects one in every chunk, and so has to wait."""
        params = self.submission.requests[0].params
        if params.scores_prompt or params.logprobs is not None or self.gives_ids:
            return []
        self._started.update(range(params.n))
        content = {"delta": {"role": "assistant", "content": ""}}
        return [self._empty_chunk(index, content) for index in range(params.n)]

    def keep_alive(self) -> list[Json]:
        if self.submission.num_generated or not self._started:  # the first choice may have ended
            return []
        return [self._empty_chunk(0, {"delta": {"content": ""}})]

    def _opening(self) -> Json:
        return self._about_prompt(self.submission.requests[0])

    def _content(self, events: list[Event], first: bool, streamed: bool) -> Json:
        choice, text, thought = events[0].choice, "", ""
        calls: list[Json] = []
        for event in events:
            for part in event.parts:
                if isinstance(part, Text):
                    text += ("\n\n" if choice in self._interrupted else "") + part.text
                    self._interrupted.discard(choice)
                    self._has_text.add(choice)
                elif isinstance(part, Thought):
                    thought += part.text
                elif isinstance(part, Call):
                    self._close_custom_call(choice, calls)
                    call = self._open_call(choice, part.name)
                    calls.append(
                        {"index": self._num_calls[choice] - 1, **call} if streamed else call
                    )
                elif choice in self._custom_calls:
                    self._custom_calls[choice].append(part.text)
                else:
                    self._extend_call(choice, calls, "function", "arguments", part.text)
        if events[-1].delta.finish_reason:
            self._close_custom_call(choice, calls)
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        message["content"] = text if text or not calls else None
        if thought and self._shows_thought:  # clients are divided over the name
            message["reasoning"] = message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        content: Json = {"delta" if streamed else "message": message}
        if events[-1].delta.finish_reason == "stop" and self._num_calls[choice]:
            content["finish_reason"] = "tool_calls"
        return content

    def _open_call(self, choice: int, name: str) -> Json:
        self._num_calls[choice] += 1
        self._interrupted |= self._has_text & {choice}
        kind, key = ("custom", "input") if name in self._custom else ("function", "arguments")
        if kind == "custom":
            self._custom_calls[choice] = []
        return {"id": new_id("call"), "type": kind, kind: {"name": name, key: ""}}

    def _close_custom_call(self, choice: int, calls: list[Json]) -> None:
        """Ends an open custom call, whose input is known only once its JSON is complete."""
        if choice in self._custom_calls:
            text = custom.input_of("".join(self._custom_calls.pop(choice)))
            self._extend_call(choice, calls, "custom", "input", text)

    def _extend_call(self, choice: int, calls: list[Json], kind: str, key: str, text: str) -> None:
        if not calls:  # an earlier chunk began it
            calls.append({"index": self._num_calls[choice] - 1, kind: {key: ""}})
        calls[-1][kind][key] += text

    def _logprobs(self, index: int, request: Request, tokens: list[Ranked]) -> Json:
        return {"content": logprobs.for_chat(self.submission.tokenizer, tokens), "refusal": None}
