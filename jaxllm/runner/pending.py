"""A step that the device has been given, and its results once they are back."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Step

# For each pass of a step: which of its chunks stayed free of NaN, and their indices in the step.
FiniteFlags = list[tuple[jax.Array, range]]


class TopLogprobs(NamedTuple):
    """What the detailed head says about a row, beyond its token and that token's logprob."""

    columns: NDArray[np.int32]

    @property
    def rank(self) -> int:
        return int(self.columns[2])

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """Tokens with their logprobs, the best first."""
        tokens, bits = self.columns[3:].reshape(2, -1)[:, :count]
        return list(zip(tokens.tolist(), bits.view(np.float32).tolist(), strict=True))


class Results(NamedTuple):
    failed: list[Sequence]  # those for which the step computed NaN
    # The others have an entry for each row.
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs | None]
    rejected: set[int]  # the rows that follow a wrong draft token, or went without their masks
    pooled: Iterable[tuple[Sequence, NDArray[np.float32]]] = ()  # a pooler's, in place of rows


@dataclass(slots=True)
class PendingStep:
    step: Step
    finite: FiniteFlags
    # Of each of the sampler's rows: first those that score prompts, then those that draw.
    sequences: list[Sequence] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of the token that each row predicts
    records: Any = None  # of the rows
    is_sent: bool = False  # whether all the records went to the device with the forward pass's
    is_awaited: bool = False  # the host must choose among beams or judge drafts before it goes on
    # By row, the draft token that it must draw for the next row to count.
    drafts: dict[int, int] = field(default_factory=dict)
    # Whether some chunk predicts nothing. Otherwise a NaN shows in a logprob, and until one does,
    # `finite` can stay on the device.
    reads_flags: bool = False
    # The heads' outputs, and how many rows of each are real. None until the heads are launched.
    outputs: list[tuple[jax.Array, int]] | None = None
    unmasked: set[int] = field(default_factory=set)  # rows whose masks there was no time for

    def wait(self) -> None:
        """Ctrl-C can interrupt this, and nothing is lost if it does."""
        (self.outputs or self.finite)[-1][0].block_until_ready()

    def read(self) -> Results:
        results = Results(
            failed=[],
            tokens=[],
            logprobs=[],
            top_logprobs=[],
            rejected=set(self.unmasked),
        )
        for piece, count in self.outputs or ():
            rows = np.asarray(piece)[:count]
            results.tokens.extend(rows[:, 0].tolist())
            results.logprobs.extend(rows[:, 1].view(np.float32).tolist())
            results.top_logprobs.extend(
                map(TopLogprobs, rows) if rows.shape[1] > 2 else [None] * count
            )
        if self.reads_flags or math.isnan(sum(results.logprobs)):
            for flags, chunks in self.finite:
                for place in np.flatnonzero(~np.asarray(flags)[: len(chunks)]):
                    results.failed.append(self.step.chunks[chunks[place]].sequence)
        for row, draft in self.drafts.items():
            if row in results.rejected or results.tokens[row] != draft:
                results.rejected.add(row + 1)
        return results
