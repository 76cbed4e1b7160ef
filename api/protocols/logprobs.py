"""Logprobs in the three shapes that clients read: a chat's, a completion's, and vLLM's by id."""

import codecs
from collections.abc import Iterable

import msgspec

from jaxllm.api.jobs.job import Json
from jaxllm.errors import RequestError
from jaxllm.request import results
from jaxllm.request.output import Ranked
from jaxllm.request.params import MAX_LOGPROBS
from jaxllm.request.request import Request
from jaxllm.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no minus infinity


def check(top_logprobs: int | None) -> int:
    if not 0 <= (top_logprobs or 0) <= MAX_LOGPROBS:
        message = f"top_logprobs is {top_logprobs}; it must be from 0 to {MAX_LOGPROBS}"
        raise RequestError(message, "top_logprobs")
    return top_logprobs or 0


def for_chat(tokenizer: Tokenizer, tokens: Iterable[Ranked]) -> list[msgspec.Raw]:
    """A chat's logprobs. Entries are encoded at once, as objects take five times the memory."""
    pieces = tokenizer.pieces(skip_special_tokens=False)

    def entry(token: int, logprob: float) -> Json:
        spelling, data = tokenizer.spell(token), list(pieces[token])
        return {"token": spelling, "logprob": max(logprob, FLOOR), "bytes": data}

    return [
        _encoded(entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in likeliest]})
        for token, logprob, _, likeliest in tokens
    ]


def for_prompt(tokenizer: Tokenizer, request: Request) -> msgspec.Raw:
    def floored(entry: results.Logprob) -> Json:
        return vars(entry) | {"logprob": max(entry.logprob, FLOOR)}

    positions = [
        _encoded({str(token): floored(e) for token, e in entries.items()}) if entries else None
        for entries in results.prompt_logprobs(tokenizer, request)
    ]
    return _encoded(positions)


def for_echo(tokenizer: Tokenizer, request: Request) -> Json:
    """The prompt's part of a completion's logprobs. Nothing predicts its first tokens."""
    first = request.prompt[: len(request.prompt) - len(request.prompt_logprobs)]
    rest = _columns(tokenizer, request, request.prompt_logprobs)
    return {
        "tokens": [*map(tokenizer.spell, first), *rest["tokens"]],
        "token_logprobs": [None] * len(first) + rest["token_logprobs"],
        "top_logprobs": [None] * len(first) + rest["top_logprobs"],
        "text_offset": _offsets_in_prompt(tokenizer, request),
    }


class ForCompletion:
    """Writes one choice's logprobs, part by part. An offset is where a token starts in its text."""

    def __init__(self, tokenizer: Tokenizer, request: Request, offset: int) -> None:
        self._tokenizer, self._request, self._offset = tokenizer, request, offset
        self._pieces = tokenizer.pieces(request.params.skip_special_tokens)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(b"".join(self._pieces[token] for token in request.prompt[-3:]))

    def write(self, tokens: list[Ranked]) -> Json:
        offsets = []
        for ranked in tokens:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(self._pieces[ranked.token]))
        return _columns(self._tokenizer, self._request, tokens) | {"text_offset": offsets}


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _columns(tokenizer: Tokenizer, request: Request, tokens: list[Ranked]) -> Json:
    def alternatives(ranked: Ranked) -> dict[str, float]:
        """The top logprobs and the token's own. Of two tokens spelt alike, the likelier wins."""
        found: dict[str, float] = {}
        for token, logprob in [*ranked.likeliest[: request.params.logprobs], ranked[:2]]:
            found.setdefault(tokenizer.spell(token), max(logprob, FLOOR))
        return found

    return {
        "tokens": [tokenizer.spell(ranked.token) for ranked in tokens],
        "token_logprobs": [max(ranked.logprob, FLOOR) for ranked in tokens],
        "top_logprobs": [alternatives(ranked) for ranked in tokens],
    }


def _offsets_in_prompt(tokenizer: Tokenizer, request: Request) -> list[int]:
    """The text may lack a start token that the tokenizer added, or a space."""
    text = results.echo(tokenizer, request)
    pieces = tokenizer.pieces(request.params.skip_special_tokens and request.prompt_text is None)
    utf8, offsets, at = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
    for token in request.prompt:
        offsets.append(at)
        piece = utf8.decode(pieces[token])
        if text.startswith(piece, at):
            at += len(piece)
        elif tokenizer.pieces()[token]:  # or the tokenizer has normalised the text
            at = min(at + len(piece.removeprefix(" ")), len(text))
    return offsets
