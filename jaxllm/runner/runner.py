"""Gives steps to the device, without waiting for them. It owns the cache, and alone donates it.

All programs are compiled ahead of time, so a step compiles only if it makes the pool grow. On
several hosts, each has a runner: rank 0's broadcasts what it runs, and the others execute the same.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.distributed.mesh import on_each
from jaxllm.errors import EngineError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.planning import fit
from jaxllm.ops.policy import HeadName
from jaxllm.runner import head
from jaxllm.runner.compile_cache import persistent_compile_cache
from jaxllm.runner.inputs import ForwardInputs, cut_chunks, forward_inputs, pack, padded
from jaxllm.runner.mover import BlockMover
from jaxllm.runner.pending import FiniteFlags, PendingStep
from jaxllm.runner.programs import DeviceState, Key, Programs, Sizes
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.step import Chunk, Move, Moves, Step

MIRRORED: dict[str, Callable[..., Any]] = {}

Method = TypeVar("Method", bound=Callable[..., Any])


def mirrored(method: Method) -> Method:
    """For a method that runs a program. Its arguments must be arrays or numbers on the host."""

    @functools.wraps(method)
    def run(self: "Runner", *arguments: Any) -> Any:
        if self.broadcast:
            self.broadcast(method.__name__, arguments)
        return method(self, *arguments)

    MIRRORED[method.__name__] = method
    return cast(Method, run)


class Runner:
    state: DeviceState
    broadcast: Callable[[str, Any], None] | None = None  # to the hosts that this one leads

    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params | None = None
    ) -> None:
        """`adapters` are stacked, and on a mesh they are ShardedWeights.

        The shapes of `params` will do, if `set_params` is called before any program runs.
        """
        self.sizes = sizes
        self.model = model
        self._adapters = adapters or {}
        self.set_params(params)
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
        self.compiled: dict[Key, Any] = {}
        self._known: dict[Any, Any] = {}  # every program so far, by its key and arguments' shapes
        first_blocks = sizes.first_blocks or sizes.num_blocks
        self._pool_sizers = list(map(model.backend.memory.pool_sizer, first_blocks))
        # The pool is allocated last, because XLA needs the GPU's memory to tune its matmuls.
        self._compile_for(first_blocks)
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
        self._adapter_ids = np.full(sizes.max_num_seqs + 1, -1, np.int32)
        self._planned = np.zeros(sizes.max_num_seqs, np.int32)
        self._start()
        self._movers = [
            BlockMover(self.compiled, self.state.cache, pool, swapped, model.mesh)
            for pool, swapped in enumerate(sizes.num_swap_blocks or [0] * len(first_blocks))
        ]

    def warm_up(self) -> None:
        """Runs every forward pass and every head once, if that spares the first requests time."""

        def run_programs() -> None:
            for bucket in self.programs.planner.buckets:
                self._forward([], bucket)
            for name, buckets in self.programs.heads.items():
                for rows in buckets:
                    self._run_head(name, self._records[:0], rows, {})
            jax.block_until_ready(self.state)

        self.model.backend.warm_up(run_programs)

    def set_params(self, params: Params) -> None:
        """They must be prepared, and like the ones that the programs were compiled for."""
        self._weights = jax.tree.leaves({"params": params, "adapters": self._adapters})
        self._head_variables = head.variables_of(self.model, params, self._adapters)

    def restart(self) -> None:
        """Starts again with an empty cache, since a step that fails may consume the old one."""
        if self.broadcast:
            raise EngineError("a step failed, and the hosts may no longer be in step")
        for array in jax.tree.leaves(self.state):
            with contextlib.suppress(RuntimeError):
                array.delete()
        self._start()
        self.warm_up()

    def move_blocks(self, step: Step) -> None:
        if step.extents != self._held_blocks:
            pairs = zip(self._pool_sizers, step.extents, strict=True)
            self._resize_pools(tuple(size_for(extent) for size_for, extent in pairs))
        for pool, moves in enumerate(step.moves):
            if any(moves):
                self._move(pool, *moves)

    def execute(self, method: str, arguments: list[Any]) -> None:
        """Runs a call that the leading runner has broadcast."""
        MIRRORED[method](self, *arguments)

    @mirrored
    def _move(self, pool: int, *moves: list[Move]) -> None:
        cache = self._movers[pool].move(self.state.cache, Moves(*moves))
        self.state = self.state._replace(cache=cache)

    def launch(self, step: Step) -> PendingStep:
        """Launches the forward pass. The blocks must have been moved."""
        for chunk in step.new_rows:
            self._fill_row(chunk)
        chunks = step.chunks
        inputs, finite = self._forward_step(step)

        # For each row of the head: its chunk, the position that it predicts, and any given token.
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        owners = np.arange(len(chunks))
        if len(sequences) < len(chunks):
            owners = owners[[chunk.samples for chunk in chunks]]
        places = np.searchsorted(owners, step.drafted).tolist() if step.drafted else []
        positions = inputs.batch.context_lens[owners].tolist()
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
        records = self._records.take(inputs.rows[owners])
        shifts = inputs.batch.query_starts[1:] - inputs.batch.context_lens
        records["position"] = positions
        records["index"] = records["position"] - 1 + shifts[owners]
        records["given"][: len(given)] = given
        drafts: dict[int, int] = {}
        for index, at in zip(step.drafted, places, strict=True):
            drafts.update(enumerate(chunks[index].tokens[1:], len(given) + at + len(drafts)))
        is_awaited = bool(drafts or records["is_beam"].any())
        return PendingStep(
            step=step,
            sequences=sequences,
            positions=positions,
            finite=finite,
            records=records,
            is_awaited=is_awaited,
            drafts=drafts,
        )

    def draw(self, pending: PendingStep, masks: Mapping[int, bytes]) -> None:
        """Launches the heads of the latest step. `masks` has those of the rows with a grammar."""
        records = pending.records
        size = self.programs.heads[self._head_for(records)][-1]
        pending.outputs = []
        for first in range(0, len(records), size):
            piece = records[first : first + size]
            own = {row - first: masks[row] for row in masks if first <= row < first + size}
            pending.outputs.append((self._head(piece, own), len(piece)))

    def _on_device(self) -> Any:
        return jax.default_device(jax.local_devices(backend=self.model.backend.platform)[0])

    def _compile_for(self, num_blocks: tuple[int, ...]) -> None:
        """Makes `compiled` hold the programs for pools of these sizes.

        No table is longer than a pool that has yet to grow, so the tables start small too.
        """
        context = self.sizes.max_model_len
        if num_blocks[0] < self.sizes.num_blocks[0]:
            context = min(context, num_blocks[0] * self.sizes.block_size)
        sizes = replace(self.sizes, num_blocks=num_blocks, max_model_len=context)
        programs = Programs(self.model, self._shapes, sizes, self._adapters)
        wanted = {
            (key, *(np.shape(x) for x in jax.tree.leaves(program.arguments))): program
            for key, program in programs.all().items()
        }
        missing = {name: program for name, program in wanted.items() if name not in self._known}
        self._known |= programs.compile(missing) if missing else {}
        self.programs, self._held_blocks = programs, num_blocks
        self.compiled.clear()
        self.compiled |= {name[0]: self._known[name] for name in wanted}

    def _resize_pools(self, num_blocks: tuple[int, ...]) -> None:
        if num_blocks == self._held_blocks:
            return
        # Pools shrink only while no row is in use. The rows' old blocks may then be gone.
        if any(map(int.__lt__, num_blocks, self._held_blocks)):
            empty = jax.tree.map(lambda _: np.zeros((0, 0), np.int32), self.state.tables)
            self.state = self.state._replace(tables=empty)
        with persistent_compile_cache(), self._on_device():
            self._compile_for(num_blocks)
            self.state = jax.tree.map(_resized, self.state, self.programs.state)

    def _start(self) -> None:
        with self._on_device():
            programs = self.programs
            self.state = programs.new_state()
            # These stay on the device, so that a step with no grammar sends no masks.
            masks = {
                rows: np.full((rows, programs.mask_words), -1, np.int32)
                for rows in set().union(*programs.heads.values())
            }
            self._allow_all = on_each(self.model.mesh, lambda: jax.device_put(masks))

    def _fill_row(self, chunk: Chunk) -> None:
        """Fills in a sequence's new row with what no step of its own will write there."""
        sequence, state = chunk.sequence, self.state
        row, logits_params = sequence.row, sequence.sampler.logits_params
        self._records[row] = head.record(sequence.row, sequence.sampler)
        self._least_heads[row] = head.HEADS.index(head.least_head(sequence.sampler))
        self._planned[row], self._adapter_ids[row] = sequence.planned, sequence.adapter
        if chunk.start:
            pairs = zip(chunk.tables, state.tables, strict=False)  # recurrent groups have none
            self._set_table(row, *(padded(own, table.shape[1]) for own, table in pairs))
        if logits_params and logits_params.adjusts:
            history = padded(sequence.tokens[: chunk.start], state.history.shape[1])
            self._set_logits_params(row, history, *head.edits(logits_params))

    @mirrored
    def _set_table(self, row: int, *blocks: NDArray[np.int32]) -> None:
        tables = self.compiled["set_table", 0](self.state.tables, np.int32(row), blocks)
        self.state = self.state._replace(tables=tables)

    @mirrored
    def _set_logits_params(self, row: int, *rows: NDArray[Any]) -> None:
        tables = self.state.history, *self.state.edits
        history, *edits = self.compiled["set_logits_params", 0](tables, np.int32(row), rows)
        self.state = self.state._replace(history=history, edits=head.Edits(*edits))

    def _forward_step(self, step: Step) -> tuple[ForwardInputs, FiniteFlags]:
        """Launches the step's passes. Also returns the layout of the whole step."""
        passes = self.programs.planner.split(step.chunks, step.num_tokens)
        whole = step.drafted + [index for index, _ in step.scored]
        finite: FiniteFlags = []
        offset = 0
        parts = cut_chunks(step.chunks, passes)
        for (bucket, num_tokens), (first, chunks) in zip(passes, parts, strict=True):
            indices = range(first, first + len(chunks))
            own_whole = [index - first for index in whole if index in indices]
            inputs, flags = self._forward(chunks, bucket, offset, own_whole)
            finite.append((flags, indices))
            offset += num_tokens
        if len(passes) > 1:
            inputs = forward_inputs(
                step.chunks,
                layout=self.sizes.layout,
                tokens=step.num_tokens,
                seqs=len(step.chunks),
                planned=self._planned,
            )
        return inputs, finite

    def _forward(
        self, chunks: list[Chunk], bucket: Hashable, offset: int = 0, whole: Sequence[int] = ()
    ) -> tuple[ForwardInputs, jax.Array]:
        inputs = self.programs.inputs(chunks, bucket, self._planned, offset, whole)
        finite = self._call_forward(bucket, pack(inputs))
        finite.copy_to_host_async()
        return inputs, finite

    @mirrored
    def _call_forward(self, bucket: Hashable, packed: NDArray[np.int32]) -> jax.Array:
        self.state, finite = self.compiled["forward", bucket](self._weights, self.state, packed)
        return cast(jax.Array, finite)

    def _head_for(self, records: NDArray[Any]) -> HeadName:
        return self._serving_heads[int(self._least_heads[records["row"]].max(initial=0))]

    def _head(self, records: NDArray[Any], masks: Mapping[int, bytes]) -> jax.Array:
        name = self._head_for(records)
        return self._run_head(name, records, fit(self.programs.heads[name], len(records)), masks)

    def _run_head(
        self, name: str, records: NDArray[Any], rows: int, masks: Mapping[int, bytes]
    ) -> jax.Array:
        allowed = None
        if masks:
            allowed = np.full((rows, self.programs.mask_words), -1, np.int32)
            for row, mask in masks.items():
                allowed[row] = np.frombuffer(mask, np.int32, allowed.shape[1])
        table = np.empty((rows, len(head.FIELDS)), np.int32)
        table[: len(records)] = records.view(np.int32).reshape(-1, len(head.FIELDS))
        table[len(records) :] = self._records[-1:].view(np.int32)
        adapters = None
        if self._head_variables["adapters"]:
            adapters = self._adapter_ids[table[:, head.FIELDS.index("row")]]
        output = self._call_head(name, table, allowed, adapters)
        output.copy_to_host_async()
        return output

    @mirrored
    def _call_head(self, name: str, table: NDArray[Any], allowed: Any, adapters: Any) -> jax.Array:
        state = self.state
        allowed = self._allow_all[len(table)] if allowed is None else allowed
        history, output = self.compiled[name, len(table)](
            self._head_variables, state.hidden, state.history, state.edits, table, allowed, adapters
        )
        self.state = state._replace(history=history)
        return cast(jax.Array, output)


def _resized(array: jax.Array, like: Any) -> jax.Array:
    """Cuts or pads an array. It goes by way of the host, which needs no compiled program."""
    if array.shape == like.shape:
        return array
    common = tuple(slice(min(sizes)) for sizes in zip(array.shape, like.shape, strict=True))
    resized = np.zeros(like.shape, like.dtype)
    resized[common] = np.asarray(array)[common]
    placed: jax.Array = jax.device_put(resized)
    return placed
