"""The Context for decoding: a token's past is in its sequence's cache blocks."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.arrays import running_total
from jaxllm.batch import Batch, Ints, StateSlots
from jaxllm.cache.paged import PagedKVCache
from jaxllm.cache.specs import Recurrent, SlidingWindow
from jaxllm.layers.context import Angles, Half, Halves, State
from jaxllm.ops.backend import (
    AttentionParams,
    Backend,
    BlockSpec,
    DeltaInputs,
    KeyRange,
    ScanInputs,
)

Array = jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paged:
    """One cache group's context."""

    backend: Backend = field(metadata={"static": True})
    dtype: DTypeLike = field(metadata={"static": True})  # of the keys and values
    batch: Batch  # with the group's own tables
    state_slots: StateSlots | None = None  # for a recurrent group
    key_range: KeyRange | None = None
    written: Batch | None = None  # the tokens that the keys belong to, if not the queries'
    spans: Ints | None = None

    @classmethod
    def of_group(cls, cache: PagedKVCache, batch: Batch, group: int) -> Self:
        spec, backend = cache.layout.groups[group].spec, cache.backend
        own: Any = batch.groups and batch.groups[group]
        batch = replace(batch, groups=None, images=None)
        if isinstance(spec, Recurrent):
            return cls(backend, cache.dtype, batch, own or batch.state_in_blocks())
        batch = replace(batch, **own._asdict()) if own else batch
        window = spec.window if isinstance(spec, SlidingWindow) else None
        return cls(backend, cache.dtype, backend.plan(batch, {window}))

    @property
    def is_float8(self) -> bool:
        return bool(jnp.dtype(self.dtype) == jnp.float8_e4m3fn)

    def attend(
        self,
        queries: Array,
        keys: Any,
        values: Any,
        state: State,
        attention: AttentionParams,
        angles: Angles | None = None,
    ) -> tuple[Array, State]:
        """Writes the step's keys and values to the layer's blocks, then attends over the blocks."""
        if angles:
            inputs = (queries, keys, values), angles, self.batch.slots, self.batch.num_tokens
            queries, state = self.backend.rope_and_cache(state, self.dtype, *inputs)
        elif keys is not None and not self.written:
            state = self.store(keys, values, state)
        settings = self.dtype, self.batch, attention, self.key_range
        mixed = self.backend.paged_attention(queries, state, *settings)
        if self.spans is not None:
            mixed = self._attend_in_spans(queries, state, attention, mixed)
        return mixed, state

    def _attend_in_spans(
        self, queries: Array, state: State, attention: AttentionParams, causal: Array
    ) -> Array:
        """Replaces the results of the spans' tokens. Each span is a sequence of its own here."""
        batch: Batch = jax.tree.map(jnp.asarray, self.batch)
        seqs, starts, stops = jnp.asarray(self.spans).T
        ends = batch.context_lens[seqs]
        shifts = batch.query_starts[seqs + 1] - ends  # from a position to a token of the batch
        starts = jnp.maximum(starts, batch.query_starts[seqs] - shifts)
        counts = jnp.where(stops <= ends, stops - starts, 0).clip(0)
        part = replace(
            batch,
            query_starts=jnp.pad(running_total(counts), (1, 0)),
            context_lens=stops,
            block_tables=batch.block_tables[seqs],
        )
        index = jnp.arange(len(queries))
        rows = index + (starts + shifts - part.query_starts[:-1])[part.owners]
        rows = jnp.where(index < part.num_tokens, rows, len(queries))
        own = queries[jnp.minimum(rows, len(queries) - 1)]
        settings = self.dtype, part, attention, KeyRange(ends=stops)
        return causal.at[rows].set(self.backend.paged_attention(own, state, *settings), mode="drop")

    def with_spans(self, spans: Ints) -> Self:
        return replace(self, spans=spans)

    def store(self, keys: Array, values: Array, state: State) -> State:
        new, dtype = self.written or self.batch, self.dtype
        return self.backend.reshape_and_cache(state, dtype, keys, values, new.slots, new.num_tokens)

    def convolve(
        self, x: Array, taps: Array, bias: Array | None, state: State, *, silu: bool
    ) -> tuple[Array, State]:
        assert self.state_slots
        where = self.batch.query_starts, self.state_slots
        return self.backend.causal_conv(x, taps, bias, state, *where, silu=silu)

    def delta_rule(self, inputs: DeltaInputs, state: State) -> tuple[Array, State]:
        assert self.state_slots
        where = self.batch.query_starts, self.state_slots
        return self.backend.gated_delta_rule(inputs, state, *where)

    def selective_scan(self, inputs: ScanInputs, state: State) -> tuple[Array, State]:
        assert self.state_slots
        where = self.batch.query_starts, self.state_slots
        return self.backend.selective_scan(inputs, state, *where)

    def lengths(self) -> Array:
        batch = self.batch
        if batch.planned_lens is None:
            return jnp.asarray(batch.context_lens)[batch.owners]
        return jnp.maximum(jnp.asarray(batch.planned_lens)[batch.owners], batch.positions + 1)

    def read(self) -> tuple[Half, Array]:
        """The tokens that are not `Batch.unread`, and each token's row among them, if any."""
        batch: Batch = jax.tree.map(jnp.asarray, self.batch)
        unread = jnp.asarray(batch.unread)
        part, rows = part_of(batch, unread, jnp.diff(batch.query_starts) - unread)
        places = jnp.arange(len(rows)) - (batch.query_starts - part.query_starts)[1:][batch.owners]
        return Half(rows, part.num_tokens, replace(self, batch=part)), jnp.maximum(places, 0)

    def encoding(self, kv_heads: int, head_dim: int) -> tuple[Self, State]:
        """Each sequence must be whole. The layers take turns with one small pool."""
        batch: Batch = jax.tree.map(jnp.asarray, self.batch)
        counts = jnp.diff(batch.query_starts)
        batch, num_blocks = in_scratch(batch, counts)
        spec = BlockSpec(batch.block_size, kv_heads, head_dim, self.dtype)
        block = self.backend.block_layout(spec)
        scratch = jnp.zeros((num_blocks, *block.shape), block.dtype)
        return replace(self, batch=batch, key_range=KeyRange(ends=counts)), scratch

    def split(self, tokens: Ints, marker: int, state: State) -> Halves:
        """A sequence's first step must have all the encoder's tokens.

        Their slots then hold the keys and values for the decoder's attention to them, and `state`
        has their number in the sequence's first block.
        """
        batch: Batch = jax.tree.map(jnp.asarray, self.batch)
        counts, seq, home = jnp.diff(batch.query_starts), batch.owners, batch.block_tables[:, 0]
        fresh = (counts > 0) & (counts == batch.context_lens)
        marks = jnp.where((tokens == marker) & (batch.positions > 0), batch.positions, 2**30)
        encoded = jnp.where(fresh, counts.at[seq].min(marks), 0)
        state = state.at[jnp.where(fresh, home, 0), 0].set(encoded.astype(state.dtype))
        lens = jnp.where(counts > 0, state[home, 0].astype(jnp.int32), 0)

        first, first_rows = part_of(batch, jnp.zeros_like(counts), encoded)
        second, second_rows = part_of(batch, encoded, counts - encoded)
        column = jnp.arange(len(tokens)) - batch.query_starts[seq] - encoded[seq]
        places = jnp.where(column >= 0, second.query_starts[seq] + column, -1)
        alone, scratch_blocks = in_scratch(first, encoded)
        encoder = replace(self, batch=alone, key_range=KeyRange(ends=encoded))
        decoder = replace(self, batch=second, key_range=KeyRange(firsts=lens))
        return Halves(
            Half(first_rows, first.num_tokens, encoder),
            Half(second_rows, second.num_tokens, decoder),
            replace(self, batch=second, key_range=KeyRange(ends=lens), written=first),
            places,
            scratch_blocks,
            state,
            only_decodes=batch.only_decodes,
        )


