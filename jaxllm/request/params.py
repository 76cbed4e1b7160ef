"""SamplingParams: how one request's tokens are chosen, when it ends, and what it reports."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from jaxllm.errors import RequestError
from jaxllm.scheduler.sampler import MAX_BEAMS, MAX_BIASES, MAX_STOPS

MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_STOP_LENGTH = 1024
MAX_BANNED = 1 << 16  # token ids, in `suppress_tokens` and in all of `bad_words_ids`


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the text must be. Exactly one of the first five is given."""

    json: str | dict[str, Any] | None = None
    """Valid under this JSON schema."""
    json_object: bool | None = None
    """Any JSON object."""
    regex: str | None = None
    """A match of this regular expression, as a whole."""
    choice: list[str] | None = None
    """One of these."""
    grammar: str | None = None
    """A sentence of this grammar, in Lark or GBNF."""
    whitespace_pattern: str | None = None
    """What may stand between JSON's tokens. By default, a space, or a new line with its indent."""
    disable_any_whitespace: bool | None = None
    """Nothing may."""

    def __post_init__(self) -> None:
        kinds = {"json": (str, dict), "regex": str, "choice": (list, tuple), "grammar": str}
        given = [name for name in kinds if getattr(self, name) is not None]
        if len(given) + bool(self.json_object) != 1:
            self._refuse("needs exactly one of json, json_object, regex, choice and grammar")
        for name in given:
            if not isinstance(value := getattr(self, name), kinds[name]):  # type: ignore[arg-type]
                self._refuse(f"cannot take a {type(value).__name__} as {name}")
        if self.choice is not None and not (self.choice and _holds(self.choice, Sequence, str)):
            self._refuse("needs one or more strings as choice")

    def _refuse(self, message: str) -> None:
        raise RequestError(f"structured_outputs {message}", "structured_outputs")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A setting left as None comes from the model's generation_config.json, or has no effect."""

    max_tokens: int | None = 16
    """The most tokens to generate. -1, or more than fit, runs to the end of the context. So does
    None, unless the model has a default."""
    min_tokens: int | None = None
    """Nothing but `max_tokens` ends the output before it has this many."""
    n: int = 1
    """How many outputs to return."""
    best_of: int | None = None
    """Draw this many, and return the `n` with the highest logprob. With beams, their number."""
    temperature: float | None = None
    """0 is greedy. 1 if the model has no default."""
    top_k: int | None = None
    """Draw from the k likeliest tokens. 0 and -1 turn it off."""
    top_p: float | None = None
    """Draw from the fewest likeliest tokens whose probabilities reach p. 1 turns it off."""
    min_p: float | None = None
    """Draw from the tokens that are at least this share as likely as the best."""
    seed: int | None = None
    """The same seed and prompt give the same tokens. -1, like None, is a new seed each time."""
    presence_penalty: float | None = None
    """Is taken from the logits of the tokens in the output."""
    frequency_penalty: float | None = None
    """Is taken from them once for each time."""
    repetition_penalty: float | None = None
    """Divides the logits of tokens in the prompt or the output, and multiplies negative ones."""
    repeat_last_n: int | None = None
    """The penalties see only this many of the last tokens. -1 is all."""
    logit_bias: Mapping[int, float] | None = None
    """Is added to these tokens' logits, after being cut to the range -100 to 100."""
    suppress_tokens: Sequence[int] | None = None
    """These tokens are never drawn."""
    bad_words_ids: Sequence[Sequence[int]] | None = None
    """No token is drawn that would complete one of these sequences."""
    no_repeat_ngram_size: int | None = None
    """No run of this many tokens occurs twice, in the prompt and the output together."""
    thinking_token_budget: int | None = None
    """In a chat, reasoning is ended for the model once it has had this many tokens."""
    structured_outputs: StructuredOutputsParams | None = None
    """Only tokens that lead to such a text are drawn, and the output ends once it is complete."""
    use_beam_search: bool = False
    """Search instead of drawing. Temperature, the filters and the seed then play no part."""
    length_penalty: float | None = None
    """A beam's score is its logprob over its length to this power. 1 if there is no default."""
    early_stopping: bool | Literal["never"] | None = None
    """End the search with enough outputs (True), or once a better is unlikely or impossible."""
    stop: str | Sequence[str] | None = None
    """The output ends just before the first of these strings."""
    stop_token_ids: Sequence[int] | None = None
    """It also ends with any of these tokens."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""
    include_stop_str_in_output: bool = False
    """Keep the string or the token that ended the output in its text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    echo: bool = False
    """Start the text with the prompt."""
    logprobs: int | None = None
    """Report each generated token's logprob, and those of this many likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""

    def __post_init__(self) -> None:
        least = 0 if self.echo or self.scores_prompt else 1
        expected = f"an integer of at least {least}, or -1 for no limit"
        self._check("max_tokens", Integral, lambda count: count >= least or count == -1, expected)
        self._between("no_repeat_ngram_size", Integral, 0)
        self._between("thinking_token_budget", Integral, -1)
        self._between("min_tokens", Integral, 0)
        self._between("n", Integral, 1, MAX_BEAMS if self.use_beam_search else MAX_SAMPLES)
        if self.n is None:
            raise RequestError("n is None; it must be an integer", "n")
        self._between(
            "best_of", Integral, self.n, MAX_BEAMS if self.use_beam_search else MAX_SAMPLES
        )
        self._between("temperature", Real, 0)
        self._between("top_k", Integral, -1)
        self._between("top_p", Real, 0, 1)
        self._between("min_p", Real, 0, 1)
        self._check("seed", Integral, lambda s: -(2**63) <= s < 2**64, "a 64-bit integer")
        self._between("presence_penalty", Real, -2, 2)
        self._between("frequency_penalty", Real, -2, 2)
        self._check("repetition_penalty", Real, lambda p: 0 < p < math.inf, "a number above 0")
        self._between("repeat_last_n", Integral, -1)
        self._between("length_penalty", Real, -16, 16)
        self._check(
            "early_stopping",
            object,
            lambda e: e in (True, False, "never"),
            'true, false or "never"',
        )
        self._between("logprobs", Integral, 0, MAX_LOGPROBS)
        self._between("prompt_logprobs", Integral, 0, MAX_LOGPROBS)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens >= 0:
            message = f"min_tokens is {self.min_tokens}, and max_tokens only {self.max_tokens}"
            raise RequestError(message, "min_tokens")
        self._check(
            "structured_outputs", StructuredOutputsParams, bool, "a StructuredOutputsParams"
        )
        self._check_collections()

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings, without empty ones."""
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or (self.echo and self.logprobs is not None)

    def check_ids(self, vocab_size: int) -> None:
        for name in ("logit_bias", "stop_token_ids", "suppress_tokens"):
            check_ids(name, getattr(self, name), vocab_size)
        words = [token for word in self.bad_words_ids or () for token in word]
        check_ids("bad_words_ids", words, vocab_size)

    def _check_collections(self) -> None:
        if not _holds(self.suppress_tokens, Sequence, Integral, MAX_BANNED):
            message = f"suppress_tokens must be a list of at most {MAX_BANNED:,} token ids"
            raise RequestError(message, "suppress_tokens")
        words = self.bad_words_ids or ()
        if not (
            _holds(words, Sequence, Sequence, MAX_BANNED)
            and sum(map(len, words)) <= MAX_BANNED
            and all(word and _holds(word, Sequence, Integral) for word in words)
        ):
            message = (
                f"bad_words_ids must be lists of token ids, with at most {MAX_BANNED:,} in all"
            )
            raise RequestError(message, "bad_words_ids")
        if not _holds(self.stop, Sequence, str):
            raise RequestError("stop must be a string or a list of strings", "stop")
        if len(self.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stops):
            raise RequestError(
                f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH:,} characters", "stop"
            )
        if not _holds(self.stop_token_ids, Sequence, Integral, MAX_STOPS):
            message = f"stop_token_ids must be a list of at most {MAX_STOPS} token ids"
            raise RequestError(message, "stop_token_ids")
        if not _holds(self.logit_bias, Mapping, Integral, MAX_BIASES) or not all(
            isinstance(bias, Real) and bias == bias for bias in (self.logit_bias or {}).values()
        ):
            message = f"logit_bias must map at most {MAX_BIASES:,} token ids to numbers"
            raise RequestError(message, "logit_bias")

    def _between(self, name: str, kind: type, least: int, most: int | None = None) -> None:
        if getattr(self, name) is None:  # as most are, in every request
            return
        noun = "an integer" if kind is Integral else "a number"
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        self._check(
            name,
            kind,
            lambda value: least <= value < math.inf and (most is None or value <= most),
            f"{noun} {span}",
        )

    def _check(self, name: str, kind: type, valid: Callable[[Any], bool], expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, kind) and valid(value)):
            raise RequestError(f"{name} is {value!r}; it must be {expected}", name)


def check_ids(name: str, tokens: Collection[int] | None, vocab_size: int) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            known = f"0 to {vocab_size - 1}"
            raise RequestError(f"{name} has token id {token}; the vocabulary is {known}", name)


def _holds(value: Any, container: Any, element: type, most: float = math.inf) -> bool:
    if value is None:
        return True
    fits = isinstance(value, container) and len(value) <= most
    return fits and all(isinstance(item, element) for item in value)
