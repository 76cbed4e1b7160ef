"""Parses request bodies, and declares the fields that routes share. Null means absent."""

import functools
import hashlib
import re
from dataclasses import fields
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from jaxllm.api.jobs import spellings
from jaxllm.api.jobs.job import Job, Reply, Submission
from jaxllm.errors import ContextError, RequestError
from jaxllm.request.factory import RequestFactory
from jaxllm.request.params import SamplingParams, StructuredOutputsParams
from jaxllm.text.grammar.schemas import deeper_than

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128
MAX_BRACKETS = 500_000  # parsing keeps the GIL, and is slowest for arrays and objects

HIGH, LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (HIGH, LOW, LOW, HIGH, LOW))
# Some route has each of these, and none of them changes what the model writes.
HARMLESS = {"include", "metadata", "stream_options"}


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None

    @classmethod
    def adopt(cls, given: dict[str, Any]) -> None:
        """Translates or refuses the fields of a request that this body does not declare."""


class RunningBody(Body, kw_only=True):
    """The body of a route that runs the model."""

    cache_salt: str | None = None

    def prefix_salt(self, caller: bytes) -> bytes:
        """Requests share cached prefixes only if they have the same key and `cache_salt`."""
        return hashlib.sha256(caller + (self.cache_salt or "").encode()).digest()


class GeneratingBody(RunningBody, kw_only=True):
    """The body of a route that generates text. Its fields mean what they do in SamplingParams."""

    unsupported: ClassVar[tuple[str, ...]] = ()  # inherited fields that this route cannot honour

    stream: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: dict[int, float] | None = None
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None
    no_repeat_ngram_size: int | None = None
    thinking_token_budget: int | None = None
    do_sample: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @classmethod
    def adopt(cls, given: dict[str, Any]) -> None:
        spellings.translate(given, *_own_and_other_fields(cls))

    def job(self, factory: RequestFactory) -> Job:
        raise NotImplementedError

    def reply(self, submission: Submission) -> Reply:
        raise NotImplementedError

    def overflow(self, error: ContextError, model: str) -> Exception:
        """The form in which this protocol's clients must hear that the prompt is too long."""
        return error

    def sampling_params(
        self, default_max_tokens: int | None, *formats: dict[str, Any] | None, **own: Any
    ) -> SamplingParams:
        """Builds the request's SamplingParams.

        `own` has the settings that this protocol names differently, and `formats` the structured
        outputs that its own fields ask for.
        """
        given: dict[str, Any] = {
            f.name: getattr(self, f.name, None) for f in fields(SamplingParams)
        }
        given["structured_outputs"] = _structured(self.structured_outputs, *formats)
        given["temperature"] = 0 if self.do_sample is False else self.temperature
        given = {name: v for name, v in [*given.items(), *own.items()] if v is not None}
        if default_max_tokens is not None:
            default_max_tokens = max(default_max_tokens, self.min_tokens or 0)
        given.setdefault("max_tokens", default_max_tokens)
        return SamplingParams(**given)


class TextFormat(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The format that the reply's text must have: free text, any JSON object, or a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def structured(self) -> dict[str, Any] | None:
        """The format as `structured_outputs`. `strict: false` ignores unenforceable keywords."""
        if self.schema is None:
            if self.type == "json_schema":
                raise RequestError("a format of type json_schema needs a schema", "response_format")
            return {"json_object": True} if self.type == "json_object" else None
        if self.type == "text":
            raise RequestError("a format with a schema needs type json_schema", "response_format")
        lenient = {"x-guidance": {"lenient": True}} if self.strict is False else {}
        return {"json": lenient | self.schema}


class ReasoningConfig(msgspec.Struct):
    """The `reasoning` field of Responses, with the fields that OpenRouter's chat clients add."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None

    def variables(self) -> dict[str, Any]:
        """The chat template's variables for this setting."""
        effort = self.effort
        found = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return found if self.enabled is None else found | {"enable_thinking": self.enabled}


class ThinkingConfig(msgspec.Struct):
    """The `thinking` field of Messages, which many chat clients send too."""

    type: str = "enabled"
    budget_tokens: int | None = None

    @property
    def is_enabled(self) -> bool:
        return self.type != "disabled"


B = TypeVar("B", bound=Body)


def parse(data: bytes, kind: type[B]) -> B:
    too_deep = f"the body's JSON is nested more than {MAX_DEPTH} levels deep"
    if (brackets := data.count(b"[") + data.count(b"{")) > MAX_BRACKETS:
        raise RequestError(f"the body has over {MAX_BRACKETS:,} of the characters [ and {{")
    try:
        given = msgspec.json.decode(_well_formed(data.removeprefix(b"\xef\xbb\xbf")))
        if brackets > MAX_DEPTH and deeper_than(given, MAX_DEPTH):
            raise RequestError(too_deep)
    except RecursionError:
        raise RequestError(too_deep) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    return convert(given, kind)


def convert(given: Any, kind: type[B]) -> B:
    """For JSON that is within the limits of `parse`."""
    try:
        if isinstance(given, dict):
            kind.adopt(given)
        return msgspec.convert(given, kind, strict=False, str_keys=True)  # 2.0 and "2" are 2
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid request: {error}") from None


def _well_formed(data: bytes) -> bytes:
    """Replaces each lone surrogate, as JavaScript leaves when it cuts an emoji, with U+FFFD."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    # Once escaped backslashes are written by their code, each backslash left starts an escape.
    return LONE_SURROGATE.sub(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))


@functools.cache
def _own_and_other_fields(kind: type[GeneratingBody]) -> tuple[set[str], set[str]]:
    def below(base: type[GeneratingBody]) -> set[str]:
        return set(base.__struct_fields__).union(*map(below, base.__subclasses__()))

    own = set(kind.__struct_fields__) - set(kind.unsupported)
    return own, below(GeneratingBody) - own - HARMLESS


def _structured(*wishes: dict[str, Any] | None) -> StructuredOutputsParams | None:
    merged: dict[str, Any] = {}
    for wish in filter(None, wishes):
        for name, value in wish.items():
            if value not in (None, False) and merged.setdefault(name, value) != value:
                raise RequestError(f"the request has two values for {name}", "structured_outputs")
    if "structural_tag" in merged:
        raise RequestError("structural_tag is not supported; use tools", "structured_outputs")
    merged.pop("disable_fallback", None)  # vLLM's choice among grammar engines; we have only one
    if unknown := merged.keys() - {field.name for field in fields(StructuredOutputsParams)}:
        raise RequestError(
            f"structured_outputs has no field {min(unknown)!r}", "structured_outputs"
        )
    if "json" in merged:  # a schema narrows "any object"
        merged.pop("json_object", None)
    try:
        return msgspec.convert(merged, StructuredOutputsParams) if merged else None
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid structured output: {error}", "structured_outputs") from None
