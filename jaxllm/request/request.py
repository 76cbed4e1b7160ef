"""A request inside the engine: a prompt, and the outputs that are drawn from it."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from jaxllm.errors import JaxllmError
from jaxllm.request.output import Delta, FinishReason, Output, Ranked
from jaxllm.request.params import SamplingParams
from jaxllm.request.rope_lengths import RopeLengths
from jaxllm.runner.pending import TopLogprobs
from jaxllm.scheduler.sequence import Sequence
from jaxllm.text.constraints import Constraint
from jaxllm.text.detokenizer import Detokenizer


class Roster(Protocol):
    """What a request asks of the engine."""

    def fork(self, parent: Output, child: Output) -> None: ...
    def end(self, output: Output) -> None: ...
    def restart(self, output: Output) -> None: ...


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """While anything refers to it, no other adapter takes its place."""

    index: int  # in the device's stacks
    version: int  # no two have the same, so they share no cached prefix


@dataclass(eq=False, slots=True)
class Request:
    """Its samples fork from the first once the prompt is computed, and are then independent."""

    prompt: list[int]
    prompt_text: str | None  # if it came as text
    params: SamplingParams  # with all defaults filled in
    min_len: int  # of the prompt and an output together
    max_len: int
    stop_ids: Mapping[int, int | None]  # each with the `stop_reason` that it gives
    salt: bytes = b""  # only requests with the same one find each other's prefixes in the cache
    rope: RopeLengths = field(default_factory=RopeLengths)
    adapter: LoadedAdapter | None = None  # until it ends

    outputs: list[Output] = field(default_factory=list)  # those that have not ended
    prompt_logprobs: list[Ranked] = field(default_factory=list)  # of the last tokens
    num_cached: int = 0  # prompt tokens that the prefix cache had
    num_generated: int = 0
    longest_output: int = 0  # in tokens, of those that have ended
    pooled: NDArray[np.float32] | None = None  # its embedding or its class logits, from a pooler
    error: JaxllmError | None = None
    finish_reason: str = ""  # of the output that ended last, or "abort"
    # When it arrived, was first scheduled, and got its first and its latest token.
    arrived: float = field(default_factory=time.monotonic)
    scheduled: float = 0
    first: float = 0
    latest: float = 0
    _ended: list[Output] = field(default_factory=list)  # while the best are not yet known
    _streams: bool = True
    _is_plain: bool = False  # whether it has no constraint, stop strings or logprobs
    _switch_position: int | None = None

    def begin(
        self, sequence: Sequence, detokenizer: Detokenizer, constraint: Constraint | None
    ) -> None:
        sequence.adapter = self.adapter.index if self.adapter else -1
        self.outputs.append(Output(self, 0, sequence, detokenizer, constraint))
        self._streams = self.params.best_of == self.params.n
        self._is_plain = not (constraint or self.params.stops) and self.params.logprobs is None
        self._switch_position = self.rope.switch_position(len(self.prompt))
        self._plan(sequence)

    def score(self, token: int, logprob: float, top_logprobs: TopLogprobs) -> None:
        """Takes the prediction of the prompt's next token."""
        params = self.params
        count = max(params.prompt_logprobs or 0, params.logprobs or 0 if params.echo else 0)
        self.prompt_logprobs.append(
            Ranked(token, logprob, top_logprobs.rank, top_logprobs.likeliest(count))
        )

    def accept(
        self,
        roster: Roster,
        output: Output,
        position: int,
        token: int,
        logprob: float,
        top_logprobs: TopLogprobs | None,
    ) -> list[Delta]:
        """Takes a token that was drawn for an output. Returns the deltas that it releases."""
        if position == self.max_len:  # only the prompt was wanted
            roster.end(output)
            return self.closing("length")
        if output.sequence.num_forks:
            self._fork_samples(roster, output)
        ranked = None
        if top_logprobs and self.params.logprobs is not None:
            ranked = Ranked(
                token, logprob, top_logprobs.rank, top_logprobs.likeliest(self.params.logprobs)
            )
        delta = output.append(position, token, logprob, ranked)
        if delta.finish_reason:
            self.finish_reason = delta.finish_reason
            self.longest_output = max(self.longest_output, position + 1 - len(self.prompt))
            roster.end(output)
        elif position == self._switch_position:
            self._switch_rope(roster, output)
        if self._streams:
            if self._is_plain:
                output.plain_until = output.sequence.max_len - 1
            return [delta]
        output.held.append(delta)
        if delta.finish_reason:
            self._ended.append(output)
        if self.outputs:
            return []
        return self.release(sorted(self._ended, key=lambda o: (-o.logprob, o.index)))

    def closing(self, reason: FinishReason) -> list[Delta]:
        """Deltas that end every output without a token."""
        self.finish_reason = reason
        return [Delta(self, index, None, 0, "", None, reason) for index in range(self.params.n)]

    def release(self, ranking: list[Output]) -> list[Delta]:
        """The held deltas of the best `n` outputs, numbered by their places."""
        return [
            replace(delta, index=place)
            for place, output in enumerate(ranking[: self.params.n])
            for delta in output.held
        ]

    def _plan(self, sequence: Sequence) -> None:
        """Sets all that depends on the length at which a sequence's cache is first computed."""
        sequence.planned, sequence.hashes = len(sequence.tokens), []
        sequence.salt = b"%d %b %b" % (
            self.adapter.version if self.adapter else -1,
            self.rope.salt(sequence.planned),
            self.salt,
        )
        if sequence.max_len:  # it must not run past a switch before the token there is known
            switch = self.rope.switch_position(sequence.planned)
            sequence.max_len = min(self.max_len, switch + 1) if switch else self.max_len

    def _switch_rope(self, roster: Roster, output: Output) -> None:
        self._plan(output.sequence)
        roster.restart(output)

    def _fork_samples(self, roster: Roster, first: Output) -> None:
        """Each computes the prompt's last token again, and so has a row of its own to draw from."""
        sampler, count = first.sequence.sampler, first.sequence.num_forks
        first.sequence.num_forks = 0
        for index in range(count, 0, -1):  # each is queued right behind the first
            digest = hashlib.sha256(f"{sampler.seed} {index}".encode()).digest()
            own = sampler._replace(seed=int.from_bytes(digest[:8]))
            roster.fork(first, first.fork(index, len(self.prompt), own))
