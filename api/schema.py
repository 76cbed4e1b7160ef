"""The bodies of OpenAI's completion requests. Null means absent, and unknown fields are ignored."""

from typing import Any, TypeVar

import msgspec

from jaxllm.errors import RequestError
from jaxllm.scheduler.params import SamplingParams

MAX_PROMPTS = 1024

# Fields that would change the result and are not implemented, with the values that change nothing.
# Ignoring them would give a wrong answer that looks right.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "documents": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "truncate_prompt_tokens": (),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    add_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | int | None = None

    def sampling_params(self, default_max_tokens: int | None) -> SamplingParams:
        limits = self.max_completion_tokens, self.max_tokens
        return SamplingParams(
            max_tokens=next((limit for limit in limits if limit is not None), default_max_tokens),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            stop=self.stop,
            ignore_eos=bool(self.ignore_eos),
        )


class ChatBody(Body):
    messages: list[dict[str, Any]]


class CompletionBody(Body):
    prompt: str | list[str | int | list[int]]

    def prompts(self) -> list[Any]:
        """`prompt` is a text, a list of token ids, or a list of either."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        if len(self.prompt) > MAX_PROMPTS:
            raise RequestError(
                f"the request has {len(self.prompt):,} prompts; the limit is {MAX_PROMPTS:,}",
                "prompt",
            )
        return self.prompt


B = TypeVar("B", bound=Body)


def parse(data: bytes, kind: type[B]) -> B:
    try:
        fields = msgspec.json.decode(data)
        body = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid request: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    refused = [
        name
        for name, neutral in UNSUPPORTED.items()
        if fields.get(name) is not None and fields[name] not in neutral
    ]
    if body.logprobs is not None and body.logprobs is not False:  # 0 asks for the chosen token's
        refused.append("logprobs")
    if refused:
        raise RequestError(f"{refused[0]} is not supported; leave it out", refused[0])
    return body
