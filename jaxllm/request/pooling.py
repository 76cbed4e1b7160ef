"""Checks and tokenizes the inputs of a model that embeds or classifies, and makes Requests."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from jaxllm.errors import RequestError, brief
from jaxllm.layers.pooling import Pooling
from jaxllm.request.factory import RequestFactory
from jaxllm.request.params import SamplingParams, check_ids
from jaxllm.request.request import Request
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.sequence import Sequence
from jaxllm.text.chat.template import Chat
from jaxllm.text.detokenizer import Detokenizer

NO_SAMPLING = SamplingParams()
# What clients call the two sides of a search, each with the names that checkpoints give its prompt.
QUERY, DOCUMENT = ("query",), ("document", "passage", "corpus")
SIDES = dict.fromkeys(("query", "search_query"), QUERY) | dict.fromkeys(
    (*DOCUMENT, "search_document"), DOCUMENT
)


class Pair(NamedTuple):
    """What a cross-encoder reads."""

    query: str
    document: str


Input = str | Iterable[int] | Pair | Chat


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    truncate_prompt_tokens: int | None = None  # keep at most so many; -1 keeps what fits
    max_tokens_per_doc: int | None = None  # the same, for the second text of a pair
    prompt_name: str | None = None  # of one of the checkpoint's prompts, or a key of SIDES
    add_special_tokens: bool | None = None  # by default, to texts and not to ids
    adapter: str | None = None
    salt: bytes = b""

    def __post_init__(self) -> None:
        for name in ("truncate_prompt_tokens", "max_tokens_per_doc"):
            count = getattr(self, name)
            if count not in (None, -1) and not (isinstance(count, Integral) and int(count) > 0):
                raise RequestError(f"{name} is {brief(count)}; it must be positive, or -1", name)


class PoolingInputs:
    """Makes the requests of inputs that have the same settings."""

    def __init__(self, factory: RequestFactory, params: PoolingParams) -> None:
        assert factory.pooling
        self._factory, self._params, self._pooling = factory, params, factory.pooling
        self._tokenizer, self._adapter = factory.tokenizer, factory.find_adapter(params.adapter)
        self._prompt = _find_prompt(factory.pooling, params.prompt_name)
        self._truncates = bool(params.truncate_prompt_tokens or params.max_tokens_per_doc)
        wanted = params.truncate_prompt_tokens or -1
        self._most = factory.max_model_len if wanted < 0 else min(wanted, factory.max_model_len)
        self._detokenizer = Detokenizer({}, [])  # which is never given a token
        self._encode_query = functools.lru_cache(1)(self._tokenizer.encode_start)
        self._num_unpooled = 0
        if self._prompt and not self._pooling.include_prompt:
            tokens = self._tokenizer.encode(self._prompt)
            self._num_unpooled = len(tokens) - (not self._tokenizer.pieces()[tokens[-1]])

    def create_all(self, inputs: Iterable[Input]) -> list[Request]:
        requests: list[Request] = []
        for given in inputs:
            try:
                requests.append(self._create(given))
            except RequestError as error:
                raise RequestError(f"input {len(requests)}: {error}", "input", error.code) from None
        return requests

    def _create(self, given: Input) -> Request:
        if isinstance(given, Pair):
            tokens, second_text = self._pair(given)
        else:
            tokens = self._tokens(given)
            second_text = len(tokens)
        if not tokens:
            raise RequestError("it is empty; it needs at least one token")
        check_ids("it", tokens, self._factory.vocab_size)
        count = len(tokens)
        sequence = Sequence(tokens.copy(), Sampler(), count)
        sequence.second_text = second_text
        sequence.num_unpooled = self._num_unpooled if isinstance(given, str) else 0
        if self._factory.reads_whole_prompts:  # so no part can come from the prefix cache
            sequence.whole, sequence.unscored = (range(count),), range(count)
        text, salt = given if isinstance(given, str) else None, self._params.salt
        request = Request(tokens, text, NO_SAMPLING, count, count, {}, salt, self._factory.rope)
        request.adapter = self._adapter
        request.begin(sequence, self._detokenizer, None)
        return request

    def _tokens(self, given: str | Iterable[int] | Chat) -> list[int]:
        special = self._params.add_special_tokens
        if isinstance(given, str) and (opens := self._pooling.add_generation_prompt) is not None:
            turns = [("system", self._prompt)] * bool(self._prompt) + [("user", given)]
            given = Chat([{"role": r, "content": c} for r, c in turns], add_generation_prompt=opens)
        if isinstance(given, Chat):
            tokens, _ = self._factory.encode_chat(given, special, only_counted=self._truncates)
            return self._fitted(tokens, is_framed=False)
        if isinstance(given, str):
            tokens = self._tokenizer.encode_start(self._prompt + given, self._most + 1)
            return self._fitted(tokens, is_framed=special is not False)
        try:
            tokens = list(map(operator.index, given))
        except TypeError:
            raise RequestError("it must be a string or a list of token ids") from None
        return self._fitted(tokens, is_framed=bool(special))

    def _fitted(self, tokens: list[int], is_framed: bool) -> list[int]:
        """Truncation keeps the special tokens, since the pooler may read just one of those."""
        if not is_framed:
            return tokens[: self._room(len(tokens), 0)]
        frame = self._tokenizer.with_special_tokens
        return frame(tokens[: self._room(len(tokens), len(frame([])))])

    def _pair(self, pair: Pair) -> tuple[list[int], int]:
        """The longer text is truncated first, as by sentence-transformers."""
        if self._pooling.add_generation_prompt is not None:
            raise RequestError("this model puts pairs in a chat template, which is not supported")
        encode, join = self._tokenizer.encode_start, self._tokenizer.join_pair
        first = self._encode_query(self._prompt + pair.query, self._most + 1)
        second = encode(pair.document, self._most + 1)
        if (most := self._params.max_tokens_per_doc or -1) > 0:
            second = second[:most]
        room = self._room(len(first) + len(second), len(join([], [])[0]))
        shorter = min(len(first), len(second), room // 2)
        kept = shorter if len(first) <= len(second) else room - shorter
        return join(first[:kept], second[: room - kept])

    def _room(self, count: int, num_special: int) -> int:
        """How many of `count` tokens to keep beside the special ones."""
        if count + num_special > self._most and not self._truncates:
            raise RequestError(
                f"it has at least {count + num_special:,} tokens, and this model's maximum context "
                f"length is {self._most:,} tokens; shorten it, or set truncate_prompt_tokens to -1",
                code="context_length_exceeded",
            )
        if self._most <= num_special:
            raise RequestError(f"{self._most} tokens leave no room beside its special ones")
        return min(count, self._most - num_special)


def _find_prompt(pooling: Pooling, name: Any) -> str:
    """A model with no prompt for a side of a search takes both sides alike."""
    prompts = dict(pooling.prompts)
    if name is not None and name not in (*prompts, *SIDES):
        known = ", ".join(dict.fromkeys((*prompts, "query", "document")))
        raise RequestError(f"there is no prompt {brief(name)}; there are {known}", "prompt_name")
    own = [prompts[key] for key in SIDES.get(name, ()) if prompts.get(key)]
    if name in prompts or own:
        return prompts.get(name) or "".join(own[:1])
    return prompts.get(pooling.default_prompt or "", "")
