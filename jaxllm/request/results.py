"""What `LLM` returns, gathered from a request's deltas."""

from codecs import utf_8_decode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from jaxllm.request.output import Delta, Ranked
from jaxllm.request.request import Request
from jaxllm.text.tokenizer import Tokenizer

Pooled = TypeVar("Pooled")


@dataclass(frozen=True)
class Logprob:
    logprob: float
    """By default the model's own, before penalties, temperature and filters, except in a beam."""
    rank: int
    """1 for the likeliest token."""
    decoded_token: str


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    """Every token generated, including one that ended the output."""
    cumulative_logprob: float
    """The sum of their logprobs."""
    logprobs: list[dict[int, Logprob]] | None
    """If asked for: at each position, by id, the token generated and then the likeliest."""
    finish_reason: str
    """"stop", "length", or "error" if the model computed NaN."""
    stop_reason: int | str | None
    """The entry of `stop` or `stop_token_ids` that ended it, if one did."""
    token_logprobs: list[float]
    """The logprob of each of `token_ids`, which costs nothing to report."""


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    prompt: str | None
    """None if the prompt was token ids or a chat."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """If asked for, an entry for each prompt token. None for the first, and for an encoder's."""
    num_cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    outputs: list[CompletionOutput]


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ClassificationOutput:
    label: str
    """The one with the highest score."""
    probs: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[Pooled]):
    """What `LLM.embed`, `LLM.classify` and `LLM.score` give for one input."""

    prompt_token_ids: list[int]
    outputs: Pooled


def gather(tokenizer: Tokenizer, request: Request, deltas: list[Delta]) -> RequestOutput:
    params, outputs = request.params, []
    echoed = echo(tokenizer, request)
    for index in range(params.n):
        own = [delta for delta in deltas if delta.index == index]
        last = next(delta for delta in own if delta.finish_reason)
        ranked = [by_id(tokenizer, delta.ranked) for delta in own if delta.ranked]
        outputs.append(
            CompletionOutput(
                index=index,
                text=echoed + "".join(delta.text for delta in own),
                token_ids=[delta.token for delta in own if delta.token is not None],
                cumulative_logprob=sum(delta.logprob for delta in own),
                logprobs=None if params.logprobs is None else ranked,
                finish_reason=str(last.finish_reason),
                stop_reason=last.stop_reason,
                token_logprobs=[delta.logprob for delta in own if delta.token is not None],
            )
        )
    return RequestOutput(
        prompt=request.prompt_text,
        prompt_token_ids=request.prompt,
        prompt_logprobs=[*prompt_logprobs(tokenizer, request)] if params.scores_prompt else None,
        num_cached_tokens=request.num_cached,
        outputs=outputs,
    )


def echo(tokenizer: Tokenizer, request: Request) -> str:
    """What each output's text starts with. The output completes a last, partial character."""
    if not request.params.echo:
        return ""
    if request.prompt_text is not None:
        return request.prompt_text
    pieces = tokenizer.pieces(request.params.skip_special_tokens)
    return utf_8_decode(b"".join(pieces[token] for token in request.prompt), "replace")[0]


def prompt_logprobs(tokenizer: Tokenizer, request: Request) -> Iterator[dict[int, Logprob] | None]:
    yield from [None] * (len(request.prompt) - len(request.prompt_logprobs))
    for ranked in request.prompt_logprobs:
        yield by_id(tokenizer, ranked, request.params.prompt_logprobs)


def by_id(tokenizer: Tokenizer, ranked: Ranked, count: int | None = None) -> dict[int, Logprob]:
    entries = {ranked.token: Logprob(ranked.logprob, ranked.rank, tokenizer.spell(ranked.token))}
    for rank, (token, logprob) in enumerate(ranked.likeliest[:count], start=1):
        entries[token] = Logprob(logprob, rank, tokenizer.spell(token))
    return entries
