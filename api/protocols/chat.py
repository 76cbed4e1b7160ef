"""/v1/chat/completions."""

from collections import Counter
from typing import Annotated, Any, Literal

import msgspec

from jaxllm.api.bodies import effort_variables
from jaxllm.api.job import Event, Job, Json, Reply, Run, new_id
from jaxllm.api.protocols import logprobs
from jaxllm.api.protocols.choices import ChoicesBody, ChoicesReply
from jaxllm.engine.intake import RequestFactory
from jaxllm.engine.output import Ranked
from jaxllm.engine.request import Request
from jaxllm.text.chat_template import Chat
from jaxllm.text.messages import ROLES
from jaxllm.text.parts import Call, Text, Thought
from jaxllm.text.tools.tool import ToolUse


def _described(required: str, **properties: Json) -> Json:
    return {"type": "object", "required": [required], "properties": properties}


# These two reach the template with all their fields, in order. So they are described, not typed.
STRING: Json = {"type": "string"}
FUNCTION = _described("name", name=STRING, description=STRING, parameters={"type": "object"})
CALL = _described("function", id=STRING, function=_described("name", name=STRING, arguments=STRING))
MESSAGE = _described(
    "role",
    role={"enum": [*ROLES, "developer"]},
    content={"type": ["string", "array", "null"], "items": _described("text", text=STRING)},
    reasoning=STRING,
    tool_calls={"type": "array", "items": CALL},
    tool_call_id=STRING,
)
Message = Annotated[Json, msgspec.Meta(extra_json_schema=MESSAGE)]
Tool = Annotated[Json, msgspec.Meta(extra_json_schema=_described("function", function=FUNCTION))]


class Named(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct, tag="function"):
    function: Named


class Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: Allowed


class ChatBody(ChoicesBody):
    """`messages` may also be one string, which is the prompt as it stands."""

    unsupported = ChoicesBody.unsupported | {
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: str | list[Message]
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def job(self, factory: RequestFactory) -> Job:
        return Job(self.chat(), self.params(default_max_tokens=None), self.add_special_tokens)

    def reply(self, run: Run) -> Reply:
        return ChatReply(run, self)

    def chat(self) -> Chat:
        variables = effort_variables(self.reasoning_effort) | (self.chat_template_kwargs or {})
        variables |= {"documents": self.documents} if self.documents else {}
        ending = self.add_generation_prompt, bool(self.continue_final_message)
        return Chat(self.messages, self._tool_use(), variables, *ending)

    def _tool_use(self) -> ToolUse:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, NamedTool):
            return ToolUse.parse(self.tools, "required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolUse.parse(self.tools, choice.allowed_tools.mode, names, parallel)
        return ToolUse.parse(self.tools, choice, None, parallel)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, run: Run, body: ChatBody) -> None:
        super().__init__(run, body)
        self._shows_thought = body.include_reasoning is not False
        self._num_calls: Counter[int] = Counter()
        self._has_text: set[int] = set()
        self._interrupted: set[int] = set()  # choices with a call since their last text

    def _opening(self) -> Json:
        return self._about_prompt(self.run.requests[0])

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
                    function = {"name": part.name, "arguments": ""}
                    call = {"id": new_id("call"), "type": "function", "function": function}
                    calls.append({"index": self._num_calls[choice], **call} if streamed else call)
                    self._num_calls[choice] += 1
                    self._interrupted |= self._has_text & {choice}
                else:
                    if not calls:  # an earlier chunk began it
                        index = self._num_calls[choice] - 1
                        calls.append({"index": index, "function": {"arguments": ""}})
                    calls[-1]["function"]["arguments"] += part.text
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

    def _logprobs(self, index: int, request: Request, tokens: list[Ranked]) -> Json:
        return {"content": logprobs.for_chat(self.run.tokenizer, tokens), "refusal": None}
