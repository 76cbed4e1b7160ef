"""Anthropic's /v1/messages."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import msgspec

from jaxllm.api import errors
from jaxllm.api.jobs.bodies import GeneratingBody, ReasoningConfig, TextFormat, ThinkingConfig
from jaxllm.api.jobs.job import Job, Json, Reply, Submission
from jaxllm.api.protocols import placeholders
from jaxllm.api.protocols.blocks import BlockReply, ContentBlock
from jaxllm.errors import RequestError, brief
from jaxllm.request.factory import RequestFactory
from jaxllm.text.chat.messages import OPTIONAL, parts_of
from jaxllm.text.chat.template import Chat
from jaxllm.text.parts import Arguments, Text, Thought
from jaxllm.text.tools import json_call
from jaxllm.text.tools.tool import ToolUse

# Claude Code opens the system prompt with this block. It is no instruction, and it changes with
# every request, so that nothing after it would ever be found in the prefix cache.
BILLING = "x-anthropic-billing-header:"
# The types that any turn may have. A user's may also have images.
OWN_BLOCKS = "text", "thinking", "redacted_thinking", "tool_use", "tool_result"


class Content(msgspec.Struct):
    """A block of type text, image, thinking, tool_use or tool_result. Others become text."""

    type: str
    text: str | None = None
    source: Json | str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[Json] | None = None
    is_error: bool | None = None
    status: str | None = None
    is_optional: bool = False  # whether an image that cannot be read is left out


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Content] | None = None


class InputTool(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None

    def for_chat(self) -> Json:
        function: Json = {"name": self.name, "description": self.description, "strict": self.strict}
        kind = "function" if self.type in (None, "custom") else self.type
        function |= {"parameters": self.input_schema, "examples": self.input_examples}
        return {"type": kind, "function": function}


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(msgspec.Struct):
    format: TextFormat | None = None
    effort: str | None = None


class MessagesBody(GeneratingBody):
    """Consecutive turns of one role are merged. A final assistant turn is continued."""

    messages: list[Turn]
    system: str | list[Content] | None = None
    stop_sequences: list[str] | None = None
    tools: list[InputTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: TextFormat | None = None
    chat_template_kwargs: Json | None = None

    @classmethod
    def adopt(cls, given: dict[str, Any]) -> None:
        """Blocks of other types have fields of any shape, so they are replaced before parsing."""
        super().adopt(given)
        if not isinstance(turns := given.get("messages"), list):
            return
        for turn in turns:
            if isinstance(turn, dict) and isinstance(blocks := turn.get("content"), list):
                asks = turn is turns[-1] and turn.get("role") == "user" and not given.get("tools")
                turn["content"] = [_own_block(block, turn.get("role"), asks) for block in blocks]

    def job(self, factory: RequestFactory) -> Job:
        wanted = (self.output_config and self.output_config.format) or self.output_format
        structured = wanted.structured() if wanted else None
        others = [self.stop] if isinstance(self.stop, str) else self.stop or []
        own = {
            "stop": [*(self.stop_sequences or ()), *others] or None,
            "thinking_token_budget": self.thinking.budget_tokens if self.thinking else None,
            # With no output, the request only fills the cache. This reply shows no echo.
            "echo": self.max_tokens == 0,
        }
        return Job(self.chat(), self.sampling_params(None, structured, **own), self.stream)

    def reply(self, submission: Submission) -> Reply:
        return MessageReply(submission, self.stop_sequences or [])

    def chat(self) -> Chat:
        messages = list(_messages("system", _blocks(self.system)))
        for role, turns in itertools.groupby(self.messages, lambda turn: turn.role):
            messages += _messages(role, [b for turn in turns for b in _blocks(turn.content)])
        effort = self.output_config.effort if self.output_config else None
        thinks = self.thinking is not None and self.thinking.is_enabled
        variables = ReasoningConfig(effort, thinks).variables() | (self.chat_template_kwargs or {})
        last = messages[-1] if messages else {}
        goes_on = last.get("role") == "assistant" and not last.get("tool_calls")
        return Chat(messages, self._tool_use(), variables, continue_final_message=goes_on)

    def _tool_use(self) -> ToolUse:
        """As in Responses, hosted tools are left out, or refused if there are no others."""
        tools = [tool.for_chat() for tool in self.tools or ()]
        tools = [tool for tool in tools if tool["type"] == "function"] or tools
        choice = self.tool_choice or ToolChoice("auto")
        if choice.type == "tool":
            return ToolUse.parse(tools, "required", [choice.name or ""], parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        use = ToolUse.parse(tools, mode, None, not choice.disable_parallel_tool_use)
        return replace(use, well_formed=bool(use.allowed))  # `input` must be an object


def _own_block(block: Any, role: Any, is_asked: bool) -> Any:
    if not isinstance(block, dict) or block.get("type", "text") in OWN_BLOCKS:
        return block
    if block["type"] == "image" and role == "user":
        return block | {OPTIONAL: not is_asked}
    if is_asked and not placeholders.has_own_text(block):
        kind = brief(block["type"])
        message = f"the last turn has a block of type {kind}, which this model cannot read"
        raise RequestError(message, "messages")
    return {"type": "text", "text": placeholders.describe(block)}


def _blocks(content: str | list[Content] | None) -> list[Content]:
    return [Content("text", content)] if isinstance(content, str) else content or []


def _messages(role: str, blocks: list[Content]) -> Iterator[Json]:
    """Converts a turn to chat messages, in which each tool result is a message of its own."""
    parts: list[Json] = []
    thoughts, calls = [], []
    for block in blocks:
        if block.type == "text":
            if not (role == "system" and (block.text or "").startswith(BILLING)):
                parts.append({"text": block.text or ""})
            elif rest := (block.text or "").partition("\n")[2]:
                parts.append({"text": rest})
        elif block.type == "image":
            parts.append({"type": "image", "source": block.source, OPTIONAL: block.is_optional})
        elif block.type == "thinking":
            thoughts.append(block.thinking or "")
        elif block.type == "tool_use":
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "function": function})
        elif block.type == "tool_result":
            result = parts_of(placeholders.lenient(block.content or ""), "a tool_result's content")
            outcome = {"is_error": block.is_error, "status": block.status}
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result, **outcome}
        elif block.type != "redacted_thinking":
            message = f"system has a block of type {brief(block.type)}, which is not supported"
            raise RequestError(message, "messages")
    if parts or thoughts or calls:
        message_fields = {"reasoning": "\n".join(thoughts) or None, "tool_calls": calls}
        yield {"role": role, "content": parts, **message_fields}


class MessageReply(BlockReply):
    def __init__(self, submission: Submission, stops: list[str]) -> None:
        super().__init__(submission)
        self._stops = stops

    def begin(self) -> list[Json]:
        """No token is known to be cached yet. `message_delta` has the true usage."""
        message = self._message([], {"stop_reason": None, "stop_sequence": None})
        return [{"type": "message_start", "message": message}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def opened(self, block: ContentBlock) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: ContentBlock, text: str) -> list[Json]:
        kind, key = {
            Text: ("text_delta", "text"),
            Thought: ("thinking_delta", "thinking"),
            Arguments: ("input_json_delta", "partial_json"),
        }[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def closed(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def end(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [ending, {"type": "message_stop"}]

    def failure(self, error: Exception) -> list[Json]:
        return [errors.describe(error).for_anthropic()]

    def result(self) -> Json:
        return self._message(list(map(_content, self.blocks)), self._ending())

    def _message(self, content: list[Json], ending: Json) -> Json:
        key, model = self.submission.key, self.submission.model
        header = {"id": f"msg_{key}", "type": "message", "model": model}
        return header | {"role": "assistant", "content": content, **ending, "usage": self._usage()}

    def _ending(self) -> Json:
        if self.last.stop_reason in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_reason}
        reason = "tool_use" if any(block.name for block in self.blocks) else "end_turn"
        if self.last.finish_reason == "length":
            as_asked = self.submission.num_generated == self.last.request.params.max_tokens
            reason = "max_tokens" if as_asked else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """In this protocol, `input_tokens` does not count the tokens from the prefix cache."""
        return {
            "input_tokens": self.submission.num_prompt_tokens - self.submission.num_cached,
            "cache_read_input_tokens": self.submission.num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.submission.num_generated,
        }


def _content(block: ContentBlock) -> Json:
    if block.kind is Text:
        return {"type": "text", "text": block.text}
    if block.kind is Thought:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments: Any = json_call.loads(block.text)
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
