"""The runner of a model that embeds or classifies. Its head is the pooler."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.layers.pooler import PooledRows
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.planning import fit
from jaxllm.runner import head
from jaxllm.runner.compiling import Program
from jaxllm.runner.inputs import ForwardInputs, pack, padded
from jaxllm.runner.pending import PendingStep, Results
from jaxllm.runner.programs import Key, Programs, Sizes
from jaxllm.runner.runner import Runner, mirrored
from jaxllm.scheduler.step import Chunk, Step


class PoolingPrograms(Programs):
    """The pooler may read every hidden state of a step, so it is compiled by token bucket."""

    @functools.cached_property
    def pooled_rows(self) -> dict[int, int]:
        """The most sequences that a step can have, by its bucket."""
        buckets = self._model.backend.buckets(self._sizes.max_num_batched_tokens)
        return {tokens: min(tokens, self._sizes.max_num_seqs) for tokens in buckets}

    def inputs(self, chunks: list[Chunk], *others: Any, **named: Any) -> ForwardInputs:
        inputs = super().inputs(chunks, *others, **named)
        seconds = padded([chunk.sequence.second_text for chunk in chunks], len(inputs.rows))
        return inputs._replace(batch=replace(inputs.batch, second_texts=seconds))

    def head_programs(self) -> dict[Key, Program]:
        return {("pool", tokens): self.pool(tokens) for tokens in self.pooled_rows}

    def pool(self, tokens: int) -> Program:
        """(weights, the hidden states, PooledRows as one array) -> a result for each chunk."""

        def pool(variables: Params, hidden: jax.Array, table: jax.Array) -> Any:
            rows = PooledRows(*table)
            live = (rows.lengths > 0).sum(dtype=np.int32)
            return self._model.apply(variables, hidden[:tokens], rows, live, method="pool")

        table = np.zeros((len(PooledRows._fields), self.pooled_rows[tokens]), np.int32)
        return self._program(pool, (_pooler(self._variables["params"]), self.state.hidden, table))


@dataclass(slots=True)
class PendingPooling(PendingStep):
    def read(self) -> Results:
        assert self.outputs
        chunks, vectors = self.step.chunks, np.asarray(self.outputs[0][0])
        # A chunk in the middle of a prompt has a result too, which shows only whether it is NaN.
        is_finite = np.isfinite(vectors[: len(chunks)]).all(axis=1)
        failed = [chunks[index].sequence for index in np.flatnonzero(~is_finite)]
        pooled = [(c.sequence, vectors[i].copy()) for i, c in enumerate(chunks) if c.samples]
        return Results(failed, [], [], [], set(), pooled)


class PoolingRunner(Runner):
    programs: PoolingPrograms

    def set_params(self, params: Params) -> None:
        super().set_params(params)
        self._pooler = _pooler(params)

    def launch(self, step: Step) -> PendingStep:
        self._prepare(step)
        passes = self._passes(step.chunks, step.num_tokens, self._read_whole(step))
        return PendingPooling(step, [(self._forward(p.bucket, p.inputs), p.chunks) for p in passes])

    def draw(self, pending: PendingStep, masks: Mapping[int, bytes]) -> None:
        chunks, buckets = pending.step.chunks, self.programs.pooled_rows
        tokens = fit(list(buckets), pending.step.num_tokens)
        counts = padded([len(chunk.tokens) for chunk in chunks], buckets[tokens])
        skipped = padded([chunk.sequence.num_unpooled for chunk in chunks], len(counts))
        output = self._pool(tokens, np.stack([counts.cumsum(dtype=np.int32), counts, skipped]))
        output.copy_to_host_async()
        pending.outputs = [(output, len(chunks))]

    def _programs_for(self, sizes: Sizes) -> Programs:
        return PoolingPrograms(self.model, self._shapes, sizes, self._adapters)

    def _run_heads_once(self) -> None:
        for tokens, seqs in self.programs.pooled_rows.items():
            self._pool(tokens, np.zeros((len(PooledRows._fields), seqs), np.int32))

    def _forward(self, bucket: Hashable, inputs: ForwardInputs) -> jax.Array:
        unused = np.zeros((len(inputs.rows) + 1, len(head.FIELDS)), np.int32)  # the sampler's
        return self._call_forward(bucket, pack((inputs, unused)))

    @mirrored
    def _pool(self, tokens: int, table: NDArray[np.int32]) -> jax.Array:
        output = self.compiled["pool", tokens](self._pooler, self.state.hidden, table)
        return cast(jax.Array, output)


def programs_type(model: Decoder) -> type[Programs]:
    return PoolingPrograms if model.config.pooling else Programs


def _pooler(params: Params) -> Params:
    return {"params": {name: own for name, own in params.items() if name == "pooler"}}
