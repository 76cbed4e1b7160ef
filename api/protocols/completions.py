"""/v1/completions, and /generate, which is its simplest case."""

import functools
from typing import Annotated, Any

import msgspec

from jaxllm.api.jobs.job import Event, Job, Json, Reply, Submission
from jaxllm.api.protocols import logprobs
from jaxllm.api.protocols.choices import ChoicesBody, ChoicesReply
from jaxllm.errors import RequestError
from jaxllm.request import results
from jaxllm.request.factory import Prompt, RequestFactory
from jaxllm.request.output import Ranked
from jaxllm.request.request import Request

MAX_PROMPTS = 1024
MAX_SEQUENCES = 4096  # over all of a request's prompts
ANSWER_TOKENS = 256
# Prompts are only described, not typed: msgspec would check millions of ids in one call, which
# would stall every other thread.
PROMPT_ITEM = {"type": ["string", "integer", "array"], "items": {"type": "integer"}}


class CompletionBody(ChoicesBody):
    """`prompt` is a text, a list of token ids, or a list of either."""

    unsupported = ("thinking_token_budget",)

    prompt: str | Annotated[list[Any], msgspec.Meta(extra_json_schema={"items": PROMPT_ITEM})]

    def job(self, factory: RequestFactory) -> Job:
        prompts: list[Any] = [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list):
            prompts = self.prompt
        if len(prompts) > MAX_PROMPTS:
            message = f"the request has {len(prompts):,} prompts; the limit is {MAX_PROMPTS:,}"
            raise RequestError(message, "prompt")
        prompts = [_checked(prompt, factory) for prompt in prompts]
        params = self.params(factory.short_max_tokens)
        if (count := len(prompts) * (params.best_of or params.n)) > MAX_SEQUENCES:
            message = f"the request needs {count:,} sequences; the limit is {MAX_SEQUENCES:,}"
            raise RequestError(message, "n")
        repeats = bool(params.echo or params.scores_prompt or self.return_token_ids)
        return Job(prompts, params, self.stream, self.add_special_tokens, repeats)

    def reply(self, submission: Submission) -> Reply:
        return CompletionReply(submission, self)


def _checked(prompt: Any, factory: RequestFactory) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and len(prompt) > factory.max_model_len:
        raise factory.too_long(len(prompt))
    try:
        return msgspec.convert(prompt, list[int], strict=False)
    except msgspec.ValidationError as error:
        message = f"a prompt must be a string or a list of token ids: {error}"
        raise RequestError(message, "prompt") from None


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, submission: Submission, body: ChoicesBody) -> None:
        super().__init__(submission, body)
        self._writers: dict[int, logprobs.ForCompletion] = {}
        # What a prompt's choices have in common is worked out once.
        self._echo = functools.cache(functools.partial(results.echo, submission.tokenizer))
        self._scored = functools.cache(functools.partial(logprobs.for_echo, submission.tokenizer))
        self._about = functools.cache(self._about_prompt)

    def _content(self, events: list[Event], first: bool, streamed: bool) -> Json:
        request, text = events[0].delta.request, "".join([event.delta.text for event in events])
        if not first:
            return {"text": text}
        return {"text": self._echo(request) + text, **self._about(request)}

    def _logprobs(self, index: int, request: Request, tokens: list[Ranked]) -> Json:
        if index in self._writers:
            return self._writers[index].write(tokens)
        offset = len(self._echo(request))
        writer = logprobs.ForCompletion(self.submission.tokenizer, request, offset)
        self._writers[index], own = writer, writer.write(tokens)
        if not request.params.echo:
            return own
        return {key: values + own[key] for key, values in self._scored(request).items()}


class GenerateBody(ChoicesBody):
    """The body of /generate, which is greedy unless the request or the model says otherwise."""

    unsupported = CompletionBody.unsupported

    prompt: str

    def job(self, factory: RequestFactory) -> Job:
        for name in ("n", "stream", "logprobs", "prompt_logprobs"):
            value = getattr(self, name)
            if value is not None and value is not False and (name, value) != ("n", 1):
                raise RequestError(f"/generate gives one text; for {name}, use /v1/completions")
        if self.temperature is None and "temperature" not in factory.defaults:
            self.temperature = 0
        params = self.params(factory.defaults.get("max_tokens", ANSWER_TOKENS))
        return Job([self.prompt], params, self.stream, self.add_special_tokens)

    def reply(self, submission: Submission) -> Reply:
        return AnswerReply(submission)


class AnswerReply(Reply):
    def whole(self, events: list[Event]) -> Json:
        echoed = results.echo(self.submission.tokenizer, self.submission.requests[0])
        return {"answer": echoed + "".join(event.delta.text for event in events)}
