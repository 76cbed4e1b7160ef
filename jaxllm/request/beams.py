"""Beam search, by the rules of transformers.

To the scheduler, beams are ordinary sequences that wait for their next token. Each reports its
likeliest continuations, in whichever step it runs; once all have, the best become the next beams.
"""

import math
from typing import NamedTuple

from jaxllm.request.output import Delta, Output, Ranked
from jaxllm.request.request import Request, Roster
from jaxllm.runner.head import NUM_LIKELIEST
from jaxllm.runner.pending import TopLogprobs
from jaxllm.scheduler.sequence import Sequence
from jaxllm.text.constraints import Constraint
from jaxllm.text.detokenizer import Detokenizer


class Candidate(NamedTuple):
    total: float
    parent: Output
    token: int
    logprob: float
    rank: int


class BeamRequest(Request):
    def begin(
        self, sequence: Sequence, detokenizer: Detokenizer, constraint: Constraint | None
    ) -> None:
        super().begin(sequence, detokenizer, constraint)
        self._width = self.params.best_of or 1
        self._reports: dict[Output, list[tuple[int, float]]] = {}
        self._finished: list[tuple[float, Output]] = []  # with their scores, the best first

    def accept(
        self,
        roster: Roster,
        output: Output,
        position: int,
        token: int,
        logprob: float,
        top_logprobs: TopLogprobs | None,
    ) -> list[Delta]:
        assert top_logprobs
        if position != len(output.sequence.tokens):  # a preempted beam has repeated an old report
            return []
        # Only a stop string can end more of a beam's continuations than there are stop tokens.
        needed = NUM_LIKELIEST if self.params.stops else self._width + len(self.stop_ids)
        self._reports[output] = top_logprobs.likeliest(max(needed, self.params.logprobs or 0))
        if len(self._reports) < len(self.outputs):
            return []
        parents, children = self.outputs.copy(), self._select(position)
        self._reports = {}
        if children and self._may_improve(children[0][1], position + 1 - len(self.prompt)):
            self._replace(roster, parents, children)
            for beam in self.outputs if position == self._switch_position else ():
                self._switch_rope(roster, beam)
            return []
        for parent in parents:
            roster.end(parent)
        # With very few tokens allowed, there may be fewer outputs than were asked for.
        deltas = self.release([output for _, output in self._finished])
        deltas += self.closing("length")[len(self._finished) :]
        self.finish_reason = str(deltas[-1].finish_reason)
        return deltas

    def _select(self, position: int) -> list[tuple[Output, Output]]:
        """The next beams with their parents, the best first. Keeps those that finish on the way."""
        candidates = [
            Candidate(parent.logprob + logprob, parent, token, logprob, rank)
            for parent in self.outputs
            for rank, (token, logprob) in enumerate(self._reports[parent], start=1)
            if logprob > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate.total)
        children: list[tuple[Output, Output]] = []
        for place, (total, parent, token, logprob, rank) in enumerate(candidates):
            if len(children) == self._width or (
                place == self._width and position + 1 == self.max_len
            ):
                break
            child, count = parent.fork(0, position, parent.sequence.sampler), self.params.logprobs
            likeliest = self._reports[parent][:count]
            ranked = None if count is None else Ranked(token, logprob, rank, likeliest)
            child.held.append(child.append(position, token, logprob, ranked))
            if not child.held[-1].finish_reason:
                children.append((parent, child))
            elif place < self._width:
                self._finished.append((self._score(total, len(child.held)), child))
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[: self._width]
        return children

    def _may_improve(self, best: Output, length: int) -> bool:
        if len(self._finished) < self._width:
            return True
        if self.params.early_stopping == "never":
            if (self.params.length_penalty or 0) > 0:
                length = self.max_len - len(self.prompt)
        elif self.params.early_stopping:
            return False
        return self._score(best.logprob, length) > self._finished[-1][0]

    def _score(self, logprob: float, length: int) -> float:
        return logprob / math.pow(length, self.params.length_penalty or 0)

    def _replace(
        self, roster: Roster, parents: list[Output], children: list[tuple[Output, Output]]
    ) -> None:
        """A parent's best child takes over its sequence, and the others fork from it."""
        heirs: dict[Output, Output] = {}
        for parent, child in children:
            parent.sequence.num_forks = 0
            if heirs.setdefault(parent, child) is not child:
                roster.fork(parent, child)
        for parent in parents:
            if heir := heirs.get(parent):
                parent.sequence.tokens.append(heir.sequence.tokens[-1])
                parent.detokenizer, parent.constraint = heir.detokenizer, heir.constraint
                parent.logprob, parent.held = heir.logprob, heir.held
            else:
                roster.end(parent)
        # Ties go to the better parent, so the order must not depend on who inherited.
        self.outputs[:] = [
            parent if heirs[parent] is child else child for parent, child in children
        ]
