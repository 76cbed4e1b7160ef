"""The programs that make up a step, as pure functions with abstract arguments.

The forward pass is compiled for each token bucket, and the head for each row bucket. Block tables
and tokens live on the device, a row for each running sequence: sending them would cost megabytes a
step. The forward pass enters its own tokens and their blocks, and the head those that it draws.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm.batch import Batch, BlockTables
from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.paged import PagedKVCache, bytes_per_block
from jaxllm.cache.specs import Recurrent
from jaxllm.distributed.mesh import abstract, on_each, on_mesh
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.backend import Backend
from jaxllm.ops.planning import StepLimits, StepPlanner
from jaxllm.ops.policy import HeadName
from jaxllm.runner import head, images
from jaxllm.runner.compiling import Compiled, Program, compile_programs
from jaxllm.runner.inputs import ForwardInputs, forward_inputs, pack, padded, unpack
from jaxllm.scheduler.sequence import PLACEHOLDER
from jaxllm.scheduler.speculation import Speculation
from jaxllm.scheduler.step import Chunk

COPIED, SWAPPED = 64, 8  # how many blocks one call copies or swaps, padding included
MOVED_STATE_BYTES = 4 << 20  # recurrent states are large, so a call moves only about this much

Key = tuple[str, Hashable]  # a program's name, and its bucket or its pool


@dataclass(frozen=True)
class Sizes:
    layout: CacheLayout
    num_blocks: tuple[int, ...]  # of each pool, not counting its null block
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    # How many blocks of each pool the device holds at first, if its pools grow.
    first_blocks: tuple[int, ...] = field(default=(), kw_only=True)
    num_swap_blocks: tuple[int, ...] = field(default=(), kw_only=True)
    speculation: Speculation = field(default_factory=Speculation, kw_only=True)
    processed_logprobs: bool = field(default=False, kw_only=True)

    @property
    def block_size(self) -> int:
        return self.layout.block_size

    @property
    def max_blocks(self) -> int:
        return -(-self.max_model_len // self.block_size)


class DeviceState(NamedTuple):
    """What stays on the device from step to step. Padding writes to the tables' last rows."""

    cache: PagedKVCache
    tables: tuple[jax.Array, ...]  # [max_num_seqs + 1, max_blocks] for each attention group
    history: jax.Array  # [max_num_seqs + 1, max_model_len + 1] tokens
    edits: head.Edits
    hidden: jax.Array  # [max_num_batched_tokens, hidden_size], from the forward pass to the head
    # The head's records, which come with the forward pass's inputs to save a transfer.
    records: jax.Array
    draft_hidden: jax.Array | None = None  # like `hidden`, for a draft model
    embeddings: jax.Array | None = None  # a row for each of a step's tokens that is an image's