def in_scratch(batch: Batch, counts: Array, longest: int | None = None) -> tuple[Batch, int]:
    """The same tokens in a pool that lasts for this step, and the size of that pool."""
    size, tokens = batch.block_size, len(batch.tokens)
    num_blocks, own = 1 + tokens // size + min(len(counts), tokens), -(-counts // size)
    firsts, columns = 1 + running_total(own) - own, jnp.arange(-(-(longest or tokens) // size))
    tables = jnp.minimum(firsts[:, None] + columns, num_blocks - 1)
    slots = firsts[batch.owners] * size + batch.positions
    slots = jnp.where(jnp.arange(tokens) < batch.num_tokens, slots, 0)
    return replace(batch, slots=slots, context_lens=counts, block_tables=tables), num_blocks


def part_of(batch: Batch, skipped: Array, counts: Array) -> tuple[Batch, Array]:
    """Of each sequence, `counts` tokens after the `skipped`; and where in `batch` those lie."""
    index = jnp.arange(len(batch.tokens))
    part = replace(batch, query_starts=jnp.pad(running_total(counts), (1, 0)))
    real, shifts = index < part.num_tokens, (batch.query_starts - part.query_starts)[:-1] + skipped
    rows = jnp.where(real, index + shifts[part.owners], 0)
    positions, slots = (jnp.where(real, x[rows], 0) for x in (batch.positions, batch.slots))
    return replace(part, positions=positions, slots=slots), rows
