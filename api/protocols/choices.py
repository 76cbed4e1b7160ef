"""What OpenAI's chats and completions share: their settings, and a reply made of choices."""

import uuid
from typing import Any, ClassVar, Literal

import msgspec

from jaxllm.api.jobs.bodies import GeneratingBody, TextFormat
from jaxllm.api.jobs.job import Event, Json, Reply, Submission
from jaxllm.api.protocols import logprobs
from jaxllm.errors import RequestError
from jaxllm.request.output import Delta, Ranked
from jaxllm.request.params import SamplingParams
from jaxllm.request.request import Request
from jaxllm.text.parts import Text, Thought

PLACEHOLDER = uuid.uuid4().hex  # no client sees it, so none can put it in a chunk


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    """llama.cpp's clients put the schema in `schema`, and TGI's in `value`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None
    value: dict[str, Any] | None = None
    strict: bool | None = None

    def structured(self) -> dict[str, Any] | None:
        named = self.json_schema or NamedSchema(strict=self.strict)
        schema = self.schema or self.value or None if named.schema is None else named.schema
        return TextFormat(type=self.type, schema=schema, strict=named.strict).structured()


class ChoicesBody(GeneratingBody, kw_only=True):
    max_completion_tokens: int | None = None
    n: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | str | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    stream_options: StreamOptions | None = None

    def params(self, default_max_tokens: int | None) -> SamplingParams:
        wanted = self.response_format.structured() if self.response_format else None
        # Chats say `logprobs: true, top_logprobs: 5`, and completions `logprobs: 5`.
        if self.logprobs is False:
            self.logprobs = None
        if self.top_logprobs and self.logprobs is None:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        count = logprobs.check(self.top_logprobs) or (0 if self.logprobs is True else self.logprobs)
        own = {"max_tokens": self.max_completion_tokens, "logprobs": count}
        return self.sampling_params(default_max_tokens, wanted, **own)


class ChunkTemplate(msgspec.Struct):
    """The event that adds one kind of text to one choice, cut where that text goes."""

    kind: type[Text | Thought]
    pieces: tuple[bytes, ...]


class ChoicesReply(Reply):
    """A reply made of choices. When it is streamed, it has one chunk for each token."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, submission: Submission, body: ChoicesBody) -> None:
        super().__init__(submission)
        self.gives_ids = bool(body.return_token_ids)
        self._options = body.stream_options or StreamOptions()
        self._started: set[int] = set()
        params, count = submission.requests[0].params, len(submission.requests)
        self._templates: list[ChunkTemplate | None] = [None] * (count * params.n)  # by choice
        self._only_template: tuple[bytes, ...] = ()  # that of a lone choice of plain text
        self._repeats = not (  # whether chunks say nothing of their tokens but the text
            self.gives_ids or self._options.continuous_usage_stats or params.logprobs is not None
        )
        self._header = {
            "id": f"{self.id_prefix}-{submission.key}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": submission.created,
            "model": submission.model,
        }

    def whole(self, events: list[Event]) -> Json:
        each: dict[int, list[Event]] = {}
        for event in events:
            each.setdefault(event.choice, []).append(event)
        choices = [self._choice(each[index], True, False) for index in sorted(each)]
        return self._header | {"choices": choices, "usage": self._usage()} | self._opening()

    def stream(self, delta: Delta) -> bytes:
        """Most chunks differ from the one before only in their text, and are made from its JSON."""
        if self._only_template and not delta.finish_reason:  # there is nothing to parse or look up
            self.submission.num_generated += 1
            return msgspec.json.encode(delta.text).join(self._only_template)
        event = self.submission.event(delta)
        parts, template = event.parts, self._templates[event.choice]
        only = parts[0] if len(parts) == 1 and not delta.finish_reason else None
        if template is not None and isinstance(only, template.kind):
            return msgspec.json.encode(only.text).join(template.pieces)
        data = self.encode(self.add(event))
        if self._repeats and isinstance(only, Text | Thought):
            self._templates[event.choice] = template = self._template(event, type(only))
            if len(self._templates) == 1 and not self.submission.is_parsed:
                self._only_template = template.pieces
        elif parts:  # a tool call changes how the next text is written
            self._templates[event.choice] = None
        return data

    def add(self, event: Event) -> list[Json]:
        first = event.choice not in self._started
        chunk = self._header | {"choices": [self._choice([event], first, True)]}
        if not self._started:
            chunk |= self._opening()
        self._started.add(event.choice)
        return [chunk | self._running_usage()]

    def _empty_chunk(self, index: int, content: Json) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None, **content}
        return self._header | {"choices": [choice]} | self._running_usage()

    def _running_usage(self) -> Json:
        if not self._options.include_usage:
            return {}
        return {"usage": self._usage() if self._options.continuous_usage_stats else None}

    def end(self) -> list[Json]:
        wanted = self._options.include_usage
        return [self._header | {"choices": [], "usage": self._usage()}] if wanted else []

    def _template(self, event: Event, kind: type[Text | Thought]) -> ChunkTemplate:
        """Writes the event again, with a placeholder for its text."""
        delta = msgspec.structs.replace(event.delta, text=PLACEHOLDER)
        data = self.encode(self.add(Event(event.choice, delta, [kind(PLACEHOLDER)])))
        return ChunkTemplate(kind, tuple(data.split(msgspec.json.encode(PLACEHOLDER))))

    def _choice(self, events: list[Event], first: bool, streamed: bool) -> Json:
        index, last = events[-1].choice, events[-1].delta
        choice: Json = {"index": index, "logprobs": None, "finish_reason": last.finish_reason}
        choice |= self._content(events, first, streamed)
        if last.request.params.logprobs is not None:
            ranked = [event.delta.ranked for event in events if event.delta.ranked]
            choice["logprobs"] = self._logprobs(index, last.request, ranked)
        if self.gives_ids:
            choice["token_ids"] = [e.delta.token for e in events if e.delta.token is not None]
        if last.finish_reason:
            choice["stop_reason"] = last.stop_reason
        return choice

    def _usage(self) -> Json:
        submission = self.submission
        usage = {
            "prompt_tokens": submission.num_prompt_tokens,
            "completion_tokens": submission.num_generated,
            "total_tokens": submission.num_prompt_tokens + submission.num_generated,
            "prompt_tokens_details": {"cached_tokens": submission.num_cached},
        }
        if submission.form.thinking != "never":
            usage["completion_tokens_details"] = {"reasoning_tokens": submission.num_thought}
        return usage

    def _about_prompt(self, request: Request) -> Json:
        about: Json = {"prompt_token_ids": request.prompt} if self.gives_ids else {}
        if request.params.prompt_logprobs is not None:
            about["prompt_logprobs"] = logprobs.for_prompt(self.submission.tokenizer, request)
        return about

    def _opening(self) -> Json:
        """Fields that only the whole reply and the first chunk have."""
        return {}

    def _content(self, events: list[Event], first: bool, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, request: Request, tokens: list[Ranked]) -> Json:
        raise NotImplementedError