class Programs:
    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params | None = None
    ) -> None:
        """Only the shapes of `params` matter, and those of the stacked `adapters`."""
        self._model, self._mesh, self._sizes = model.shard, model.mesh, sizes
        self._whole_model = model
        variables = {"params": params, "adapters": adapters or {}}
        if model.mesh:
            variables = abstract(model.mesh, jax.eval_shape(model.share, variables))
        self._variables: Params = {"adapters": {}} | variables
        self._head_variables = head.variables_of(model, **self._variables)
        self.mask_words = -(-model.config.vocab_size // 32)
        self.tile_buckets = images.tile_buckets(model, sizes.max_model_len)
        self.planner, self._policy = step_planner(model, sizes), model.backend.policy
        drafted = min(sizes.speculation.largest_step, sizes.max_num_batched_tokens)
        rows, own = max(sizes.max_num_seqs, drafted), self._policy.head_rows
        self.row_buckets = _up_to(own, rows) if own else model.backend.buckets(rows)
        most = min(self._policy.detailed_rows[-1], sizes.max_num_batched_tokens)
        # The row buckets of each head, the cheapest head first.
        self.heads = dict.fromkeys(self._policy.heads, self.row_buckets)
        self.heads["detailed"] = _up_to(self._policy.detailed_rows, most)
        self.state = abstract(model.mesh, jax.eval_shape(on_mesh(model.mesh, self._new_state)))

    def new_state(self) -> DeviceState:
        return on_each(self._mesh, self._new_state)

    def _new_state(self) -> DeviceState:
        sizes, backend, vision = self._sizes, self._model.backend, self._model.config.vision
        rows, width = sizes.max_num_seqs + 1, self._model.config.embedding_size
        # A step's last pass may have padding beyond the step's end.
        tokens = sizes.max_num_batched_tokens + self.planner.max_offset
        edits = (jnp.zeros((rows, head.MAX_EDITS), dtype) for dtype in (jnp.int32, jnp.float32))
        layout, most_rows = sizes.layout, max(buckets[-1] for buckets in self.heads.values())
        paged = [group for group in layout.groups if not isinstance(group.spec, Recurrent)]
        return DeviceState(
            cache=PagedKVCache.create(
                backend, layout, [n + 1 for n in sizes.num_blocks], lazy=True
            ),
            tables=tuple(jnp.zeros((rows, sizes.max_blocks), jnp.int32) for _ in paged),
            history=backend.allocate((rows, sizes.max_model_len + 1), jnp.int32),
            edits=head.Edits(*edits),
            hidden=jnp.zeros((tokens, width), jnp.float32),
            records=jnp.zeros((most_rows, len(head.FIELDS)), jnp.int32),
            embeddings=vision and jnp.zeros((tokens, vision.output_size), jnp.float32),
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
        tokens, seqs, tiling, only_decodes = self.planner.buckets[bucket]
        batch, rows, _ = forward_inputs(
            chunks,
            layout=self._sizes.layout,
            tokens=tokens,
            seqs=seqs,
            planned=planned,
            adapted=bool(self._variables["adapters"]),
        )
        if tiling is not None or only_decodes:
            batch = replace(batch, tiling=tiling, only_decodes=only_decodes)
        if tokens > self._policy.skip_unread_above:
            unread = padded([len(chunk.tokens) - 1 for chunk in chunks], seqs)
            unread[list(whole)] = 0
            batch = replace(batch, unread=unread)
        if vision := self._model.config.vision:
            own = images.image_inputs(vision, chunks, tokens, offset, bucket == images.WITH_SPANS)
            batch = replace(batch, images=own)
        start = np.array(offset, np.int32) if self.planner.max_offset else None
        return ForwardInputs(batch, rows, start)

    def all(self) -> dict[Key, Program]:
        moves = [self.copy_blocks]
        moves += [self.read_blocks, self.write_blocks] if any(self._sizes.num_swap_blocks) else []
        pools = sorted({array.pool for array in self._sizes.layout.arrays})
        programs: dict[Key, Program] = {
            **{("forward", bucket): self.forward(bucket) for bucket in self.planner.buckets},
            **self.head_programs(),
            **self.image_programs(),
            **{(make.__name__, 0): make() for make in (self.set_table, self.set_logits_params)},
            **{(make.__name__, pool): make(pool) for make in moves for pool in pools},
        }
        donate = self._model.backend.memory.donate
        return {key: p._replace(donated=donate(p.donated)) for key, p in programs.items()}

    def head_programs(self) -> dict[Key, Program]:
        heads = [(name, rows) for name, buckets in self.heads.items() for rows in buckets]
        return {(name, rows): self.head(name, rows) for name, rows in heads}

    def image_programs(self) -> dict[Key, Program]:
        """For each bucket of tiles, the tower, and what copies its result to the step's tokens."""
        programs, vision = dict[Key, Program](), self._model.config.vision
        for tokens in self.tile_buckets:
            shape = tokens * vision.merge_size**2, vision.patch_values
            tile = jax.ShapeDtypeStruct(shape, jnp.uint8), _ints(2)
            encode = functools.partial(images.encode, self._model)
            tower, staged = self._variables["params"]["vision"], self.state.embeddings
            programs["encode_tile", tokens] = self._program(encode, (tower, *tile))
            result = jax.ShapeDtypeStruct((tokens, vision.output_size), jnp.float32)
            arguments = staged, result, _ints(len(self.state.hidden))
            programs["place_tile", tokens] = self._program(images.place, arguments, donated=(0,))
        return programs

    def forward(self, bucket: Hashable) -> Program:
        """(weights, state, packed inputs) -> state, and which sequences are free of NaN.

        The inputs are ForwardInputs, and the head's records: one for each sequence, and a last one
        of padding.
        """
        # Weights come flat: walking their tree on every call would cost a small model dearly.
        weights, tree = jax.tree.flatten(self._variables)
        inputs = self.inputs([], bucket, padded([], 1))
        empty: Any = inputs, np.zeros((len(inputs.rows) + 1, len(head.FIELDS)), np.int32)

        def on_device(variables: Params, state: DeviceState, packed: jax.Array) -> Any:
            return _forward(self._model, variables, state, *unpack(packed, empty))

        def forward(weights: list[jax.Array], *others: Any) -> Any:
            return on_mesh(self._mesh, on_device)(jax.tree.unflatten(tree, weights), *others)

        arguments = weights, self.state, abstract(self._mesh, pack(empty))
        return Program(forward, arguments, donated=(1,))

    def head(self, name: HeadName, rows: int) -> Program:
        """(weights, parts of the state, records, masks, adapters) -> history, and the results."""
        version = head.detailed if name == "detailed" else functools.partial(head.plain, name=name)
        function = functools.partial(version, processed=self._sizes.processed_logprobs)
        kept = self._head_variables, self.state.hidden, self.state.history, self.state.edits
        adapters = _ints(rows) if self._head_variables["adapters"] else None
        sent = self.state.records, _ints(rows, self.mask_words), adapters
        return self._program(functools.partial(function, self._model), (*kept, *sent), donated=(2,))

    def set_table(self) -> Program:
        return self._program(*_row_setter(self.state.tables))

    def set_logits_params(self) -> Program:
        return self._program(*_row_setter((self.state.history, *self.state.edits)))

    def copy_blocks(self, pool: int) -> Program:
        """(the pool's arrays, sources over targets) -> the arrays."""
        count, _ = blocks_per_call(self._model.backend, self._sizes.layout, pool)
        arguments = self.state.cache.pool(pool), _ints(2, count)
        return self._program(lambda cache, pairs: cache.copy_blocks(*pairs), arguments, (0,))

    def read_blocks(self, pool: int) -> Program:
        """(the pool's arrays, block ids) -> those blocks of each."""
        _, count = blocks_per_call(self._model.backend, self._sizes.layout, pool)
        return self._program(_read_blocks, (self.state.cache.pool(pool), _ints(count)))

    def write_blocks(self, pool: int) -> Program:
        """(the pool's arrays, block ids, what `read_blocks` gave) -> the arrays."""
        read = self.read_blocks(pool)
        contents = jax.eval_shape(read.function, *read.arguments)
        return self._program(_write_blocks, (*read.arguments, contents), donated=(0,))

    def compile(self, programs: Mapping[Key, Program]) -> dict[Key, Compiled]:
        return self._compile(programs, self._whole_model, self._variables)

    def _compile(
        self, programs: Mapping[Key, Program], model: Decoder, variables: Params
    ) -> dict[Key, Compiled]:
        """A program with a bucket of the planner's also depends on what is not its argument."""
        names = [own.name for own in fields(Sizes) if own.name != "first_blocks"]
        facts = [getattr(self._sizes, name) for name in names], jax.tree.structure(variables)
        settings: dict[Key, Any] = {key: facts for key in programs if key[0].endswith("forward")}
        settings |= {
            key: self._sizes.processed_logprobs for key in programs if key[0] in head.HEADS
        }
        return compile_programs(programs, model, settings)

    def working_bytes(self) -> int | None:
        """What the largest step needs beside the weights and the pool, if the compiler tells."""
        bucket = list(self.planner.buckets)[-1]
        largest: dict[Key, Program] = {("forward", bucket): self.forward(bucket)}
        others = self.head_programs() | self.image_programs()
        largest |= {key: others[key] for key in dict(others.keys()).items()}  # their last buckets
        needs = []
        for compiled in self.compile(largest).values():
            if (a := compiled.memory_analysis()) is None:
                return None
            needs.append(a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes)
        kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.state[1:]))
        # A head counts too, since it is enqueued while the forward pass still runs.
        return int(kept + needs[0] + max(needs[1:]))

    def _program(self, function: Any, arguments: Any, donated: tuple[int, ...] = ()) -> Program:
        return Program(on_mesh(self._mesh, function), abstract(self._mesh, arguments), donated)


