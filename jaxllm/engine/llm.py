"""LLM: the engine in the caller's own process."""

import contextlib
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from jaxllm.engine import foreground
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.output import Delta
from jaxllm.engine.request import Request
from jaxllm.engine.results import RequestOutput, gather
from jaxllm.engine.startup import start_engine, start_loaded_engine
from jaxllm.errors import ArgumentError, RequestError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.scheduler.params import SamplingParams
from jaxllm.text.chat_template import Chat
from jaxllm.text.messages import Messages
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools.tool import ToolUse

log = logging.getLogger(__name__)

Prompt = str | Sequence[int]
Adapters = str | Sequence[str | None] | None  # a name in `lora_modules`, or one for each prompt


class LLM:
    """Serves a hub id, a folder or a GGUF file, or what `jaxllm.load` gave: `LLM(model, params)`.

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
            raise ArgumentError(
                "LLM takes a hub id, a folder or a GGUF file, or a loaded model with its params"
            )
        self._lock = threading.Lock()

    def update_params(self, params: Params) -> None:
        """Serves these weights from now on, with no new compilation, and drops the prefix cache.

        They are plain or prepared, and plain ones are rounded to the engine's type. If the tree is
        not the model's, nothing changes. The adapters stay as they are.
        """
        with self._lock:
            self._engine.update_params(params)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: Adapters = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or many, each text or token ids. Results are in the same order.

        `adapter` is a name in `lora_modules`, or a list with a name or None for each prompt.
        A prompt on which the model computes NaN ends with the reason "error", and the others go on.
        """
        batch: Sequence[Any] = prompts
        if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral)):
            batch = [prompts]
        factory = self._engine.requests
        params = sampling_params or SamplingParams(max_tokens=factory.short_max_tokens)
        if isinstance(params, SamplingParams) and isinstance(adapter, str | None):
            requests = factory.create_all(batch, params, adapter=adapter)
        else:
            settings = _each(len(batch), params, "SamplingParams", SamplingParams)
            adapters = _each(len(batch), adapter, "adapters", str | None)
            requests = list(map(factory.create, batch, settings, adapters))
        with self._lock:
            deltas = self._run(requests)
        return [gather(factory.tokenizer, *pair) for pair in zip(requests, deltas, strict=True)]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Replies to one conversation or many, through the model's chat template.

        `adapter` is as in `generate`, and the other keywords shape the prompt as they do in a
        request. The text is the model's, unparsed.
        """
        chats: Sequence[Any] = messages
        if not messages or not isinstance(messages[0], list | tuple):
            chats = [messages]
        factory = self._engine.requests
        given = sampling_params or SamplingParams(max_tokens=factory.short_max_tokens)
        shared = ToolUse.parse(tools), chat_template_kwargs or {}
        ending = add_generation_prompt, continue_final_message
        prompts = [factory.encode_chat(Chat(chat, *shared, *ending))[0] for chat in chats]
        if isinstance(given, SamplingParams):
            return self.generate(prompts, factory.for_chat(given), adapter=adapter)
        return self.generate(prompts, list(map(factory.for_chat, given)), adapter=adapter)

    def _run(self, requests: list[Request]) -> list[list[Delta]]:
        deltas: dict[Request, list[Delta]] = {request: [] for request in requests}
        with contextlib.closing(foreground.run(self._engine, requests)) as stream:
            for delta in stream:
                deltas[delta.request].append(delta)
        for index, request in enumerate(requests):
            if request.error:
                log.warning("Prompt %d failed: %s", index, request.error)
        return list(deltas.values())


def _each(count: int, given: Any, plural: str, single: Any) -> Sequence[Any]:
    """One for each of `count` prompts."""
    if isinstance(given, single):
        return [given] * count
    if isinstance(given, Mapping):
        raise RequestError(
            f"{plural} cannot be a dict; an adapter goes by its name in lora_modules"
        )
    if len(given) != count:
        raise RequestError(f"{count} prompts came with {len(given)} {plural}")
    return list(given)
