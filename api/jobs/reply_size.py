"""Counts what a reply may come to hold before it runs, and refuses one that could be too large."""

from collections.abc import Sequence

from jaxllm.errors import RequestError
from jaxllm.request.params import MAX_LOGPROBS, MAX_SAMPLES
from jaxllm.request.request import Request

# These limits grow, if need be, to what one prompt can produce in the model's whole context.
MAX_HELD_LOGPROBS = 1_000_000
MAX_HELD_TOKENS = 1 << 24
MAX_REPEATED = 1_000_000  # prompt tokens, in all but the first choice of each


def check(requests: Sequence[Request], context: int, streamed: bool, per_choice: bool) -> None:
    """Raises if the reply could be too large. If `per_choice`, each choice repeats the prompt."""
    params = requests[0].params
    drawn, copies = params.best_of or 1, params.n if per_choice else 1
    prompted = sum(len(request.prompt) for request in requests)
    generated = drawn * sum(request.max_len - len(request.prompt) for request in requests)
    if streamed and drawn == params.n and not params.use_beam_search:
        generated = 0  # streamed tokens are sent at once, and not held

    each_generated = 0 if params.logprobs is None else 1 + params.logprobs
    each_prompted = 0 if params.prompt_logprobs is None else 1 + params.prompt_logprobs
    each_prompted += each_generated if params.echo else 0
    logprobs = generated * each_generated + copies * prompted * each_prompted
    _check(logprobs, "logprobs", max(MAX_HELD_LOGPROBS, (1 + MAX_LOGPROBS) * context))
    _check(generated + drawn * prompted, "tokens", max(MAX_HELD_TOKENS, MAX_SAMPLES * context))
    _check((copies - 1) * prompted, "repeats of the prompt's tokens", MAX_REPEATED)


def _check(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise RequestError(
            f"the reply could hold {count:,} {what}, and the limit is {limit:,}; lower n, "
            "max_tokens or the number of logprobs, or split the request",
            "n",
        )
