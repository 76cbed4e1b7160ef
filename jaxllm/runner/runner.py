"""Gives steps to the device, without waiting for them. It owns the cache, and alone donates it.

All programs are compiled ahead of time, so a step cannot compile. On several hosts, each has a
runner, and what rank 0's does to its devices the others do to theirs.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm import host
from jaxllm.distributed.mesh import on_each
from jaxllm.errors import EngineError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.progress import progress
from jaxllm.runner import head
from jaxllm.runner.inputs import ForwardInputs, forward_inputs, pack, padded
from jaxllm.runner.mover import BlockMover
from jaxllm.runner.passes import Room
from jaxllm.runner.pending import PendingStep, Sound
from jaxllm.runner.programs import Key, Program, Programs, Sizes, State, fit
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.step import Chunk, Move, Step

COMPILE_THREADS = 4  # each holds a whole program in memory
MIRRORED: dict[str, Callable[..., Any]] = {}

Method = TypeVar("Method", bound=Callable[..., Any])


def mirrored(method: Method) -> Method:
    """For a method that runs a program. Its arguments must be arrays or numbers on the host."""

    @functools.wraps(method)
    def run(self: "Runner", *arguments: Any) -> Any:
        if self.tell:
            self.tell(method.__name__, arguments)
        return method(self, *arguments)

    MIRRORED[method.__name__] = method
    return cast(Method, run)


class Runner:
    state: State
    tell: Callable[[str, Any], None] | None = None  # other hosts, if this one leads any

    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params | None = None
    ) -> None:
        """`adapters` are stacked, and on a mesh they are ShardedWeights.

        On a backend that does not warm up, the shapes of `params` will do until `set_params`.
        """
        self.sizes = sizes
        self.model = model
        self._adapters = adapters or {}
        self.set_params(params)
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
        self.compiled: dict[Key, Any] = {}
        self._known: dict[Any, Any] = {}  # every program so far, by its key and arguments' shapes
        # The pool is allocated last, because XLA needs the GPU's memory to tune matrix products.
        self.compile()
        # For each row of the device's tables, its record and whether it needs the detailed head.
        self._records = np.zeros(sizes.max_num_seqs + 1, head.RECORD)
        self._records[-1] = head.record(sizes.max_num_seqs, Sampler())
        self._records[-1]["live"] = 0
        self._detailed = np.zeros(sizes.max_num_seqs + 1, bool)
        self._plain_adjusts = model.backend.traits.cheap_branches
        self._adapter_ids = np.full(sizes.max_num_seqs + 1, -1, np.int32)
        self._planned = np.zeros(sizes.max_num_seqs, np.int32)
        self._start()
        self._mover = BlockMover(self.compiled, self.state.cache, sizes.num_swap_blocks, model.mesh)

    def held_sizes(self) -> Sizes:
        """Those of the device's arrays."""
        return self.sizes

    def on_device(self) -> Any:
        return jax.default_device(jax.local_devices(backend=self.model.backend.platform)[0])

    def compile(self) -> None:
        """Makes `compiled` hold the programs for `held_sizes`."""
        programs = Programs(self.model, self._shapes, self.held_sizes(), self._adapters)
        wanted = {
            (key, *(np.shape(x) for x in jax.tree.leaves(program.arguments))): program
            for key, program in programs.all().items()
        }
        missing = {name: program for name, program in wanted.items() if name not in self._known}
        self._known |= _compile(missing, self.model.backend.platform) if missing else {}
        self.programs = programs
        self.compiled.clear()
        self.compiled |= {name[0]: self._known[name] for name in wanted}

    def set_params(self, params: Params) -> None:
        """They must be prepared, and like the ones that the programs were compiled for."""
        self._weights = jax.tree.leaves({"params": params, "adapters": self._adapters})
        self._head_variables = head.variables_of(self.model, params, self._adapters)

    def restart(self) -> None:
        """Starts again with an empty cache, since a step that fails may consume the old one."""
        if self.tell:
            raise EngineError("a step failed, and the hosts may no longer be in step")
        for array in jax.tree.leaves(self.state):
            with contextlib.suppress(RuntimeError):
                array.delete()
        self._start()

    def move_blocks(self, step: Step) -> None:
        if step.swap_outs or step.copies or step.swap_ins:
            self._move(step.swap_outs, step.copies, step.swap_ins)

    def obey(self, method: str, arguments: list[Any]) -> None:
        """Does what the leading runner tells."""
        MIRRORED[method](self, *arguments)

    @mirrored
    def _move(self, outs: list[Move], copies: list[Move], ins: list[Move]) -> None:
        cache = self._mover.move(self.state.cache, Step(outs, copies, ins))
        self.state = self.state._replace(cache=cache)

    def launch(self, step: Step) -> PendingStep:
        """Launches the forward pass. The blocks must have been moved."""
        for chunk in step.seated:
            self._seat(chunk)
        chunks = step.chunks
        inputs, sound = self._forward_step(step)

        # For each row of the head: its chunk, the position that it predicts, and any given token.
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        owners = np.arange(len(sequences))  # only the last chunk can stop short
        positions = inputs.batch.context_lens[owners].tolist()
        for index in reversed(step.drafted):
            count = len(chunks[index].tokens) - 1
            sequences[index:index] = [chunks[index].sequence] * count
            owners = np.insert(owners, index, [index] * count)
            positions[index:index] = range(positions[index] - count, positions[index])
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
        guesses: dict[int, int] = {}
        for index in step.drafted:
            guesses.update(enumerate(chunks[index].tokens[1:], len(given) + index + len(guesses)))
        is_awaited = bool(guesses or records["is_beam"].any())
        return PendingStep(step, sequences, positions, sound, records, is_awaited, guesses)

    def draw(self, flight: PendingStep, masks: Mapping[int, bytes]) -> None:
        """Launches the heads of the latest step. `masks` has those of the rows with a grammar."""
        records, size = flight.records, self.programs.row_buckets[-1]
        if self._detailed[records["row"]].any():
            size = self.programs.detailed_buckets[-1]
        flight.pieces = []
        for first in range(0, len(records), size):
            piece = records[first : first + size]
            own = {row - first: masks[row] for row in masks if first <= row < first + size}
            flight.pieces.append((self._head(piece, own), len(piece)))

    def _start(self) -> None:
        with self.on_device():
            programs = self.programs
            self.state = programs.new_state()
            # These stay on the device, so that a step with no grammar sends no masks.
            masks = {
                rows: np.full((rows, programs.mask_words), -1, np.int32)
                for rows in {*programs.row_buckets, *programs.detailed_buckets}
            }
            self._allow_all = on_each(self.model.mesh, lambda: jax.device_put(masks))
        if self.model.backend.traits.warms_up:
            self._warm_up()

    def _warm_up(self) -> None:
        """Runs every forward pass and every head once."""
        for name, size in self.compiled:
            if name == "forward":
                self._forward([], size)
            elif name in ("greedy", "plain", "detailed") and isinstance(size, int):
                self._run_head(name, self._records[:0], size, {})
        jax.block_until_ready(self.state)

    def _seat(self, chunk: Chunk) -> None:
        """Fills in a sequence's new row with what no step of its own will write there."""
        sequence, state = chunk.sequence, self.state
        row, detail = sequence.row, sequence.sampler.detail
        self._records[row] = head.record(sequence.row, sequence.sampler)
        self._detailed[row] = detail is not None and (detail.reports or not self._plain_adjusts)
        self._planned[row], self._adapter_ids[row] = sequence.planned, sequence.adapter
        if chunk.start:
            self._set_table(row, padded(chunk.blocks, state.tables.shape[1]))
        if detail and detail.adjusts:
            history = padded(sequence.tokens[: chunk.start], state.history.shape[1])
            self._set_details(row, history, *head.edits(detail))

    @mirrored
    def _set_table(self, row: int, blocks: NDArray[np.int32]) -> None:
        tables = self.compiled["set_table", 0](self.state.tables, np.int32(row), blocks)
        self.state = self.state._replace(tables=tables)

    @mirrored
    def _set_details(self, row: int, *rows: NDArray[Any]) -> None:
        tables = self.state.history, *self.state.edits
        history, *edits = self.compiled["set_details", 0](tables, np.int32(row), rows)
        self.state = self.state._replace(history=history, edits=head.Edits(*edits))

    def _forward_step(self, step: Step) -> tuple[ForwardInputs, Sound]:
        """Also gives the layout of the whole step."""
        chunks, passes = step.chunks, self.programs.passes
        if passes is None:
            bucket = fit(self.programs.token_buckets, step.num_tokens)
            whole = step.drafted + [index for index, _ in step.scored]
            inputs, flags = self._forward(chunks, bucket, whole=whole)
            return inputs, [(flags, range(len(chunks)))]
        sound: Sound = []
        offset = 0
        for room, parts, owners in passes.split(chunks):
            inputs, flags = self._forward(parts, room, offset)
            sound.append((flags, owners))
            offset += int(inputs.batch.num_tokens)
        size = self.sizes.block_size
        return forward_inputs(chunks, size, offset, len(chunks), self._planned), sound

    def _forward(
        self, chunks: list[Chunk], bucket: int | Room, offset: int = 0, whole: Sequence[int] = ()
    ) -> tuple[ForwardInputs, jax.Array]:
        inputs = self.programs.inputs(chunks, bucket, self._planned, offset, whole)
        sound = self._call_forward(bucket, pack(inputs))
        sound.copy_to_host_async()
        return inputs, sound

    @mirrored
    def _call_forward(self, bucket: int | Room, packed: NDArray[np.int32]) -> jax.Array:
        self.state, sound = self.compiled["forward", bucket](self._weights, self.state, packed)
        return cast(jax.Array, sound)

    def _head(self, records: NDArray[Any], masks: Mapping[int, bytes]) -> jax.Array:
        if self._detailed[records["row"]].any():
            name, buckets = "detailed", self.programs.detailed_buckets
        else:
            name, buckets = "plain", self.programs.row_buckets
            if ("greedy", 1) in self.compiled and not records["temperature"].any():
                name = "greedy"
        return self._run_head(name, records, fit(buckets, len(records)), masks)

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


def _compile(programs: dict[Any, Program], platform: str) -> dict[Any, Any]:
    """Traces on this thread while others compile."""
    wanted, threads = list(programs.values()), min(host.available_cores(), COMPILE_THREADS)
    if platform not in ("cpu", "gpu", "tpu"):  # only XLA is known to compile side by side
        threads = 1
    pool, jobs = ThreadPoolExecutor(threads), list[Future[jax.stages.Compiled]]()
    try:
        for index in progress(range(len(wanted)), "Warming up"):
            ahead = wanted[len(jobs) : index + threads + 1]
            jobs += [pool.submit(program.lower().compile) for program in ahead]
            jobs[index].result()
    finally:
        pool.shutdown(cancel_futures=True)
    return {key: job.result() for key, job in zip(programs, jobs, strict=True)}
