"""The core of every protocol: a Job goes in, events come out, and a Reply writes them."""

import time
import uuid
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from jaxllm.api import errors
from jaxllm.api.jobs import reply_size
from jaxllm.request.factory import Prompt, RequestFactory
from jaxllm.request.output import Delta
from jaxllm.request.params import SamplingParams
from jaxllm.request.request import Request
from jaxllm.text.chat.template import Chat
from jaxllm.text.parts import Part, Text, Thought
from jaxllm.text.reply import PLAIN, ReplyForm, ReplyParser
from jaxllm.text.tokenizer import Tokenizer

Json = dict[str, Any]

FEW_PROMPTS, FEW_MESSAGES = 16, 64


@dataclass(frozen=True)
class Job:
    """What one HTTP request asks the model for, whatever its protocol."""

    prompts: Chat | list[Prompt]
    params: SamplingParams
    streamed: bool | None
    add_special_tokens: bool | None = None
    repeats_prompt: bool = False  # whether each choice reports on the prompt again

    @property
    def may_be_slow(self) -> bool:
        """Whether admitting it may take long, however small its body is."""
        if self.params.structured_outputs:
            return True
        if isinstance(prompts := self.prompts, Chat):
            is_long = not isinstance(prompts.messages, str) and len(prompts.messages) > FEW_MESSAGES
            return is_long or prompts.tools.restricted
        return len(prompts) > FEW_PROMPTS

    @property
    def has_images(self) -> bool:
        return isinstance(self.prompts, Chat) and self.prompts.has_images

    def admit(
        self, factory: RequestFactory, model: str, adapter: str | None, salt: bytes
    ) -> "Submission":
        """Renders the chat, tokenizes and checks the prompts, and compiles any grammar."""
        prompts, params, form = self.prompts, self.params, PLAIN
        if isinstance(prompts, Chat):
            tokens, form = factory.encode_chat(prompts, self.add_special_tokens, salt=salt)
            prompts, params = [tokens], factory.for_chat(params)
        special = self.add_special_tokens is not False
        requests = factory.create_all(prompts, params, special, form, adapter, salt)
        reply_size.check(requests, factory.max_model_len, bool(self.streamed), self.repeats_prompt)
        return Submission(adapter or model, factory.tokenizer, requests, form)


class Event(msgspec.Struct):
    """What one token adds to one choice."""

    choice: int
    delta: Delta
    parts: list[Part]


class Submission:
    """A job in the engine: its requests, with `n` choices for each.

    It parses their deltas into events, and counts their tokens for `usage`.
    """

    def __init__(
        self, model: str, tokenizer: Tokenizer, requests: list[Request], form: ReplyForm
    ) -> None:
        self.model, self.tokenizer, self.requests, self.form = model, tokenizer, requests, form
        self.key, self.created = uuid.uuid4().hex, int(time.time())
        self.num_prompt_tokens = sum(len(request.prompt) for request in requests)
        self.num_generated = self.num_thought = 0
        self._first_choice = {r: index * r.params.n for index, r in enumerate(requests)}
        count = requests[0].params.n if form.tags or form.calls else 0
        self._parsers = [ReplyParser(form) for _ in range(count)]

    @property
    def num_cached(self) -> int:
        return sum(request.num_cached for request in self.requests)

    @property
    def is_parsed(self) -> bool:
        """If not, each delta's text is plain text."""
        return bool(self._parsers)

    def event(self, delta: Delta) -> Event:
        choice = self._first_choice[delta.request] + delta.index
        self.num_generated += delta.token is not None
        if not self._parsers:
            return Event(choice, delta, [Text(delta.text)] if delta.text else [])
        parser = self._parsers[choice]
        thought = parser.thinking
        parts = parser.push(delta.text, last=delta.finish_reason is not None)
        self.num_thought += thought or parser.thinking or Thought in map(type, parts)
        return Event(choice, delta, parts)


class Reply:
    """Writes a submission in one protocol: by `whole`, or by `begin`, `stream` and `end`."""

    # Whether each server-sent event is named for its type. If so, no [DONE] ends the stream.
    names_events: ClassVar[bool] = False

    def __init__(self, submission: Submission) -> None:
        self.submission = submission

    def whole(self, events: list[Event]) -> Json:
        raise NotImplementedError

    def stream(self, delta: Delta) -> bytes:
        """The server-sent events for one delta."""
        return self.encode(self.add(self.submission.event(delta)))

    @classmethod
    def encode(cls, payloads: list[Json]) -> bytes:
        """A server-sent event for each payload."""
        events = b""
        for payload in payloads:
            if cls.names_events:
                events += f"event: {payload['type']}\n".encode()
            events += b"data: %b\n\n" % msgspec.json.encode(payload)
        return events

    def begin(self) -> list[Json]:
        """The payloads that open a stream, which are sent before its prompt is computed."""
        return []

    def keep_alive(self) -> list[Json]:
        """Payloads that add nothing to the reply, and that restart a client's idle timer."""
        return []

    def add(self, event: Event) -> list[Json]:
        """The payloads for one event."""
        raise NotImplementedError

    def end(self) -> list[Json]:
        return []

    def failure(self, error: Exception) -> list[Json]:
        """Ends a stream that has failed, in place of `end`. The HTTP status has already gone."""
        return [errors.describe(error).for_openai()]


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"
