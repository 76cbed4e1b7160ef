"""A request inside the engine: checked on the way in, then turned into deltas token by token."""

import math
import operator
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from jaxllm.errors import RequestError
from jaxllm.scheduler.params import SamplingParams
from jaxllm.scheduler.sequence import Sampler, Sequence
from jaxllm.text.chat_template import Messages
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.tokenizer import Tokenizer

T = TypeVar("T")
FinishReason = Literal["stop", "length", "error"]
NAN_MESSAGE = "the model computed NaN or infinite logits; check its weights, or try --dtype float32"


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step adds to a request."""

    request: "Request"
    token: int
    logprob: float
    text: str
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Request:
    sequence: Sequence
    num_prompt_tokens: int
    max_len: int  # of the prompt and the output together
    eos_ids: frozenset[int]
    detokenizer: Detokenizer

    def append(self, token: int, logprob: float) -> Delta:
        """Adds a sampled token, and decides whether it is the last."""
        if math.isnan(logprob):
            return Delta(self, token, logprob, "", "error")
        self.sequence.tokens.append(token)
        at_eos = token in self.eos_ids
        text = "" if at_eos else self.detokenizer.push(token)
        reason: FinishReason | None = None
        if at_eos or self.detokenizer.stopped:
            reason = "stop"
        elif len(self.sequence.tokens) >= self.max_len:
            reason = "length"
        return Delta(
            self, token, logprob, text + self.detokenizer.flush() if reason else text, reason
        )


@dataclass(frozen=True)
class RequestFactory:
    """Refuses bad requests before they are queued, where they could hurt others. Thread-safe."""

    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    defaults: SamplingParams

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that cannot possibly fit is refused without the cost of tokenizing it."""
        fewest = len(text) // self.tokenizer.longest_token
        if fewest >= self.max_model_len:
            raise self._too_long(f"at least {fewest}")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(self, messages: Messages, add_special_tokens: bool = False) -> list[int]:
        """The template writes any special tokens itself."""
        return self.encode(self.tokenizer.chat_template.render(messages), add_special_tokens)

    def create(self, prompt: str | Iterable[int], params: SamplingParams) -> Request:
        tokens = self._tokens(self.encode(prompt) if isinstance(prompt, str) else prompt)
        max_len = min(len(tokens) + (params.max_tokens or self.max_model_len), self.max_model_len)
        return Request(
            Sequence(tokens, self._sampler(params)),
            len(tokens),
            max_len,
            frozenset() if params.ignore_eos else self.eos_ids,
            Detokenizer(self.tokenizer.token_bytes, tokens, params.stops),
        )

    def _tokens(self, prompt: Iterable[int]) -> list[int]:
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise RequestError(
                "a prompt must be a string or a list of token ids", "prompt"
            ) from None
        if not tokens:
            raise RequestError("the prompt is empty; it needs at least one token", "prompt")
        if len(tokens) >= self.max_model_len:
            raise self._too_long(len(tokens))
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"token id {token} is outside the vocabulary, 0 to {self.vocab_size - 1}",
                    "prompt",
                )
        return tokens

    def _too_long(self, count: int | str) -> RequestError:
        # Clients recognise this error by its code and by the wording of its second half.
        return RequestError(
            f"the prompt has {count} tokens, and this model's maximum context length is "
            f"{self.max_model_len} tokens, output included; shorten the prompt",
            "prompt",
            "context_length_exceeded",
        )

    def _sampler(self, params: SamplingParams) -> Sampler:
        temperature = _first(params.temperature, self.defaults.temperature, 1.0)
        top_k = _first(params.top_k, self.defaults.top_k, 0)
        seed = -1 if params.seed is None else params.seed
        return Sampler(
            temperature=min(temperature, 1e30),  # the sampler works in float32
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=_first(params.top_p, self.defaults.top_p, 1.0),
            seed=secrets.randbits(64) if seed == -1 else int(seed) % 2**64,
        )


def _first(given: T | None, default: T | None, neutral: T) -> T:
    return given if given is not None else default if default is not None else neutral
