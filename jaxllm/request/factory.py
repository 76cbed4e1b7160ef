"""Checks a prompt and its settings, fills in the defaults, and makes a Request of them."""

import contextlib
import functools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jaxllm.errors import ContextError, RequestError
from jaxllm.images.prompts import PromptEncoder, tiles_of
from jaxllm.images.reader import ImageReader
from jaxllm.layers.pooling import Pooling
from jaxllm.request.beams import BeamRequest
from jaxllm.request.params import SamplingParams, StructuredOutputsParams, check_ids
from jaxllm.request.request import LoadedAdapter, Request
from jaxllm.request.rope_lengths import RopeLengths
from jaxllm.scheduler.sampler import MAX_BIASES, MAX_STOPS, Biases, LogitsParams, Sampler
from jaxllm.scheduler.sequence import Sequence
from jaxllm.text import structured_output
from jaxllm.text.chat.template import Chat, ChatTemplate
from jaxllm.text.chat_encoder import ChatEncoder
from jaxllm.text.constraints import Bans, Constraint, ThinkingBudget, combine
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.encoding import TooManyTokensError
from jaxllm.text.grammar.schemas import WHITESPACE
from jaxllm.text.reply import PLAIN, ReplyForm
from jaxllm.text.tokenizer import Tokenizer

# A dict is as in vLLM: a "prompt" with any images in "multi_modal_data", or "prompt_token_ids".
Prompt = str | Iterable[int] | Mapping[str, Any]

MAX_COUNTED = 1 << 22  # tokens, in a text that is only counted

NEUTRAL = {
    "min_tokens": 0,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "repeat_last_n": -1,
    "length_penalty": 1,
    "early_stopping": False,
}


@functools.lru_cache(64)
def _stop_ids(eos_ids: frozenset[int], own: tuple[int, ...]) -> Mapping[int, int | None]:
    """Requests share it, so that a step finds it in the processor's cache."""
    return {**dict.fromkeys(eos_ids), **{token: token for token in own}}


def _grammar(wanted: StructuredOutputsParams) -> structured_output.Grammar:
    if wanted.regex is not None:
        return structured_output.from_regex(wanted.regex)
    if wanted.grammar is not None:
        return structured_output.from_source(wanted.grammar)
    if wanted.choice is not None:
        return structured_output.from_choice(wanted.choice)
    spaces = None if wanted.disable_any_whitespace else wanted.whitespace_pattern or WHITESPACE
    return structured_output.from_schema(
        {"type": "object"} if wanted.json is None else wanted.json, spaces
    )


class _Shared(NamedTuple):
    """What the requests that are made together have in common."""

    params: SamplingParams
    form: ReplyForm
    biases: Biases
    bans: Bans | None
    pieces: Mapping[int, bytes]
    hidden: frozenset[int]
    matcher: Callable[[bool], structured_output.GrammarMatcher | None]
    adapter: LoadedAdapter | None
    salt: bytes


