"""What the routes of embedding models, rerankers and classifiers share."""

import time
import uuid
from collections.abc import Sized
from typing import Any, ClassVar, Generic, TypeVar

from jaxllm.api.jobs.bodies import RunningBody
from jaxllm.api.jobs.job import Json
from jaxllm.api.protocols.chat import MessageJson
from jaxllm.errors import RequestError, brief
from jaxllm.request.factory import RequestFactory
from jaxllm.request.pooling import Input, PoolingParams
from jaxllm.request.tasks import Task
from jaxllm.text.chat.template import Chat

MAX_INPUTS = 2048

T = TypeVar("T", bound=Task)


class PoolingBody(RunningBody, Generic[T], kw_only=True):
    # Other servers' fields that change a result, with the only values that are implemented.
    only: ClassVar[dict[str, tuple[Any, ...]]] = {"truncation_side": ("right",)}

    truncate_prompt_tokens: int | None = None
    truncate: bool | str | None = None

    @classmethod
    def adopt(cls, given: dict[str, Any]) -> None:
        if "truncation" in given:  # as Jina and Voyage spell it
            given.setdefault("truncate", given["truncation"])
        for name, values in {**cls.only, "truncate": (True, False, "END", "NONE")}.items():
            if given.get(name) not in (None, *values):
                raise RequestError(f"{name} is {brief(given[name])}, which is not supported", name)

    def task(self, factory: RequestFactory, params: PoolingParams) -> T:
        raise NotImplementedError

    def answer(self, task: T) -> Json:
        """The reply, less the fields that `whole` adds."""
        raise NotImplementedError

    def params(self, adapter: str | None, salt: bytes) -> PoolingParams:
        most = self.truncate_prompt_tokens
        if most is None and self.truncate in (True, "END"):
            most = -1
        return PoolingParams(truncate_prompt_tokens=most, adapter=adapter, salt=salt)

    def whole(self, task: T, model: str) -> Json:
        header = {"id": uuid.uuid4().hex, "object": "list", "created": int(time.time())}
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), task.num_tokens)
        return header | {"model": model, **self.answer(task), "usage": usage}


class InputsBody(PoolingBody[T], kw_only=True):
    """It has either `input`, as texts or token ids, or one conversation in `messages`."""

    input: str | list[str | int | list[int]] | None = None
    messages: list[MessageJson] | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json | None = None
    add_special_tokens: bool | None = None

    def inputs(self, factory: RequestFactory) -> list[Input]:
        if self.messages is not None and self.input is None:
            variables, opens = self.chat_template_kwargs or {}, bool(self.add_generation_prompt)
            return [Chat(self.messages, variables=variables, add_generation_prompt=opens)]
        if self.input is None or self.messages is not None:
            raise RequestError("give either input or messages", "input")
        given: Any = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        inputs: list[Input] = [given] if is_one else given
        check_count(inputs, "input")
        if factory.pooling and self.add_special_tokens is None:
            _check_origin(inputs, factory)
        return inputs


def check_count(inputs: Sized, name: str) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS:
        message = f"{name} has {len(inputs):,} entries; it must have from 1 to {MAX_INPUTS:,}"
        raise RequestError(message, name)


def _check_origin(inputs: list[Input], factory: RequestFactory) -> None:
    """By default LangChain sends the ids of OpenAI's tokenizer, which would be noise here."""
    for index, ids in enumerate(inputs):
        if isinstance(ids, list) and not factory.tokenizer.has_special_tokens(ids):
            raise RequestError(
                f"input {index} lacks the special tokens that this model's tokenizer adds, so its "
                "ids may be another tokenizer's. Send text, as LangChain's OpenAIEmbeddings does "
                "with check_embedding_ctx_length=False, or set add_special_tokens to true or false",
                "input",
            )
