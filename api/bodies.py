"""What the bodies of all routes share. Null means absent, and unknown fields are ignored."""

import hashlib
from dataclasses import fields
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from jaxllm.api.job import Job, Reply, Run
from jaxllm.engine.intake import RequestFactory
from jaxllm.errors import RequestError
from jaxllm.scheduler.params import SamplingParams, StructuredOutputsParams
from jaxllm.text.schemas import deeper_than

MAX_BODY_BYTES = 16 << 20
MAX_DEPTH = 128

# Fields that would change the result and are not implemented, with the values that change nothing.
# Ignoring them would give a wrong answer that looks right.
Unsupported = dict[str, tuple[Any, ...]]


class Body(msgspec.Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"chat_template": ()}

    model: str | None = None


class GeneratingBody(Body, kw_only=True):
    """The fields that SamplingParams also has mean the same there."""

    unsupported = Body.unsupported | {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "logits_processors": ([],),
        "prompt_embeds": (),
        "return_tokens_as_token_ids": (False,),
        "structural_tag": (),
        "thinking_token_budget": (),
        "truncate_prompt_tokens": (),
    }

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
    structured_outputs: dict[str, Any] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None

    def prefix_salt(self, caller: bytes) -> bytes:
        """Requests share cached prefixes only if they have the same key and `cache_salt`."""
        return hashlib.sha256(caller + (self.cache_salt or "").encode()).digest()

    def job(self, factory: RequestFactory) -> Job:
        raise NotImplementedError

    def reply(self, run: Run) -> Reply:
        raise NotImplementedError

    def sampling_params(
        self, default_max_tokens: int | None, *formats: dict[str, Any] | None, **own: Any
    ) -> SamplingParams:
        """`own` has the protocol's names for settings, and `formats` its structured outputs."""
        given: dict[str, Any] = {
            f.name: getattr(self, f.name, None) for f in fields(SamplingParams)
        }
        given["structured_outputs"] = _structured(self.structured_outputs, *formats)
        given = {name: v for name, v in [*given.items(), *own.items()] if v is not None}
        if default_max_tokens is not None:
            default_max_tokens = max(default_max_tokens, self.min_tokens or 0)
        given.setdefault("max_tokens", default_max_tokens)
        return SamplingParams(**given)


class Format(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The form of the text."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def structured(self) -> dict[str, Any] | None:
        """With `strict: false`, what llguidance cannot enforce is ignored and not refused."""
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.schema is None:
            raise RequestError("a format of type json_schema needs a schema", "response_format")
        lenient = {"x-guidance": {"lenient": True}} if self.strict is False else {}
        return {"json": lenient | self.schema}


def effort_variables(effort: str | None) -> dict[str, Any]:
    """What templates read of OpenAI's reasoning effort."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


B = TypeVar("B", bound=Body)


def parse(data: bytes, kind: type[B]) -> B:
    too_deep = f"the body's JSON is nested more than {MAX_DEPTH} levels deep"
    try:
        given = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
        if data.count(b"[") + data.count(b"{") > MAX_DEPTH and deeper_than(given, MAX_DEPTH):
            raise RequestError(too_deep)
        if isinstance(given, dict):
            for name, neutral in kind.unsupported.items():
                if given.get(name) is not None and given[name] not in neutral:
                    raise RequestError(f"{name} is not supported; leave it out", name)
        return msgspec.convert(given, kind, strict=False, str_keys=True)  # 2.0 and "2" are 2
    except RecursionError:
        raise RequestError(too_deep) from None
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid request: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def _structured(*wishes: dict[str, Any] | None) -> StructuredOutputsParams | None:
    merged: dict[str, Any] = {}
    for wish in filter(None, wishes):
        for name, value in wish.items():
            if value not in (None, False) and merged.setdefault(name, value) != value:
                raise RequestError(f"the request has two values for {name}", "structured_outputs")
    if "structural_tag" in merged:
        raise RequestError("structural_tag is not supported; use tools", "structured_outputs")
    known = {field.name for field in fields(StructuredOutputsParams)}
    if merged and not merged.keys() & known:
        raise RequestError(f"structured_outputs has no field {min(merged)!r}", "structured_outputs")
    try:
        return msgspec.convert(merged, StructuredOutputsParams) if merged else None
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid structured output: {error}", "structured_outputs") from None
