"""The runner of a model that generates text. Its head is the sampler, in `head.py`."""

from collections.abc import Hashable, Mapping
from typing import Any, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.distributed.mesh import on_each
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.planning import fit
from jaxllm.ops.policy import HeadName
from jaxllm.runner import head
from jaxllm.runner.inputs import ForwardInputs, forward_inputs, pack, padded
from jaxllm.runner.pending import PendingStep
from jaxllm.runner.predictions import predictions_of
from jaxllm.runner.programs import Sizes
from jaxllm.runner.runner import Runner, mirrored
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.step import Chunk, Step

NO_RECORDS = np.zeros(0, head.RECORD)


class SamplingRunner(Runner):
    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params | None = None
    ) -> None:
        super().__init__(model, params, sizes, adapters)
        # For each of head.HEADS, the cheapest head that is compiled and can do its work.
        self._serving_heads = [
            next(name for name in head.HEADS[index:] if name in self.programs.heads)
            for index in range(len(head.HEADS))
        ]
        # For each row of the device's tables: its record, and the index of its least head.
        self._records = np.zeros(sizes.max_num_seqs + 1, head.RECORD)
        self._records[-1] = head.record(sizes.max_num_seqs, Sampler())
        self._records[-1]["live"] = 0
        self._least_heads = np.zeros(sizes.max_num_seqs + 1, np.int8)
        self._adapter_ids = np.full(sizes.max_num_seqs, -1, np.int32)

    def set_adapters(self, adapters: Params) -> None:
        super().set_adapters(adapters)
        self._head_variables = head.variables_of(self.model, self._params, adapters)

    def launch(self, step: Step) -> PendingStep:
        self._prepare(step)
        passes = list(self._passes(step.chunks, step.num_tokens, self._read_whole(step)))
        whole = passes[0].inputs
        if len(passes) > 1:
            whole = forward_inputs(
                step.chunks,
                layout=self.sizes.layout,
                tokens=step.num_tokens,
                seqs=len(step.chunks),
                planned=self._planned,
            )
        sequences, positions, records, drafts, covers = predictions_of(step, whole, self._records)
        pending = PendingStep(
            step=step,
            sequences=sequences,
            positions=positions,
            finite=[(self._forward(p.bucket, p.inputs, records), p.chunks) for p in passes],
            records=records,
            is_sent=len(records) <= len(passes[-1].inputs.rows),
            is_awaited=bool(step.drafted or records["is_beam"].any()),
            drafts=drafts,
            reads_flags=not covers,
        )
        for flags, _ in pending.finite if pending.reads_flags else ():
            flags.copy_to_host_async()
        return pending

    def draw(self, pending: PendingStep, masks: Mapping[int, bytes]) -> None:
        records = pending.records
        size = self.programs.heads[self._head_for(records)][-1]
        pending.outputs = []
        for first in range(0, len(records), size):
            piece = records[first : first + size]
            own = {row - first: masks[row] for row in masks if first <= row < first + size}
            name, is_sent = self._head_for(piece), pending.is_sent and len(records) <= size
            rows = fit(self.programs.heads[name], len(piece))
            pending.outputs.append((self._head(name, piece, rows, own, is_sent), len(piece)))

    def _run_heads_once(self) -> None:
        for name, buckets in self.programs.heads.items():
            for rows in buckets:
                self._head(name, self._records[:0], rows, {}, is_sent=True)

    def _start(self) -> None:
        super()._start()
        programs = self.programs
        with self._on_device():
            # These stay on the device, so that a step with no grammar sends no masks.
            masks = {
                rows: np.full((rows, programs.mask_words), -1, np.int32)
                for rows in set().union(*programs.heads.values())
            }
            self._allow_all = on_each(self.model.mesh, lambda: jax.device_put(masks))

    def _fill_row(self, chunk: Chunk) -> None:
        super()._fill_row(chunk)
        sequence, state = chunk.sequence, self.state
        row, logits_params = sequence.row, sequence.sampler.logits_params
        self._records[row] = head.record(sequence.row, sequence.sampler)
        self._least_heads[row] = head.HEADS.index(head.least_head(sequence.sampler))
        self._adapter_ids[row] = sequence.adapter
        if logits_params and logits_params.adjusts:
            history = padded(sequence.tokens[: chunk.start], state.history.shape[1])
            self._set_logits_params(row, history, *head.edits(logits_params))

    @mirrored
    def _set_logits_params(self, row: int, *rows: NDArray[Any]) -> None:
        tables = self.state.history, *self.state.edits
        history, *edits = self.compiled["set_logits_params", 0](tables, np.int32(row), rows)
        self.state = self.state._replace(history=history, edits=head.Edits(*edits))

    def _forward(
        self, bucket: Hashable, inputs: ForwardInputs, records: NDArray[Any] = NO_RECORDS
    ) -> jax.Array:
        seqs = len(inputs.rows)
        table = self._table(records[:seqs], seqs + 1)
        return self._call_forward(bucket, pack((inputs, table)))

    def _head_for(self, records: NDArray[Any]) -> HeadName:
        return self._serving_heads[int(self._least_heads[records["row"]].max(initial=0))]

    def _table(self, records: NDArray[Any], rows: int) -> NDArray[np.int32]:
        """The records as the device takes them, followed by padding."""
        table = np.empty((rows, len(head.FIELDS)), np.int32)
        table[: len(records)] = records.view(np.int32).reshape(-1, len(head.FIELDS))
        table[len(records) :] = self._records[-1:].view(np.int32)
        return table

    def _head(
        self, name: str, records: NDArray[Any], rows: int, masks: Mapping[int, bytes], is_sent: bool
    ) -> jax.Array:
        """`is_sent` says that the records went to the device with the forward pass's inputs."""
        allowed = adapters = None
        if masks:
            allowed = np.full((rows, self.programs.mask_words), -1, np.int32)
            for row, mask in masks.items():
                allowed[row] = np.frombuffer(mask, np.int32, allowed.shape[1])
        if self._head_variables["adapters"]:
            adapters = np.full(rows, -1, np.int32)
            adapters[: len(records)] = self._adapter_ids[records["row"]]
        table = None if is_sent else self._table(records, len(self.state.records))
        output = self._call_head(name, rows, table, allowed, adapters)
        output.copy_to_host_async()
        return output

    @mirrored
    def _call_head(
        self, name: str, rows: int, table: Any, allowed: Any, adapters: Any
    ) -> jax.Array:
        state = self.state
        table = state.records if table is None else table
        allowed = self._allow_all[rows] if allowed is None else allowed
        history, output = self.compiled[name, rows](
            self._head_variables, state.hidden, state.history, state.edits, table, allowed, adapters
        )
        self.state = state._replace(history=history)
        return cast(jax.Array, output)
