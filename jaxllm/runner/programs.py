"""The programs that make up a step, as pure functions with abstract arguments.

The forward pass is compiled for each token bucket, and the head for each row bucket. Block tables
and tokens live on the device, a row for each running sequence: sending them would cost megabytes a
step. The forward pass enters its own tokens and their blocks, and the head those that it draws.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm.cache import PagedKVCache, Specs, keys_and_values
from jaxllm.distributed.mesh import abstract, on_each, on_mesh
from jaxllm.models import interceptors
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.backend import powers
from jaxllm.runner import head
from jaxllm.runner.inputs import ForwardInputs, forward_inputs, pack, padded, unpack
from jaxllm.runner.passes import Passes, Room
from jaxllm.scheduler.sequence import PLACEHOLDER
from jaxllm.scheduler.step import Chunk
from jaxllm.spec_decode.ngram import Drafting

COPIED = 64  # pairs of blocks in one call
SWAPPED = 8  # blocks in one call
MOSTLY_READ = 64  # steps of up to this many tokens are mostly decodes, with no `Batch.unread`

Key = tuple[str, int | Room]  # a program's name, and its bucket


@dataclass(frozen=True)
class Sizes:
    block_specs: Specs
    num_blocks: int  # not counting the null block
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_swap_blocks: int = field(default=0, kw_only=True)
    drafting: Drafting = field(default_factory=Drafting, kw_only=True)

    @property
    def block_size(self) -> int:
        return keys_and_values(self.block_specs).block_size

    @property
    def max_blocks(self) -> int:
        return -(-self.max_model_len // self.block_size)


class State(NamedTuple):
    """What stays on the device from step to step. Padding writes to the tables' last rows."""

    cache: PagedKVCache
    tables: jax.Array  # [max_num_seqs + 1, max_blocks]
    history: jax.Array  # [max_num_seqs + 1, max_model_len + 1] tokens
    edits: head.Edits
    hidden: jax.Array  # [max_num_batched_tokens, hidden_size], from the forward pass to the head


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()

    def lower(self) -> jax.stages.Lowered:
        # Hosts would wait for each other to share out the tuning, and one may have it cached.
        apart = jax.process_count() > 1 and jax.default_backend() == "gpu"
        options = {"xla_gpu_shard_autotuning": False} if apart else None
        jitted = jax.jit(self.function, donate_argnums=self.donated, compiler_options=options)
        with interceptors.only():  # or the engine would keep a caller's for good
            return jitted.lower(*self.arguments)


