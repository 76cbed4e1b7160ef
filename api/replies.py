"""Writes the engine's deltas as OpenAI's completion objects, whole or in chunks."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from jaxllm.api.schema import StreamOptions
from jaxllm.engine.request import Delta, Request

Json = dict[str, Any]


class Reply:
    """The answer to one HTTP request, with a choice for each engine request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, requests: Sequence[Request]) -> None:
        self.requests = requests
        self._index = {request: index for index, request in enumerate(requests)}
        self._counts = dict.fromkeys(requests, 0)  # tokens seen so far
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        texts: dict[Request, list[str]] = {request: [] for request in self.requests}
        last = {}
        async for delta in deltas:
            self._counts[delta.request] += 1
            texts[delta.request].append(delta.text)
            last[delta.request] = delta
        choices = [self._choice(last[r], self._content("".join(texts[r]))) for r in self.requests]
        body = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._header | body

    async def chunks(
        self, deltas: AsyncIterator[Delta], options: StreamOptions
    ) -> AsyncIterator[Json]:
        """One chunk per token. The first waits for its token, since clients time it."""
        header = self._header | {"object": self.chunk_object}
        async for delta in deltas:
            self._counts[delta.request] += 1
            content = self._piece(delta.text, first=self._counts[delta.request] == 1)
            chunk = header | {"choices": [self._choice(delta, content)]}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield chunk
        if options.include_usage:
            yield header | {"choices": [], "usage": self._usage()}

    def _choice(self, delta: Delta, content: Json) -> Json:
        index = self._index[delta.request]
        return {"index": index, **content, "logprobs": None, "finish_reason": delta.finish_reason}

    def _usage(self) -> Json:
        prompt = sum(request.num_prompt_tokens for request in self.requests)
        cached = sum(request.sequence.num_cached or 0 for request in self.requests)
        completion = sum(self._counts.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _content(self, text: str) -> Json:
        raise NotImplementedError

    def _piece(self, text: str, first: bool) -> Json:
        return self._content(text)


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _piece(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}