@dataclass(frozen=True)
class RequestFactory:
    """Refuses bad requests before they are queued, where they could hurt others. Thread-safe."""

    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    defaults: Mapping[str, Any]  # the checkpoint's
    # An encoder-decoder's: the decoder's start token, and the most tokens before it.
    marker: int | None = None
    max_encoded: int = 0
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    adapters: Mapping[str, LoadedAdapter] = field(default_factory=dict)  # which may change
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # a chat's own win
    seeds: random.Random = field(default_factory=random.SystemRandom)  # for requests with none
    rope: RopeLengths = field(default_factory=RopeLengths)
    # Those of a model that embeds or classifies. Its requests are made in `pooling.py`.
    pooling: Pooling | None = None
    pooled_width: int = 0
    reads_whole_prompts: bool = False
    images: ImageReader | None = None  # if the model has a vision tower
    reads_whole_tiles: bool = False  # because an image's tokens all see each other

    @functools.cached_property
    def chats(self) -> ChatEncoder:
        parsers = {name: getattr(self, name) for name in ("tool_call_parser", "reasoning_parser")}
        return ChatEncoder(self.tokenizer, replace(self.tokenizer.chat_template, **parsers))

    @property
    def chat_template(self) -> ChatTemplate:
        return self.chats.template

    @functools.cached_property
    def grammars(self) -> structured_output.GrammarCompiler:
        return structured_output.GrammarCompiler(self.tokenizer, self.vocab_size, self.eos_ids)

    def prepare(self) -> None:
        """Builds now what a first request would have to, while all other streams waited."""
        if not self.pooling:
            self.grammars  # noqa: B018
        self.chats.prepare()

    def wrong_model(self, task: str, needed: str) -> RequestError:
        kind = self.pooling.kind if self.pooling else "a model that generates text"
        return RequestError(f"{task} needs {needed}, and this is {kind}", "model")

    def check_generates(self) -> None:
        if self.pooling:
            raise self.wrong_model("generating text", "a language model")

    def encode(
        self, text: str, add_special_tokens: bool = True, only_counted: bool = False
    ) -> list[int]:
        """A text that is `only_counted` may be longer than the context."""
        with self._limit(only_counted) as most:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, most=most)

    def encode_chat(
        self,
        chat: Chat,
        add_special_tokens: bool | None = None,
        only_counted: bool = False,
        salt: bytes = b"",
    ) -> tuple[list[int], ReplyForm]:
        """A template writes any special tokens itself, except the one that ends an encoder's."""
        if add_special_tokens is None and isinstance(chat.messages, str):
            start = self.tokenizer.special_tokens.get("bos_token") or ()
            add_special_tokens = not chat.messages.startswith(start)
        chat = replace(chat, variables={**self.template_variables, **chat.variables})
        with self._limit(only_counted) as most:
            encoder = PromptEncoder(self.tokenizer, self.images, salt, most)
            return encoder.chat(self.chats, chat, add_special_tokens or self.marker is not None)

    def _encode_dict(self, prompt: Mapping[str, Any], salt: bytes) -> Iterable[int]:
        text, media = prompt.get("prompt"), prompt.get("multi_modal_data") or {}
        if "prompt_token_ids" in prompt and not media:
            return list(prompt["prompt_token_ids"])
        if not (isinstance(text, str) and isinstance(media, Mapping) and {*media} <= {"image"}):
            raise RequestError(
                'a prompt that is a dict must be {"prompt": a text, "multi_modal_data": {"image": '
                'one or a list}}, or {"prompt_token_ids": ids}',
                "prompt",
            )
        given = media.get("image", [])
        if not (sources := given if isinstance(given, list | tuple) else [given]):
            return self.encode(text)
        with self._limit(only_counted=False) as most:
            return PromptEncoder(self.tokenizer, self.images, salt, most).text(text, sources)

    @contextlib.contextmanager
    def _limit(self, only_counted: bool) -> Iterator[int]:
        """A text that is far too long is refused without the cost of tokenizing all of it."""
        most = max(MAX_COUNTED, self.max_model_len) if only_counted else self.max_model_len
        try:
            yield most
        except TooManyTokensError as error:
            if only_counted:
                raise RequestError(f"the text has over {most:,} tokens", "prompt") from None
            raise self.too_long(error.args[0], is_exact=False) from None

    def for_chat(self, params: SamplingParams) -> SamplingParams:
        """With what ends a turn, if the template is one that the model may not know."""
        if not (stops := self.chat_template.stops):
            return params
        # As tokens, they also end a turn that is still reasoning.
        special = [self.tokenizer.special_id(stop) for stop in stops]
        ids = [*(params.stop_token_ids or ()), *(token for token in special if token is not None)]
        return replace(params, stop=[*self._complete(params).stops, *stops], stop_token_ids=ids)

    @property
    def short_max_tokens(self) -> int:
        """For a plain completion that names no length."""
        least = max(SamplingParams.max_tokens or 0, self.defaults.get("min_tokens", 0))
        return int(self.defaults.get("max_tokens", least))

    def create(self, prompt: Prompt, params: SamplingParams) -> Request:
        return self.create_all([prompt], params)[0]

    def create_all(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        add_special_tokens: bool = True,
        form: ReplyForm = PLAIN,
        adapter: str | None = None,
        salt: bytes = b"",
    ) -> list[Request]:
        """The settings are checked and converted once, however many prompts share them.

        Only requests with the same `salt` find each other's prefixes in the cache.
        """
        self.check_generates()
        params = self._complete(params)
        params.check_ids(self.vocab_size)
        shared = _Shared(
            params,
            form,
            *self._biases_and_bans(params, form),
            *self._pieces(params, form),
            matcher=functools.cache(
                functools.partial(self._grammar_matcher, params.structured_outputs, form)
            ),
            adapter=self.find_adapter(adapter),
            salt=salt,
        )
        return [self._create(prompt, add_special_tokens, shared) for prompt in prompts]

    def _create(self, prompt: Prompt, add_special_tokens: bool, shared: _Shared) -> Request:
        params, text = shared.params, prompt if isinstance(prompt, str) else None
        given = prompt if text is None else self.encode(text, add_special_tokens)
        if isinstance(given, Mapping):
            text, given = given.get("prompt"), self._encode_dict(given, shared.salt)
        tokens, encoded = self._tokens(given, params)
        room = self.max_model_len if params.max_tokens in (None, -1) else params.max_tokens or 0
        max_len = min(len(tokens) + room, self.max_model_len)
        min_len = min(len(tokens) + (params.min_tokens or 0), max_len)
        own = tuple(map(int, params.stop_token_ids or ()))
        stop_ids = _stop_ids(frozenset() if params.ignore_eos else self.eos_ids, own)

        beams = params.use_beam_search and room > 0
        logits_params = self._logits_params(
            params, shared.biases, beams, range(len(tokens), min_len), stop_ids
        )
        if logits_params:
            logits_params = logits_params._replace(first_penalized=encoded)
        sequence = Sequence(
            tokens.copy(), self._sampler(params, logits_params), 0 if beams else max_len
        )
        sequence.num_encoded = encoded
        sequence.tiles = tiles_of(given)
        if self.reads_whole_tiles:
            sequence.whole = tuple(tile.span for tile in sequence.tiles)
        sequence.num_forks = (params.best_of or 1) - 1 if room else 0
        sequence.unscored = range(encoded, len(tokens) - 1 if params.scores_prompt else 0)
        request = (BeamRequest if beams else Request)(
            tokens, text, params, min_len, max_len, stop_ids, shared.salt, self.rope, shared.adapter
        )
        opens = 0 < encoded == len(tokens) - 1
        detokenizer = Detokenizer(
            shared.pieces,
            tokens,
            params.stops,
            params.include_stop_str_in_output,
            opens,
            thinking=shared.form.thinking if params.stops else "never",
            hidden=shared.hidden,
            reasoning=shared.form.reasoning,
        )
        constraint = self._constraint(shared, tokens[encoded:], max_len - len(tokens), opens)
        request.begin(sequence, detokenizer, constraint)
        return request

    def _biases_and_bans(
        self, params: SamplingParams, form: ReplyForm
    ) -> tuple[Biases, Bans | None]:
        """Banning a single token is a bias, which the device applies with no help from the host.

        Beside a grammar it stays a ban, since that can give way where nothing else is allowed.
        """
        biases = {t: min(max(bias, -100), 100) for t, bias in (params.logit_bias or {}).items()}
        # As in transformers, an end token alone is never a bad word.
        words = [w for w in params.bad_words_ids or () if len(w) > 1 or w[0] not in self.eos_ids]
        words += [[token] for token in params.suppress_tokens or ()]
        singles = {word[0]: -math.inf for word in words if len(word) == 1}
        has_grammar = params.structured_outputs or form.tools.restricted
        if not has_grammar and len(biases | singles) <= min(MAX_BIASES, self.vocab_size // 2):
            biases, words = biases | singles, [word for word in words if len(word) > 1]
        size = params.no_repeat_ngram_size or 0
        return tuple(biases.items()), Bans(self.vocab_size, words, size) if words or size else None

    def _pieces(
        self, params: SamplingParams, form: ReplyForm
    ) -> tuple[Mapping[int, bytes], frozenset[int]]:
        """Each token's text, and the special tokens whose text only stop strings may see."""
        shown, hidden = form.tags if form.parsed else frozenset(form.reasoning_tags), set()
        if params.stops and params.skip_special_tokens:
            hidden = self.tokenizer.specials_in(params.stops)
            hidden |= set(form.reasoning_tags)
        pieces = self.tokenizer.pieces_with(shown | hidden, params.skip_special_tokens)
        ids = map(self.tokenizer.special_id, hidden - shown)
        return pieces, frozenset(token for token in ids if token is not None)

    def _constraint(
        self, shared: _Shared, seen: list[int], room: int, opens: bool
    ) -> Constraint | None:
        """`seen` has the prompt, less an encoder's part, and `room` is the most tokens after it."""
        params, thinking, matcher = shared.params, shared.form.thinking, shared.matcher(opens)
        found: list[Constraint] = [matcher.fork()] if matcher else []
        budget = params.thinking_token_budget
        if budget is not None and 0 <= budget < room and thinking != "never":
            pieces, tags = self.tokenizer.pieces(skip_special_tokens=False), shared.form.reasoning
            ending = self.tokenizer.encode(tags.closing, add_special_tokens=False)
            watcher = Detokenizer(pieces, seen, thinking=thinking, reasoning=tags)
            found.append(ThinkingBudget(self.vocab_size, budget, ending, watcher))
        if shared.bans:
            found.append(shared.bans.after(seen))
        return combine(found)

    def find_adapter(self, name: str | None) -> LoadedAdapter | None:
        if (adapter := self.adapters.get(name or "")) is None and name is not None:
            known = ", ".join(map(repr, list(self.adapters))) or "none"
            raise RequestError(f"there is no adapter {name!r}; lora_modules has {known}", "adapter")
        return adapter

    def _grammar_matcher(
        self, wanted: StructuredOutputsParams | None, form: ReplyForm, opens: bool
    ) -> structured_output.GrammarMatcher | None:
        """An output that `opens` a text starts with a space, which the detokenizer drops."""
        if not (wanted or form.tools.restricted):
            return None
        return self.grammars.compile(
            form, _grammar(wanted) if wanted else None, " " if opens else ""
        )

    def _tokens(self, prompt: Iterable[Any], params: SamplingParams) -> tuple[list[int], int]:
        """All of them, and how many are an encoder's."""
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise RequestError(
                "a prompt must be a string or a list of token ids", "prompt"
            ) from None
        if not tokens:
            raise RequestError("the prompt is empty; it needs at least one token", "prompt")
        encoded = 0
        if self.marker is not None:
            tokens += [] if self.marker in tokens[1:] else [self.marker]
            if (encoded := tokens.index(self.marker, 1)) > self.max_encoded:
                raise ContextError(
                    f"the prompt has {encoded:,} tokens, which the encoder must read in one step; "
                    f"--max-num-batched-tokens is {self.max_encoded:,}",
                    encoded,
                    self.max_encoded,
                )
        if len(tokens) + (params.max_tokens != 0) > self.max_model_len:
            raise self.too_long(len(tokens))
        check_ids("prompt", tokens, self.vocab_size)
        return tokens, encoded

    def too_long(self, count: int, is_exact: bool = True) -> ContextError:
        # Clients recognise this error by the wording of its second half.
        return ContextError(
            f"the prompt has {'' if is_exact else 'at least '}{count} tokens, and this model's "
            f"maximum context length is {self.max_model_len} tokens, output included; shorten the "
            "prompt",
            count,
            self.max_model_len - 1,
        )

    def _complete(self, params: SamplingParams) -> SamplingParams:
        """Each field from the request, or else from the checkpoint, or else with no effect."""
        defaults: dict[str, Any] = {**NEUTRAL, **self.defaults, "best_of": params.n}
        # A default gives way to the request's own bound on the other side.
        if params.max_tokens is not None and params.max_tokens >= 0:
            defaults["min_tokens"] = min(defaults["min_tokens"], params.max_tokens)
        if "max_tokens" in defaults:
            defaults["max_tokens"] = max(defaults["max_tokens"], params.min_tokens or 0)
        missing = {name: v for name, v in defaults.items() if getattr(params, name) is None}
        return replace(params, **missing)

    def _sampler(self, params: Any, logits_params: LogitsParams | None) -> Sampler:
        if params.use_beam_search:
            return Sampler(logits_params=logits_params)
        seed = self.seeds.getrandbits(64) if params.seed in (None, -1) else int(params.seed)
        # The sampler works in float32.
        return Sampler(
            temperature=min(params.temperature, 1e30) if params.temperature > 1e-30 else 0,
            top_k=params.top_k if 0 < params.top_k < self.vocab_size else 0,
            top_p=params.top_p,
            seed=seed % 2**64,
            logits_params=logits_params,
        )

    def _logits_params(
        self, params: Any, biases: Biases, is_beam: bool, too_soon: range, stop_ids: Iterable[int]
    ) -> LogitsParams | None:
        """None if the plain head will do. `too_soon` has the positions at which nothing stops."""
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        window = self.max_model_len if params.repeat_last_n < 0 else params.repeat_last_n
        banned = [token for token in stop_ids if 0 <= token < self.vocab_size][: 2 * MAX_STOPS]
        logits_params = LogitsParams(
            too_soon.start,
            min_p=params.min_p if params.temperature > 1e-30 and not is_beam else 0,
            repetition=min(max(params.repetition_penalty, 1e-20), 1e20),
            presence=params.presence_penalty,
            frequency=params.frequency_penalty,
            window=0 if penalties == (1, 0, 0) else min(window, self.max_model_len),
            biases=biases,
            banned=tuple(banned) if too_soon else (),
            banned_until=too_soon.stop,
            is_beam=is_beam,
            reports=params.logprobs is not None or params.scores_prompt or is_beam,
        )
        return (
            logits_params
            if logits_params.reports or logits_params.adjusts or logits_params.min_p
            else None
        )
