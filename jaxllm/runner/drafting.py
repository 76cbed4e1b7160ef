"""The runner for speculative decoding with a draft model or an MTP head.

The draft's layers are in the same cache as the model's, and *follow* it: after each step's head,
they compute what they lack of that step's tokens. So prefix caching, forks and swapping need to
know nothing of them.

Before a step, they run ahead one token at a time, for as long as they are confident.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from jaxllm.models.decoder import Decoder, Params
from jaxllm.runner import head
from jaxllm.runner.draft_programs import Draft, DraftPrograms
from jaxllm.runner.inputs import pack, padded
from jaxllm.runner.pending import PendingStep
from jaxllm.runner.programs import Sizes
from jaxllm.runner.runner import mirrored
from jaxllm.runner.sampling import SamplingRunner
from jaxllm.scheduler.sequence import PLACEHOLDER
from jaxllm.scheduler.step import Chunk, Step

# A draft's confidence is the product of its probability and those of the drafts before it. Below
# the first figure, no draft follows it. Beyond a step's free tokens, it must reach the second.
LEAST_CONFIDENCE, WORTH_A_TOKEN = 0.1, 0.5

Call = tuple[Hashable, NDArray[np.int32]]  # of the draft's forward pass: a bucket and its inputs


class DraftingRunner(SamplingRunner):
    programs: DraftPrograms

    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params, draft: Draft
    ) -> None:
        self._draft = draft
        self._following: list[Call] = []  # what the draft has yet to compute of the latest step
        # For each sequence of that step, the row of its hidden states for each of its positions.
        self._latest: dict[Any, tuple[range, int]] = {}
        super().__init__(model, params, sizes, adapters)

    def set_params(self, params: Params) -> None:
        super().set_params(params)
        own = self._draft.all_params(params)
        self._draft_weights = jax.tree.leaves(own)
        self._draft_head_variables = head.variables_of(self._draft.model, own, {})

    def warm_up(self) -> None:
        def run_programs() -> None:
            for bucket in self.programs.planner.buckets:
                inputs = self.programs.inputs([], bucket, self._planned)
                self._call_draft(bucket, pack((inputs, padded([], len(inputs.batch.tokens)))))
            self._predict([])

        super().warm_up()
        self.model.backend.warm_up(run_programs)

    def draw(self, pending: PendingStep, masks: Mapping[int, bytes]) -> None:
        super().draw(pending, masks)
        for call in self._following:
            self._call_draft(*call)

    def _prepare(self, step: Step) -> None:
        super()._prepare(step)
        unread = self._fill_in_drafts(step)
        ends = list(itertools.accumulate(len(chunk.tokens) for chunk in step.chunks))
        step.num_tokens = ends[-1]
        if self._draft.is_mtp:
            self._latest = {
                chunk.sequence: (range(chunk.start, chunk.start + len(chunk.tokens)), first)
                for chunk, first in zip(step.chunks, [0, *ends], strict=False)
            }
            chunks = list(map(_one_ahead, step.chunks))
            self._following = self._calls(chunks, range(step.num_tokens), step.drafted)
            return
        chunks = step.chunks
        if not self._draft.model.RECURRENT_OPS:  # what it wrote in running ahead will do
            chunks = [chunk for index, chunk in enumerate(chunks) if index not in step.drafted]
            chunks += [_last_token(chunk, behind=0) for chunk in unread]
        self._following = self._calls(chunks, range(sum(len(chunk.tokens) for chunk in chunks)))

    def _read_whole(self, step: Step) -> Sequence[int]:
        return range(len(step.chunks)) if self._draft.is_mtp else super()._read_whole(step)

    def _programs_for(self, sizes: Sizes) -> DraftPrograms:
        return DraftPrograms(self.model, self._shapes, sizes, self._adapters, self._draft)

    def _fill_in_drafts(self, step: Step) -> list[Chunk]:
        """Replaces the room that each chunk has for drafts with those that are worth verifying.

        Returns the chunks whose last token the draft has not read.
        """
        chunks, unread = [step.chunks[index] for index in step.drafted], []
        room = {chunk.sequence: len(chunk.tokens) for chunk in chunks}
        confidence = dict.fromkeys(room, 1.0)
        for chunk in chunks:
            del chunk.tokens[1:]
        if self._draft.is_mtp:  # in following the last step, it has read each chunk's first token
            found = [(c, row) for c in chunks if (row := self._row_before(c)) is not None]
            chunks, rows = [chunk for chunk, _ in found], [row for _, row in found]
        else:
            rows = self._run_ahead(chunks, range(len(chunks)))
        free = self.model.backend.policy.free_tokens - sum(len(c.tokens) for c in step.chunks)
        while chunks:
            going_on = []
            for chunk, row, (token, odds) in zip(chunks, rows, self._predict(rows), strict=True):
                own = confidence[chunk.sequence] = confidence[chunk.sequence] * odds
                if free <= 0 and own < WORTH_A_TOKEN:
                    continue
                chunk.tokens.append(min(token, self.model.config.vocab_size - 1))
                free -= 1
                is_confident = own >= (LEAST_CONFIDENCE if free > 0 else WORTH_A_TOKEN)
                if is_confident and len(chunk.tokens) < room[chunk.sequence]:
                    going_on.append((chunk, row))
                else:
                    unread.append(chunk)
            chunks = [chunk for chunk, _ in going_on]
            rows = self._run_ahead(chunks, [row for _, row in going_on])
        return unread

    def _row_before(self, chunk: Chunk) -> int | None:
        """The draft's hidden state at the position before a chunk, if the last step left it."""
        positions, first = self._latest.get(chunk.sequence, (range(0), 0))
        return first + positions.index(chunk.start - 1) if chunk.start - 1 in positions else None

    def _run_ahead(self, chunks: list[Chunk], rows: Sequence[int]) -> list[int]:
        """Has the draft read each chunk's last token, and returns the rows of its hidden states."""
        parts = [_last_token(chunk, behind=self._draft.is_mtp) for chunk in chunks]
        for call in self._calls(parts, [~row for row in rows]):
            self._call_draft(*call)
        return list(range(len(chunks)))

    def _calls(
        self, chunks: list[Chunk], sources: Sequence[int], whole: Sequence[int] = ()
    ) -> list[Call]:
        calls, first = [], 0
        for bucket, inputs, _ in self._passes(chunks, len(sources), whole) if chunks else ():
            own = sources[first : (first := first + inputs.batch.num_tokens)]
            calls.append((bucket, pack((inputs, padded(own, len(inputs.batch.tokens))))))
        return calls

    def _predict(self, rows: Sequence[int]) -> list[tuple[int, float]]:
        """Waits for the draft's likeliest token after each of these rows, and its probability."""
        chosen = np.append(padded(rows, self.programs.draft_rows), np.int32(len(rows)))
        tokens, bits = np.asarray(self._call_draft_head(chosen))[:, : len(rows)]
        return list(zip(tokens.tolist(), np.exp(bits.view(np.float32)).tolist(), strict=True))

    @mirrored
    def _call_draft(self, bucket: Hashable, packed: NDArray[np.int32]) -> None:
        self.state = self.compiled["draft_forward", bucket](self._draft_weights, self.state, packed)

    @mirrored
    def _call_draft_head(self, rows: NDArray[np.int32]) -> jax.Array:
        variables, hidden = self._draft_head_variables, self.state.draft_hidden
        return cast(jax.Array, self.compiled["draft_head", 0](variables, hidden, rows))


def _one_ahead(chunk: Chunk) -> Chunk:
    """The chunk with each token's successor. The device has them all, unless the prompt goes on."""
    count = len(chunk.tokens)
    last = PLACEHOLDER if chunk.samples else chunk.sequence.tokens[chunk.start + count]
    return structs.replace(chunk, tokens=[*[PLACEHOLDER] * (count - 1), last])


def _last_token(chunk: Chunk, behind: int) -> Chunk:
    """The chunk's last token, as a chunk that is computed `behind` places before its own.

    A recurrent state goes into the slot of the draft that comes next, because the sequence's own
    must still have the state before the chunk when the draft follows the step.
    """
    start = chunk.start + len(chunk.tokens) - 1 - behind
    slots = {(group, end - 1): slot for (group, end), slot in (chunk.checkpoints or {}).items()}
    return structs.replace(chunk, tokens=chunk.tokens[-1:], start=start, checkpoints=slots)
