"""Gives steps to the device, without waiting for them. It owns the cache, and alone donates it.

All programs are compiled ahead of time, so a step compiles only if it makes the pool grow. On
several hosts, each has a runner: rank 0's broadcasts what it runs, and the others execute the same.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import EngineError
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.planning import fit
from jaxllm.runner import images
from jaxllm.runner.compile_cache import persistent_compile_cache
from jaxllm.runner.inputs import ForwardInputs, cut_chunks, padded
from jaxllm.runner.mover import BlockMover
from jaxllm.runner.pending import PendingStep
from jaxllm.runner.programs import DeviceState, Key, Programs, Sizes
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


class ForwardPass(NamedTuple):
    bucket: Hashable
    inputs: ForwardInputs
    chunks: range  # those of the step that it has a part of


class Runner(ABC):
    """Runs the forward pass. A subclass adds a head: the sampler, or a pooler."""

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
                self._forward(bucket, self.programs.inputs([], bucket, self._planned))
            self._run_heads_once()
            jax.block_until_ready(self.state)

        self.model.backend.warm_up(run_programs)

    def set_params(self, params: Params) -> None:
        """They must be prepared, and like the ones that the programs were compiled for."""
        self._params, self._tower = params, params.get("vision")
        self._encoded = images.new_cache(self.model, self.sizes.max_model_len)
        self.set_adapters(self._adapters)

    def set_adapters(self, adapters: Params) -> None:
        """Any thread may call it, if the new stacks equal the old for every adapter in use."""
        self._adapters = adapters
        self._weights = jax.tree.leaves({"params": self._params, "adapters": adapters})

    def restart(self) -> None:
        """Starts again with an empty cache, since a step that fails may consume the old one."""
        if self.broadcast:
            raise EngineError("a step failed, and the hosts may no longer be in step")
        for array in jax.tree.leaves(self.state):
            with contextlib.suppress(RuntimeError):
                array.delete()
        self._encoded.clear()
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

    @abstractmethod
    def launch(self, step: Step) -> PendingStep:
        """Launches the forward pass. The blocks must have been moved."""

    @abstractmethod
    def draw(self, pending: PendingStep, masks: Mapping[int, bytes]) -> None:
        """Launches the heads of the latest step. `masks` has those of the rows with a grammar."""

    @abstractmethod
    def _run_heads_once(self) -> None: ...

    @abstractmethod
    def _forward(self, bucket: Hashable, inputs: ForwardInputs) -> jax.Array: ...

    def _prepare(self, step: Step) -> None:
        for chunk in step.new_rows:
            self._fill_row(chunk)
        if self._tower is not None:
            self._stage_images(step)

    def _stage_images(self, step: Step) -> None:
        for (tile, _, _), rows in images.placements(step.chunks, len(self.state.hidden)):
            if tile.key not in self._encoded:
                self._encode_tile(tile.key, tile.patches, np.array(tile.grid, np.int32))
            self._place_tile(tile.key, rows)

    @mirrored
    def _encode_tile(self, key: bytes, patches: NDArray[np.uint8], grid: NDArray[np.int32]) -> None:
        count = int(grid.prod())
        tokens = fit(self.programs.tile_buckets, count)
        patches = np.pad(patches, ((0, (tokens - count) * len(patches) // count), (0, 0)))
        self._encoded[key] = self.compiled["encode_tile", tokens](self._tower, patches, grid)

    @mirrored
    def _place_tile(self, key: bytes, rows: NDArray[np.int32]) -> None:
        own = self._encoded[key]
        staged = self.compiled["place_tile", len(own)](self.state.embeddings, own, rows)
        self.state = self.state._replace(embeddings=staged)

    def _read_whole(self, step: Step) -> Sequence[int]:
        """The chunks of which more than the last hidden state is needed."""
        return step.drafted + [index for index, _ in step.scored]

    def _programs_for(self, sizes: Sizes) -> Programs:
        return Programs(self.model, self._shapes, sizes, self._adapters)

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
        programs = self._programs_for(sizes)
        wanted = programs.all()
        names = {
            key: (key, *map(np.shape, jax.tree.leaves(program.arguments)))
            for key, program in wanted.items()
        }
        if missing := {key: wanted[key] for key in wanted if names[key] not in self._known}:
            self._known |= {names[key]: own for key, own in programs.compile(missing).items()}
        self.programs, self._held_blocks = programs, num_blocks
        self.compiled.clear()
        self.compiled |= {key: self._known[name] for key, name in names.items()}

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
            self.state = self.programs.new_state()

    def _fill_row(self, chunk: Chunk) -> None:
        """Fills in a sequence's new row with what no step of its own will write there."""
        sequence, state = chunk.sequence, self.state
        row = sequence.row
        self._planned[row] = sequence.planned
        if chunk.start:
            pairs = zip(chunk.tables, state.tables, strict=False)  # recurrent groups have none
            self._set_table(row, *(padded(own, table.shape[1]) for own, table in pairs))

    @mirrored
    def _set_table(self, row: int, *blocks: NDArray[np.int32]) -> None:
        tables = self.compiled["set_table", 0](self.state.tables, np.int32(row), blocks)
        self.state = self.state._replace(tables=tables)

    def _passes(
        self, all_chunks: list[Chunk], total: int, whole: Sequence[int]
    ) -> Iterator[ForwardPass]:
        """`total` counts the chunks' tokens. `whole` is as in `Programs.inputs`."""
        passes, offset = self.programs.planner.split(all_chunks, total), 0
        parts = cut_chunks(all_chunks, passes)
        for (bucket, num_tokens), (first, chunks) in zip(passes, parts, strict=True):
            indices = range(first, first + len(chunks))
            own_whole = [index - first for index in whole if index in indices]
            inputs = self.programs.inputs(chunks, bucket, self._planned, offset, own_whole)
            yield ForwardPass(bucket, inputs, indices)
            offset += num_tokens

    @mirrored
    def _call_forward(self, bucket: Hashable, packed: NDArray[np.int32]) -> jax.Array:
        self.state, finite = self.compiled["forward", bucket](self._weights, self.state, packed)
        return cast(jax.Array, finite)


def _resized(array: jax.Array, like: Any) -> jax.Array:
    """Cuts or pads an array. It goes by way of the host, which needs no compiled program."""
    if array.shape == like.shape:
        return array
    common = tuple(slice(min(sizes)) for sizes in zip(array.shape, like.shape, strict=True))
    resized = np.zeros(like.shape, like.dtype)
    resized[common] = np.asarray(array)[common]
    placed: jax.Array = jax.device_put(resized)
    return placed
