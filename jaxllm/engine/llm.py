"""LLM: the engine in the caller's own process."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import NAN_MESSAGE, Delta, Request
from jaxllm.engine.startup import start_engine, start_loaded_engine
from jaxllm.errors import ArgumentError, EngineError, RequestError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.scheduler.params import SamplingParams
from jaxllm.text.chat_template import Messages
from jaxllm.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    text: str
    token_ids: list[int]
    """Every token generated, including one that ended the output."""
    cumulative_logprob: float
    """The sum of their logprobs, before temperature and filters."""
    finish_reason: str
    """"stop" for an end-of-sequence token or a stop string, else "length"."""


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt: str | None
    """None if the prompt was token ids or a chat."""
    prompt_token_ids: list[int]
    num_cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    outputs: list[CompletionOutput]


class LLM:
    """Serves a hub id or a folder, or what `jaxllm.load` gave: `LLM(model, params, tokenizer)`.

    `options` are those of `jaxllm serve`, spelt with underscores: `LLM(name, dtype="float32")`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Decoder,
        params: Params | None = None,
        tokenizer: Tokenizer | None = None,
        **options: Any,
    ) -> None:
        if isinstance(model, str | os.PathLike) and params is None and tokenizer is None:
            self._engine = start_engine(os.fspath(model), EngineOptions(**options))
        elif isinstance(model, Decoder) and params is not None:
            self._engine = start_loaded_engine(model, params, tokenizer, EngineOptions(**options))
        else:
            raise ArgumentError("LLM takes a hub id or a folder, or a loaded model with its params")
        self._lock = threading.Lock()

    def update_params(self, params: Params) -> None:
        """Serves these weights from now on, with no new compilation, and drops the prefix cache.

        They are plain or prepared, and plain ones are rounded to the engine's type. If the tree is
        not the model's, nothing changes.
        """
        with self._lock:
            self._engine.update_params(params)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or many, each text or token ids. Results are in the same order."""
        batch: Sequence[Any] = prompts
        if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral)):
            batch = [prompts]
        params = sampling_params or SamplingParams()
        each = [params] * len(batch) if isinstance(params, SamplingParams) else params
        if len(each) != len(batch):
            raise RequestError(f"{len(batch)} prompts came with {len(each)} SamplingParams")
        requests = list(map(self._engine.requests.create, batch, each))
        with self._lock:
            deltas = self._run(requests)
        return list(map(_result, batch, requests, deltas))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation or many, through the model's chat template."""
        chats: Sequence[Any] = messages
        if not messages or not isinstance(messages[0], list | tuple):
            chats = [messages]
        return self.generate(list(map(self._engine.requests.encode_chat, chats)), sampling_params)

    def _run(self, requests: list[Request]) -> list[list[Delta]]:
        deltas: dict[Request, list[Delta]] = {request: [] for request in requests}
        try:
            for request in requests:
                self._engine.add(request)
            while self._engine.busy:
                with _uninterrupted():
                    step = self._engine.step()
                for delta in step:
                    if delta.finish_reason == "error":
                        raise EngineError(NAN_MESSAGE)
                    deltas[delta.request].append(delta)
        finally:
            for request in requests:
                self._engine.remove(request)
        return list(deltas.values())


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. In mid-step it would lose the donated cache."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _result(prompt: Prompt, request: Request, deltas: list[Delta]) -> RequestOutput:
    output = CompletionOutput(
        text="".join(delta.text for delta in deltas),
        token_ids=[delta.token for delta in deltas],
        cumulative_logprob=sum(delta.logprob for delta in deltas),
        finish_reason=str(deltas[-1].finish_reason),
    )
    return RequestOutput(
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=request.sequence.tokens[: request.num_prompt_tokens],
        num_cached_tokens=request.sequence.num_cached or 0,
        outputs=[output],
    )
