"""The reply of /v1/responses: its items, and the typed events that announce them."""

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Raw

from jaxllm.api import errors
from jaxllm.api.jobs.job import Event, Json, Submission, new_id
from jaxllm.api.protocols import logprobs
from jaxllm.api.protocols.blocks import BlockReply, ContentBlock
from jaxllm.errors import ContextError
from jaxllm.text.parts import Arguments, Text, Thought
from jaxllm.text.tools import custom


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str | None
    namespace: str | None = None
    is_custom: bool = False


class ResponseReply(BlockReply):
    def __init__(
        self, submission: Submission, repeated: Json, tools: Mapping[str, ClientTool]
    ) -> None:
        """`repeated` has the request's fields to echo. `tools` is keyed by the model's names."""
        super().__init__(submission)
        self._repeated, self._tools, self._numbers = repeated, tools, itertools.count()
        self._unsent: list[Raw] = []  # logprobs of the tokens whose text is still held back
        self._logprobs: defaultdict[int, list[Raw]] = defaultdict(list)

    def add(self, event: Event) -> list[Json]:
        if event.delta.ranked:
            self._unsent += logprobs.for_chat(self.submission.tokenizer, [event.delta.ranked])
        return super().add(event)

    def begin(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def keep_alive(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def opened(self, block: ContentBlock) -> list[Json]:
        item = self._item(block, "in_progress")
        added = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind is Arguments:
            return [added]
        return [added, self._about(block, "content_part.added", part=self._part(block))]

    def grew(self, block: ContentBlock, text: str) -> list[Json]:
        unsent, self._unsent = self._unsent, []
        if block.kind is Text:
            self._logprobs[block.index] += unsent
            return [self._about(block, "output_text.delta", delta=text, logprobs=unsent)]
        if block.kind is Thought:
            return [self._about(block, "reasoning_text.delta", delta=text)]
        if self._tool(block).is_custom:  # its input is known once the JSON around it is whole
            return []
        return [self._about(block, "function_call_arguments.delta", delta=text)]

    def closed(self, block: ContentBlock) -> list[Json]:
        item, text = self._item(block), block.text
        endings: list[tuple[str, Json]]
        if block.kind is Text:
            endings = [
                ("output_text.done", {"text": text, "logprobs": self._logprobs[block.index]})
            ]
        elif block.kind is Thought:
            endings = [("reasoning_text.done", {"text": text})]
        elif self._tool(block).is_custom:
            endings = [
                ("custom_tool_call_input.delta", {"delta": item["input"]}),
                ("custom_tool_call_input.done", {"input": item["input"]}),
            ]
        else:
            endings = [("function_call_arguments.done", {"name": item["name"], "arguments": text})]
        if block.kind is not Arguments:
            endings.append(("content_part.done", {"part": self._part(block)}))
        events = [self._about(block, kind, **fields) for kind, fields in endings]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def end(self) -> list[Json]:
        response = self.result()
        return [self._event(response["status"], response=response)]

    def failure(self, error: Exception) -> list[Json]:
        failure = errors.describe(error)
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": failure.message}}
        return [self._event("failed", response=response)]

    def result(self) -> Json:
        submission, cut_short = self.submission, self.last.finish_reason == "length"
        cached = {"cached_tokens": submission.num_cached, "cache_write_tokens": 0}
        return self._response("incomplete" if cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": submission.num_prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": submission.num_generated,
                "output_tokens_details": {"reasoning_tokens": submission.num_thought},
                "total_tokens": submission.num_prompt_tokens + submission.num_generated,
            },
        }

    def _response(self, status: str) -> Json:
        submission, params = self.submission, self.submission.requests[0].params
        return self._repeated | {
            **{"id": f"resp_{submission.key}", "object": "response"},
            **{"created_at": submission.created, "model": submission.model},
            **{"temperature": params.temperature, "top_p": params.top_p},
            **{"status": status, "output": [], "store": False},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _item(self, block: ContentBlock, status: str | None = None) -> Json:
        """A block as an output item. With a `status`, it is only announced, and has no content."""
        item: Json = {"id": _id(block)}
        item["status"] = status or ("incomplete" if block.cut_short else "completed")
        content = [] if status else [self._part(block)]
        if block.kind is Text:
            return item | {"type": "message", "role": "assistant", "content": content}
        if block.kind is Thought:
            return item | {"type": "reasoning", "summary": [], "content": content}
        name, namespace, is_custom = self._tool(block)
        item |= {"call_id": f"call_{block.id}", "name": name}
        item |= {"namespace": namespace} if namespace else {}
        if not is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        return item | {"type": "custom_tool_call", "input": custom.input_of(block.text)}

    def _tool(self, block: ContentBlock) -> ClientTool:
        return self._tools.get(block.name, ClientTool(block.name))

    def _part(self, block: ContentBlock) -> Json:
        if block.kind is Thought:
            return {"type": "reasoning_text", "text": block.text}
        entries = self._logprobs[block.index].copy()
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": entries}

    def _about(self, block: ContentBlock, kind: str, **fields: Any) -> Json:
        fields |= {} if block.kind is Arguments else {"content_index": 0}
        return self._event(kind, item_id=_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def overflow_events(error: ContextError, repeated: Json, model: str) -> bytes:
    """A whole stream that fails. OpenAI's libraries raise at `error`, and Codex reads the last."""
    details = errors.describe(error).for_openai()["error"]
    response = repeated | {"id": new_id("resp"), "object": "response", "model": model}
    response |= {"created_at": int(time.time()), "status": "in_progress", "output": []}
    failed = {"status": "failed", "error": {key: details[key] for key in ("code", "message")}}
    payloads = [
        {"type": "response.created", "response": response},
        details | {"type": "error", "error": details},
        {"type": "response.failed", "response": response | failed},
    ]
    return ResponseReply.encode([own | {"sequence_number": i} for i, own in enumerate(payloads)])


def _id(block: ContentBlock) -> str:
    prefixes = {Text: "msg", Thought: "rs", Arguments: "fc"}
    return f"{prefixes[block.kind]}_{block.id}"