class Programs:
    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params | None = None
    ) -> None:
        """Only the shapes of `params` matter, and those of the stacked `adapters`."""
        self._model, self._mesh, self._sizes = model.shard, model.mesh, sizes
        variables = {"params": params, "adapters": adapters or {}}
        if model.mesh:
            variables = abstract(model.mesh, jax.eval_shape(model.share, variables))
        self._variables: Params = {"adapters": {}} | variables
        self._head_variables = head.variables_of(model, **self._variables)
        self.mask_words = -(-model.config.vocab_size // 32)
        self.token_buckets = model.backend.buckets(sizes.max_num_batched_tokens)
        drafted = min(sizes.drafting.largest_step, sizes.max_num_batched_tokens)
        self.row_buckets = model.backend.buckets(max(sizes.max_num_seqs, drafted))
        self.passes = None
        if not model.backend.traits.branches:
            seqs = min(sizes.max_num_seqs, sizes.num_blocks)
            limits = sizes.max_model_len, seqs, sizes.max_num_batched_tokens
            pool = sizes.num_blocks * sizes.block_size
            self.passes = Passes(model.config, sizes.block_size, *limits, pool)
        self.state = abstract(model.mesh, jax.eval_shape(on_mesh(model.mesh, self._new_state)))
        # The detailed head works on padding too, so it takes a step's rows in pieces: each just
        # large enough to pay for reading the head's weights again.
        base, most = (4, 16) if model.backend.platform == "cpu" else (16, 128)
        self.detailed_buckets = powers(base, min(most, sizes.max_num_batched_tokens))

    def new_state(self) -> State:
        return on_each(self._mesh, self._new_state)

    def _new_state(self) -> State:
        sizes, backend = self._sizes, self._model.backend
        rows, width = sizes.max_num_seqs + 1, self._model.config.embedding_size
        # A step's last pass may have padding beyond the step's end.
        tokens = sizes.max_num_batched_tokens * (2 if self.passes else 1)
        return State(
            PagedKVCache.create(backend, sizes.block_specs, sizes.num_blocks + 1, lazy=True),
            jnp.zeros((rows, sizes.max_blocks), jnp.int32),
            backend.allocate((rows, sizes.max_model_len + 1), jnp.int32),
            head.Edits(*(jnp.zeros((rows, head.MAX_EDITS), t) for t in (jnp.int32, jnp.float32))),
            jnp.zeros((tokens, width), jnp.float32),
        )

    def inputs(
        self,
        chunks: list[Chunk],
        bucket: int | Room,
        planned: NDArray[np.int32],
        offset: int = 0,
        whole: Sequence[int] = (),
    ) -> ForwardInputs:
        """The head reads each chunk's last hidden state, and all of the `whole` chunks'."""
        size, seqs = self._sizes.block_size, self._sizes.max_num_seqs
        adapted = bool(self._variables["adapters"])
        if isinstance(bucket, int):
            seqs = min(fit(self.row_buckets, min(bucket, seqs)), seqs)
            inputs = forward_inputs(chunks, size, bucket, seqs, planned, adapted)
            if bucket <= MOSTLY_READ or not self._model.backend.traits.skips_padding:
                return inputs
            unread = padded([len(chunk.tokens) - 1 for chunk in chunks], seqs)
            unread[list(whole)] = 0
            return inputs._replace(batch=replace(inputs.batch, unread=unread))
        tokens, tiling = bucket
        batch, rows, _ = forward_inputs(chunks, size, tokens, min(tokens, seqs), planned, adapted)
        return ForwardInputs(replace(batch, tiling=tiling), rows, np.array(offset, np.int32))

    def all(self) -> dict[Key, Program]:
        once = [self.set_table, self.set_details, self.copy_blocks]
        once += [self.read_blocks, self.write_blocks] if self._sizes.num_swap_blocks else []
        buckets = self.passes.rooms if self.passes else self.token_buckets
        # A sampler that cannot branch does all its work for greedy rows too, so they get their own.
        greedy = [] if self._model.backend.traits.branches else self.row_buckets
        programs: dict[Key, Program] = {
            **{("forward", bucket): self.forward(bucket) for bucket in buckets},
            **{("greedy", rows): self.plain_head(rows, greedy=True) for rows in greedy},
            **{("plain", rows): self.plain_head(rows) for rows in self.row_buckets},
            **{("detailed", rows): self.detailed_head(rows) for rows in self.detailed_buckets},
            **{(make.__name__, 0): make() for make in once},
        }
        if self._model.backend.traits.in_place:
            return programs
        return {key: program._replace(donated=()) for key, program in programs.items()}

    def forward(self, bucket: int | Room) -> Program:
        """(weights, state, packed ForwardInputs) -> state, and which sequences are free of NaN."""
        # Weights come flat: walking their tree on every call would cost a small model dearly.
        weights, tree = jax.tree.flatten(self._variables)
        empty = self.inputs([], bucket, padded([], 1))

        def on_device(variables: Params, state: State, packed: jax.Array) -> Any:
            return _forward(self._model, variables, state, unpack(packed, empty))

        def forward(weights: list[jax.Array], *others: Any) -> Any:
            return on_mesh(self._mesh, on_device)(jax.tree.unflatten(tree, weights), *others)

        arguments = weights, self.state, abstract(self._mesh, pack(empty))
        return Program(forward, arguments, donated=(1,))

    def plain_head(self, rows: int, greedy: bool = False) -> Program:
        return self._head(functools.partial(head.plain, self._model, greedy=greedy), rows)

    def detailed_head(self, rows: int) -> Program:
        return self._head(functools.partial(head.detailed, self._model), rows)

    def set_table(self) -> Program:
        return self._program(*_row_setter(self.state.tables))

    def set_details(self) -> Program:
        return self._program(*_row_setter((self.state.history, *self.state.edits)))

    def copy_blocks(self) -> Program:
        """(cache, sources over targets) -> cache."""
        return self._program(
            lambda cache, pairs: cache.copy_blocks(*pairs),
            (self.state.cache, _ints(2, COPIED)),
            donated=(0,),
        )

    def read_blocks(self) -> Program:
        """(cache, block ids) -> a cache of those blocks."""
        return self._program(_read_blocks, (self.state.cache, _ints(SWAPPED)))

    def write_blocks(self) -> Program:
        """(cache, block ids, what `read_blocks` gave) -> cache."""
        read = self.read_blocks()
        contents = jax.eval_shape(read.function, *read.arguments)
        return self._program(_write_blocks, (*read.arguments, contents), donated=(0,))

    def working_bytes(self) -> int | None:
        """What the largest step needs beside the weights and the pool, if the compiler tells."""
        heads = self.plain_head(self.row_buckets[-1]), self.detailed_head(self.detailed_buckets[-1])
        needs = []
        for program in (self.forward(self.token_buckets[-1]), *heads):
            if (a := program.lower().compile().memory_analysis()) is None:
                return None
            needs.append(a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes)
        kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.state[1:]))
        # A head counts too, since it is enqueued while the forward pass still runs.
        return int(kept + needs[0] + max(needs[1:]))

    def _program(self, function: Any, arguments: Any, donated: tuple[int, ...] = ()) -> Program:
        return Program(on_mesh(self._mesh, function), abstract(self._mesh, arguments), donated)

    def _head(self, function: Any, rows: int) -> Program:
        kept = self._head_variables, self.state.hidden, self.state.history, self.state.edits
        adapters = _ints(rows) if self._head_variables["adapters"] else None
        sent = _ints(rows, len(head.FIELDS)), _ints(rows, self.mask_words), adapters
        return self._program(function, (*kept, *sent), donated=(2,))


