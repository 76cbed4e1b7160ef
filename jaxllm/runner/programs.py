"""The programs that make up a step, as pure functions with abstract arguments.

The forward pass is compiled for each token bucket, and the head for each row bucket. Block tables
and tokens live on the device, a row for each running sequence: sending them would cost megabytes a
step. The forward pass enters its own tokens and their blocks, and the head those that it draws.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.paged import PagedKVCache
from jaxllm.distributed.mesh import abstract, on_each, on_mesh
from jaxllm.models import interceptors
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.planning import StepLimits, StepPlanner
from jaxllm.ops.policy import HeadName
from jaxllm.runner import head
from jaxllm.runner.inputs import ForwardInputs, forward_inputs, pack, padded, unpack
from jaxllm.scheduler.sequence import PLACEHOLDER
from jaxllm.scheduler.step import Chunk
from jaxllm.spec_decode.ngram import Drafting

COPIED = 64  # pairs of blocks in one call
SWAPPED = 8  # blocks in one call

Key = tuple[str, Hashable]  # a program's name, and its bucket


@dataclass(frozen=True)
class Sizes:
    block_specs: CacheLayout
    num_blocks: int  # not counting the null block
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    # How many blocks the device holds at first, if its pool grows. 0 stands for all of them.
    first_blocks: int = field(default=0, kw_only=True)
    num_swap_blocks: int = field(default=0, kw_only=True)
    drafting: Drafting = field(default_factory=Drafting, kw_only=True)

    @property
    def block_size(self) -> int:
        return self.block_specs.block_size

    @property
    def max_blocks(self) -> int:
        return -(-self.max_model_len // self.block_size)


class DeviceState(NamedTuple):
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

    def lower(self, options: dict[str, Any] | None = None) -> jax.stages.Lowered:
        jitted = jax.jit(self.function, donate_argnums=self.donated, compiler_options=options)
        with interceptors.only():  # or the engine would keep a caller's interceptors for good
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
        self.planner, self._policy = step_planner(model, sizes), model.backend.policy
        drafted = min(sizes.drafting.largest_step, sizes.max_num_batched_tokens)
        self.row_buckets = model.backend.buckets(max(sizes.max_num_seqs, drafted))
        self.state = abstract(model.mesh, jax.eval_shape(on_mesh(model.mesh, self._new_state)))
        most = min(self._policy.detailed_rows[-1], sizes.max_num_batched_tokens)
        # The row buckets of each head, the cheapest head first.
        self.heads = dict.fromkeys(self._policy.heads, self.row_buckets)
        self.heads["detailed"] = [*(n for n in self._policy.detailed_rows if n < most), most]

    def new_state(self) -> DeviceState:
        return on_each(self._mesh, self._new_state)

    def _new_state(self) -> DeviceState:
        sizes, backend = self._sizes, self._model.backend
        rows, width = sizes.max_num_seqs + 1, self._model.config.embedding_size
        # A step's last pass may have padding beyond the step's end.
        tokens = sizes.max_num_batched_tokens + self.planner.max_offset
        edits = (jnp.zeros((rows, head.MAX_EDITS), dtype) for dtype in (jnp.int32, jnp.float32))
        return DeviceState(
            cache=PagedKVCache.create(
                backend,
                sizes.block_specs,
                [sizes.num_blocks + 1] * sizes.block_specs.num_pools,
                lazy=True,
            ),
            tables=jnp.zeros((rows, sizes.max_blocks), jnp.int32),
            history=backend.allocate((rows, sizes.max_model_len + 1), jnp.int32),
            edits=head.Edits(*edits),
            hidden=jnp.zeros((tokens, width), jnp.float32),
        )

    def inputs(
        self,
        chunks: list[Chunk],
        bucket: Hashable,
        planned: NDArray[np.int32],
        offset: int = 0,
        whole: Sequence[int] = (),
    ) -> ForwardInputs:
        """The inputs of a pass that starts at the step's token `offset`.

        The head reads each chunk's last hidden state, and all those of the chunks in `whole`.
        """
        tokens, seqs, tiling = self.planner.buckets[bucket]
        batch, rows, _ = forward_inputs(
            chunks,
            block_size=self._sizes.block_size,
            tokens=tokens,
            seqs=seqs,
            planned=planned,
            adapted=bool(self._variables["adapters"]),
        )
        if tiling is not None:
            batch = replace(batch, tiling=tiling)
        if tokens > self._policy.skip_unread_above:
            unread = padded([len(chunk.tokens) - 1 for chunk in chunks], seqs)
            unread[list(whole)] = 0
            batch = replace(batch, unread=unread)
        start = np.array(offset, np.int32) if self.planner.max_offset else None
        return ForwardInputs(batch, rows, start)

    def all(self) -> dict[Key, Program]:
        once = [self.set_table, self.set_details, self.copy_blocks]
        once += [self.read_blocks, self.write_blocks] if self._sizes.num_swap_blocks else []
        heads = [(name, rows) for name, buckets in self.heads.items() for rows in buckets]
        programs: dict[Key, Program] = {
            **{("forward", bucket): self.forward(bucket) for bucket in self.planner.buckets},
            **{(name, rows): self.head(name, rows) for name, rows in heads},
            **{(make.__name__, 0): make() for make in once},
        }
        donate = self._model.backend.memory.donate
        return {key: p._replace(donated=donate(p.donated)) for key, p in programs.items()}

    def forward(self, bucket: Hashable) -> Program:
        """(weights, state, packed ForwardInputs) -> state, and which sequences are free of NaN."""
        # Weights come flat: walking their tree on every call would cost a small model dearly.
        weights, tree = jax.tree.flatten(self._variables)
        empty = self.inputs([], bucket, padded([], 1))

        def on_device(variables: Params, state: DeviceState, packed: jax.Array) -> Any:
            return _forward(self._model, variables, state, unpack(packed, empty))

        def forward(weights: list[jax.Array], *others: Any) -> Any:
            return on_mesh(self._mesh, on_device)(jax.tree.unflatten(tree, weights), *others)

        arguments = weights, self.state, abstract(self._mesh, pack(empty))
        return Program(forward, arguments, donated=(1,))

    def head(self, name: HeadName, rows: int) -> Program:
        """(weights, parts of the state, records, masks, adapters) -> history, and the results."""
        function = head.detailed if name == "detailed" else functools.partial(head.plain, name=name)
        kept = self._head_variables, self.state.hidden, self.state.history, self.state.edits
        adapters = _ints(rows) if self._head_variables["adapters"] else None
        sent = _ints(rows, len(head.FIELDS)), _ints(rows, self.mask_words), adapters
        return self._program(functools.partial(function, self._model), (*kept, *sent), donated=(2,))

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
        heads = [self.head(name, buckets[-1]) for name, buckets in self.heads.items()]
        options, needs = self._model.backend.compiler_options(), []
        for program in (self.forward(list(self.planner.buckets)[-1]), *heads):
            if (a := program.lower(options).compile().memory_analysis()) is None:
                return None
            needs.append(a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes)
        kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.state[1:]))
        # A head counts too, since it is enqueued while the forward pass still runs.
        return int(kept + needs[0] + max(needs[1:]))

    def _program(self, function: Any, arguments: Any, donated: tuple[int, ...] = ()) -> Program:
        return Program(on_mesh(self._mesh, function), abstract(self._mesh, arguments), donated)


def step_planner(model: Decoder, sizes: Sizes) -> StepPlanner:
    config = model.config
    windows = [kind.attention.window for kind in config.kinds]
    limits = StepLimits(
        max_tokens=sizes.max_num_batched_tokens,
        max_seqs=sizes.max_num_seqs,
        max_model_len=sizes.max_model_len,
        num_blocks=sizes.num_blocks,
        block_size=sizes.block_size,
        heads=config.num_attention_heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_size,
        window=max(filter(None, windows)) if all(windows) else None,
        has_encoder=config.marker is not None,
    )
    return model.backend.step_planner(limits)


def _forward(
    model: Decoder, variables: Params, state: DeviceState, inputs: ForwardInputs
) -> tuple[DeviceState, jax.Array]:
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
    finite = (jnp.abs(hidden[batch.last]) < jnp.inf).all(axis=1)
    offset = 0 if inputs.offset is None else inputs.offset
    kept = lax.dynamic_update_slice(state.hidden, hidden, (offset, 0))
    return state._replace(cache=cache, tables=tables, history=history, hidden=kept), finite


def _read_blocks(cache: PagedKVCache, blocks: jax.Array) -> PagedKVCache:
    return replace(cache, layers=tuple(layer[blocks] for layer in cache.layers))


def _write_blocks(cache: PagedKVCache, blocks: jax.Array, contents: PagedKVCache) -> PagedKVCache:
    return replace(cache, layers=cache.backend.write_blocks(cache.layers, blocks, contents.layers))


def _row_setter(tables: Any) -> Program:
    """(tables, an index, a row for each table) -> tables."""

    def set_row(tables: Any, index: jax.Array, rows: Any) -> Any:
        return jax.tree.map(lambda table, row: table.at[index].set(row), tables, rows)

    rows = jax.tree.map(lambda table: jax.ShapeDtypeStruct(table.shape[1:], table.dtype), tables)
    return Program(set_row, (tables, _ints(), rows), donated=(0,))


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
