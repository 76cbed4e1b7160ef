"""LLM: the engine in the caller's own process."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from jaxllm.engine import foreground
from jaxllm.engine.startup import start_engine, start_loaded_engine
from jaxllm.errors import ArgumentError, EngineError, RequestError
from jaxllm.models.adapters import Adapter
from jaxllm.models.decoder import Decoder, Params
from jaxllm.options import EngineOptions
from jaxllm.request import tasks
from jaxllm.request.output import Delta
from jaxllm.request.params import SamplingParams
from jaxllm.request.pooling import Input, PoolingParams
from jaxllm.request.request import Request
from jaxllm.request.results import (
    ClassificationOutput,
    EmbeddingOutput,
    Pooled,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    gather,
)
from jaxllm.text.chat.messages import Messages
from jaxllm.text.chat.template import Chat
from jaxllm.text.reply import PLAIN, ReplyForm
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools.tool import ToolUse

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | Mapping[str, Any]
Adapters = str | Sequence[str | None] | None  # a name in `lora_modules`, or one for each prompt


class LLM:
    """Serves a hub id, a folder or a GGUF file, or what `jaxllm.load` gave: `LLM(model, params)`.

    `options` are those of `jaxllm serve`, spelt with underscores: `LLM(name, dtype="float32")`.
    `lora_modules` may be a dict, each of whose values is a path or an adapter's pytree.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Decoder,
        params: Params | None = None,
        tokenizer: Tokenizer | None = None,
        **options: Any,
    ) -> None:
        trees = {}
        if isinstance(given := options.get("lora_modules"), Mapping):
            trees = {name: own for name, own in given.items() if isinstance(own, Mapping)}
            options["lora_modules"] = {name: given[name] for name in given if name not in trees}
        if isinstance(model, str | os.PathLike) and params is None and tokenizer is None:
            self._engine = start_engine(os.fspath(model), EngineOptions(**options), adapters=trees)
        elif isinstance(model, Decoder) and params is not None:
            own = EngineOptions(**options)
            self._engine = start_loaded_engine(model, params, tokenizer, own, trees)
        else:
            raise ArgumentError(
                "LLM takes a hub id, a folder or a GGUF file, or a loaded model with its params"
            )
        self._lock = threading.Lock()  # requests are made under it, so none outlives an update

    def update_params(self, params: Params) -> None:
        """Serves these weights from now on, with no new compilation, and drops the prefix cache.

        They are plain or prepared, and plain ones are rounded to the engine's type. If the tree is
        not the model's, nothing changes. The adapters stay as they are.
        """
        with self._lock:
            self._engine.update_params(params)

    def update_adapter(self, name: str, adapter: Adapter) -> None:
        """Serves this pytree under the name from now on, with no new compilation.

        It waits for any call that is generating. No prefix that the old version cached is reused.
        The name must be in `lora_modules`, unless `max_loras` has made room for new ones.
        """
        assert self._engine.adapters
        with self._lock:
            self._engine.adapters.put(name, adapter)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: Adapters = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or many, each text or token ids. Results are in the same order.

        A prompt with images is {"prompt": text, "multi_modal_data": {"image": images}}.
        `adapter` is a name in `lora_modules`, or a list with a name or None for each prompt.
        A prompt on which the model computes NaN ends with the reason "error", and the others go on.
        """
        batch = _several(prompts)
        return self._complete(batch, [PLAIN] * len(batch), sampling_params, adapter)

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
        factory.check_generates()
        shared = ToolUse.parse(tools), chat_template_kwargs or {}
        ending = add_generation_prompt, continue_final_message
        encoded = [factory.encode_chat(Chat(chat, *shared, *ending)) for chat in chats]
        prompts, forms = zip(*encoded, strict=True)
        return self._complete(prompts, forms, sampling_params, adapter)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt | Messages],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        adapter: str | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Embeds one input or many, each a text, token ids or a conversation.

        `dimensions` keeps that many leading features. `prompt_name` chooses one of the checkpoint's
        prompts, such as "query". An input that is too long is refused, unless
        `truncate_prompt_tokens` says how many tokens to keep; -1 keeps what fits.
        """
        params = PoolingParams(
            prompt_name=prompt_name, truncate_prompt_tokens=truncate_prompt_tokens, adapter=adapter
        )
        task = partial(
            tasks.Embed, self._engine.requests, _pooling_inputs(prompts), params, dimensions
        )
        return self._pool(task, lambda vector: EmbeddingOutput(vector.tolist()))

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt | Messages],
        *,
        use_activation: bool = True,
        truncate_prompt_tokens: int | None = None,
        adapter: str | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Takes inputs as `embed` does. Without `use_activation`, it gives logits or rewards."""
        params = PoolingParams(truncate_prompt_tokens=truncate_prompt_tokens, adapter=adapter)
        inputs = _pooling_inputs(prompts)
        task = partial(tasks.Classify, self._engine.requests, inputs, params, use_activation)
        return self._pool(task, lambda pair: ClassificationOutput(pair[0], pair[1].tolist()))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_activation: bool = True,
        truncate_prompt_tokens: int | None = None,
        adapter: str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores how well each document answers the one query, or the query in its own place."""
        params = PoolingParams(truncate_prompt_tokens=truncate_prompt_tokens, adapter=adapter)
        texts = _several(queries), _several(documents)
        task = partial(tasks.Score, self._engine.requests, *texts, params, use_activation)
        return self._pool(task, ScoringOutput)

    def _pool(
        self, make_task: Callable[[], tasks.Task], wrap: Callable[[Any], Pooled]
    ) -> list[PoolingRequestOutput[Pooled]]:
        with self._lock:
            task = make_task()
            with contextlib.closing(foreground.run(self._engine, task.requests)) as stream:
                for delta in stream:
                    if error := delta.request.error:
                        raise EngineError(f"input {task.requests.index(delta.request)}: {error}")
        pairs = zip(task.requests, task.results(), strict=False)
        return [PoolingRequestOutput(request.prompt, wrap(result)) for request, result in pairs]

    def _complete(
        self,
        prompts: Sequence[Prompt],
        forms: Sequence[ReplyForm],
        given: SamplingParams | Sequence[SamplingParams] | None,
        adapter: Adapters,
    ) -> list[RequestOutput]:
        """`forms` has that of each chat's reply, or PLAIN for a prompt that is no chat."""
        factory = self._engine.requests
        given = given or SamplingParams(max_tokens=factory.short_max_tokens)
        settings = _each(len(prompts), given, "SamplingParams", SamplingParams)
        adapters = _each(len(prompts), adapter, "adapters", str | None)
        rows = zip(prompts, settings, forms, adapters, strict=True)
        requests: list[Request] = []
        with self._lock:
            for (params, form, name), alike in itertools.groupby(rows, lambda row: row[1:]):
                if form is not PLAIN:
                    params, form = factory.for_chat(params), _unparsed(form, params)
                group = [row[0] for row in alike]
                requests += factory.create_all(group, params, form=form, adapter=name)
            deltas = self._run(requests)
        return [gather(factory.tokenizer, *pair) for pair in zip(requests, deltas, strict=True)]

    def _run(self, requests: list[Request]) -> list[list[Delta]]:
        deltas: dict[Request, list[Delta]] = {request: [] for request in requests}
        with contextlib.closing(foreground.run(self._engine, requests)) as stream:
            for delta in stream:
                deltas[delta.request].append(delta)
        for index, request in enumerate(requests):
            if request.error:
                log.warning("Prompt %d failed: %s", index, request.error)
        return list(deltas.values())


def _several(prompts: Any) -> Sequence[Any]:
    is_one = isinstance(prompts, str | Mapping)
    several: Sequence[Any] = (
        [prompts] if is_one or (len(prompts) and isinstance(prompts[0], Integral)) else prompts
    )
    return several


def _pooling_inputs(prompts: Any) -> list[Input]:
    """A conversation is whole as it stands, so the assistant's turn is not opened after it."""

    def is_chat(given: Any) -> bool:
        return isinstance(given, list) and bool(given) and isinstance(given[0], Mapping)

    inputs = [prompts] if is_chat(prompts) else _several(prompts)
    return [Chat(own, add_generation_prompt=False) if is_chat(own) else own for own in inputs]


def _unparsed(form: ReplyForm, params: SamplingParams) -> ReplyForm:
    """The caller gets one text, so a structured output is all of it, with no reasoning or call."""
    if params.structured_outputs:
        return ReplyForm(prefill=form.prefill, parsed=False)
    return replace(form, parsed=False)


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