def fit(buckets: list[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]


def _forward(
    model: Decoder, variables: Params, state: State, inputs: ForwardInputs
) -> tuple[State, jax.Array]:
    batch, size = inputs.batch, state.cache.block_size
    real = jnp.arange(len(batch.tokens)) < batch.num_tokens
    rows = jnp.where(real, inputs.rows[batch.owners], len(state.tables) - 1)
    tables = state.tables.at[rows, batch.positions // size].set(batch.slots // size)
    tokens = jnp.where(
        batch.tokens == PLACEHOLDER, state.history[rows, batch.positions], batch.tokens
    )
    history = state.history.at[rows, batch.positions].set(tokens)
    batch = replace(batch, tokens=tokens, block_tables=tables[inputs.rows])
    outputs: Any = model.apply(variables, batch, state.cache)
    hidden, cache = outputs
    # A NaN among a sequence's keys or values reaches its last token. XLA:CPU counts nothing for our
    # kernels, and runs a program of under 1,000 operations on the caller's thread, which then
    # cannot work ahead. `isfinite` would leave a small model's decode just under that.
    sound = (jnp.abs(hidden[batch.last]) < jnp.inf).all(axis=1)
    offset = 0 if inputs.offset is None else inputs.offset
    kept = lax.dynamic_update_slice(state.hidden, hidden, (offset, 0))
    return State(cache, tables, history, state.edits, kept), sound


def _read_blocks(cache: PagedKVCache, blocks: jax.Array) -> PagedKVCache:
    return replace(cache, layers=tuple(layer[blocks] for layer in cache.layers))


def _write_blocks(cache: PagedKVCache, blocks: jax.Array, contents: PagedKVCache) -> PagedKVCache:
    """Block by block, since XLA:CPU converts a whole bfloat16 array to scatter into it."""
    if not cache.backend.traits.branches:
        pairs = zip(cache.layers, contents.layers, strict=True)
        return replace(cache, layers=tuple(layer.at[blocks].set(new) for layer, new in pairs))

    def write(index: jax.Array, layers: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(
            lax.dynamic_update_index_in_dim(layer, content[index], blocks[index], 0)
            for layer, content in zip(layers, contents.layers, strict=True)
        )

    return replace(cache, layers=lax.fori_loop(0, len(blocks), write, cache.layers))


def _row_setter(tables: Any) -> Program:
    """(tables, an index, a row for each table) -> tables."""

    def set_row(tables: Any, index: jax.Array, rows: Any) -> Any:
        return jax.tree.map(lambda table, row: table.at[index].set(row), tables, rows)

    rows = jax.tree.map(lambda table: jax.ShapeDtypeStruct(table.shape[1:], table.dtype), tables)
    return Program(set_row, (tables, _ints(), rows), donated=(0,))


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
