"""What the head has to predict in a step: one row for each token that is scored or drawn."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm.runner.inputs import ForwardInputs
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Step


class Predictions(NamedTuple):
    sequences: list[Sequence]  # of each row: first those that score prompts, then those that draw
    positions: list[int]  # of the token that each row predicts
    records: NDArray[Any]  # of the rows, as `head.RECORD`
    drafts: dict[int, int]  # by row, the draft token that it must draw for the next row to count
    covers_chunks: bool  # whether each chunk's last token has a row


def predictions_of(step: Step, inputs: ForwardInputs, by_row: NDArray[Any]) -> Predictions:
    """`inputs` lay out the whole step. `by_row` has the record of each sequence's row."""
    chunks, batch = step.chunks, inputs.batch
    sequences = [chunk.sequence for chunk in chunks if chunk.samples]
    owners = np.arange(len(chunks))  # each prediction's chunk
    if not (covers_chunks := len(sequences) == len(chunks)):
        owners = owners[[chunk.samples for chunk in chunks]]
    places = np.searchsorted(owners, step.drafted).tolist() if step.drafted else []
    positions = batch.context_lens[owners].tolist()
    for index, at in zip(reversed(step.drafted), reversed(places), strict=True):
        count = len(chunks[index].tokens) - 1
        sequences[at:at] = [chunks[index].sequence] * count
        owners = np.insert(owners, at, [index] * count)
        positions[at:at] = range(positions[at] - count, positions[at])
    given: list[int] = []
    for index, scored in reversed(step.scored):
        sequences[:0] = [chunks[index].sequence] * len(scored)
        owners = np.append(np.full(len(scored), index), owners)
        positions[:0] = range(scored.start + 1, scored.stop + 1)
        given[:0] = chunks[index].sequence.tokens[scored.start + 1 : scored.stop + 1]
    records = by_row.take(inputs.rows[owners])
    shifts = batch.query_starts[1:] - batch.context_lens
    records["position"] = positions
    records["index"] = records["position"] - 1 + shifts[owners]
    records["given"][: len(given)] = given
    drafts: dict[int, int] = {}
    for index, at in zip(step.drafted, places, strict=True):
        drafts.update(enumerate(chunks[index].tokens[1:], len(given) + at + len(drafts)))
    return Predictions(sequences, positions, records, drafts, covers_chunks)