def blocks_per_call(backend: Backend, layout: CacheLayout, pool: int) -> tuple[int, int]:
    """How many of the pool's blocks one call copies, and how many one call swaps."""
    if pool not in layout.recurrent_pools:
        return COPIED, SWAPPED
    most = max(MOVED_STATE_BYTES // bytes_per_block(backend, layout)[pool], 1)
    return min(COPIED, most), min(SWAPPED, most)


def step_planner(model: Decoder, sizes: Sizes) -> StepPlanner:
    config = model.config
    windows = [getattr(group.spec, "window", None) for group in sizes.layout.groups]
    limits = StepLimits(
        max_tokens=sizes.max_num_batched_tokens,
        max_seqs=sizes.max_num_seqs,
        max_model_len=sizes.max_model_len,
        num_blocks=sizes.num_blocks[0],
        block_size=sizes.block_size,
        heads=config.num_attention_heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_size,
        window=max(filter(None, windows)) if all(windows) else None,
        has_encoder=config.IS_ENCODER or config.marker is not None,
    )
    planner = model.backend.step_planner(limits)
    takes_spans = images.longest_span(model) and not planner.max_offset
    return images.SpanPlanner(planner) if takes_spans else planner


def complete_batch(
    state: DeviceState, inputs: ForwardInputs, ahead: int = 0
) -> tuple[Batch, DeviceState]:
    """Completes a batch from the device's tables, and enters its tokens and blocks in them.

    A placeholder stands for the token that is `ahead` places after its own position.
    """
    batch, size = inputs.batch, state.cache.block_size
    real = jnp.arange(len(batch.tokens)) < batch.num_tokens
    rows = jnp.where(real, inputs.rows[batch.owners], len(state.history) - 1)
    known = state.history[rows, batch.positions + ahead]
    tokens = jnp.where(batch.tokens == PLACEHOLDER, known, batch.tokens)
    history = state.history.at[rows, batch.positions].set(tokens)
    others = batch.groups[1:] if batch.groups else ()
    slots = [batch.slots, *(own.slots for own in others if isinstance(own, BlockTables))]
    tables = tuple(
        table.at[rows, batch.positions // size].set(own // size)
        for table, own in zip(state.tables, slots, strict=True)
    )
    paged = [BlockTables(own, table[inputs.rows]) for own, table in zip(slots, tables, strict=True)]
    groups = None, *paged[1:], *others[len(paged) - 1 :]
    batch = replace(batch, tokens=tokens, block_tables=paged[0].block_tables, groups=groups)
    return batch, state._replace(tables=tables, history=history)


def _forward(
    model: Decoder, variables: Params, state: DeviceState, inputs: ForwardInputs, records: jax.Array
) -> tuple[DeviceState, jax.Array]:
    batch, state = complete_batch(state, inputs)
    if batch.images:
        batch = replace(batch, images=batch.images._replace(embeddings=state.embeddings))
    outputs: Any = model.apply(variables, batch, state.cache)
    hidden, cache = outputs
    # A NaN among a sequence's keys or values reaches its last token. XLA:CPU counts nothing for our
    # kernels, and runs a program of under 1,000 operations on the caller's thread, which then
    # cannot work ahead. `isfinite` would leave a small model's decode just under that.
    finite = (jnp.abs(hidden[batch.last]) < jnp.inf).all(axis=1)
    offset = 0 if inputs.offset is None else inputs.offset
    kept = lax.dynamic_update_slice(state.hidden, hidden, (offset, 0))
    padding = jnp.broadcast_to(records[-1], state.records.shape)
    records = jnp.concatenate([records, padding])[: len(padding)]
    return state._replace(cache=cache, hidden=kept, records=records), finite


def _read_blocks(cache: PagedKVCache, blocks: jax.Array) -> PagedKVCache:
    return replace(cache, layers=jax.tree.map(lambda array: array[blocks], cache.layers))


def _write_blocks(cache: PagedKVCache, blocks: jax.Array, contents: PagedKVCache) -> PagedKVCache:
    return replace(cache, layers=cache.backend.write_blocks(cache.layers, blocks, contents.layers))


def _row_setter(tables: Any) -> Program:
    """(tables, an index, a row for each table) -> tables."""

    def set_row(tables: Any, index: jax.Array, rows: Any) -> Any:
        return jax.tree.map(lambda table, row: table.at[index].set(row), tables, rows)

    rows = jax.tree.map(lambda table: jax.ShapeDtypeStruct(table.shape[1:], table.dtype), tables)
    return Program(set_row, (tables, _ints(), rows), donated=(0,))


def _up_to(sizes: Sequence[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
