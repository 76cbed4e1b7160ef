"""Output: one sequence of a request, which turns its tokens into deltas and knows when it ends."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.sequence import Sequence
from jaxllm.text.constraints import Constraint
from jaxllm.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from jaxllm.request.request import Request

FinishReason = Literal["stop", "length", "error"]


class Ranked(NamedTuple):
    """A token beside the likeliest at its position. The likeliest has rank 1."""

    token: int
    logprob: float
    rank: int
    likeliest: list[tuple[int, float]]


class Delta(msgspec.Struct):
    """What one token adds to one of a request's outputs."""

    request: "Request"
    index: int
    token: int | None  # None ends the output without one
    logprob: float
    text: str
    ranked: Ranked | None = None  # if logprobs were asked for
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the caller's own token or string, if that ended it


@dataclass(eq=False, slots=True)
class Output:
    request: "Request"
    index: int
    sequence: Sequence
    detokenizer: Detokenizer
    constraint: Constraint | None
    logprob: float = 0
    held: list[Delta] = field(default_factory=list)  # while it may yet lose to another
    # Before this position, a token that is not a stop token needs no more than `append_plain`.
    plain_until: int = 0

    def __post_init__(self) -> None:
        if self.constraint:  # whose mask for a row would depend on the row before
            self.sequence.takes_drafts = False

    def append(self, position: int, token: int, logprob: float, ranked: Ranked | None) -> Delta:
        """Adds a token, and decides whether it is the last."""
        request, detokenizer, tokens = self.request, self.detokenizer, self.sequence.tokens
        if position < len(tokens):  # in place of a PLACEHOLDER
            tokens[position] = token
        else:
            tokens.append(token)
        self.logprob += logprob
        delta = Delta(request, self.index, token, logprob, "", ranked)
        stops = token in request.stop_ids
        complete = self.constraint is not None and self.constraint.advance(token, stops)
        if stops:
            delta.finish_reason, delta.stop_reason = "stop", request.stop_ids[token]
            if request.params.include_stop_str_in_output:
                delta.text = detokenizer.push(token)
        else:
            delta.text = detokenizer.push(token, position >= request.min_len)
            if detokenizer.stopped_by:
                delta.finish_reason, delta.stop_reason = "stop", detokenizer.stopped_by
            elif complete:
                delta.finish_reason = "stop"
            elif position + 1 == request.max_len:
                delta.finish_reason = "length"
            else:
                return delta
        delta.text += detokenizer.flush()
        return delta

    def append_plain(self, position: int, token: int, logprob: float) -> Delta:
        """Like `append`, for a token that cannot be the last, and that only needs its text."""
        tokens = self.sequence.tokens
        if position < len(tokens):
            tokens[position] = token
        else:
            tokens.append(token)
        self.logprob += logprob
        return Delta(self.request, self.index, token, logprob, self.detokenizer.push(token))

    def fork(self, index: int, length: int, sampler: Sampler) -> "Output":
        """A copy with the first `length` tokens, which are all that it has appended."""
        own = self.sequence
        sequence = Sequence(own.tokens[:length], sampler, own.max_len)
        sequence.adapter, sequence.salt = own.adapter, own.salt
        sequence.planned, sequence.num_encoded = own.planned, own.num_encoded
        sequence.tiles, sequence.whole = own.tiles, own.whole
        followers = copy.copy(self.detokenizer), self.constraint and self.constraint.fork()
        return Output(self.request, index, sequence, *followers, self.logprob, self.held.copy())
