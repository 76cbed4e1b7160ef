"""The programs that make up a step, as pure functions with abstract arguments.

The forward pass is compiled for each token bucket, and the head with the sampler for each row
bucket. Block tables live on the device, a row for each running sequence: sending them would cost
megabytes a step. The forward pass enters the blocks that its own tokens go to.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.cache import PagedKVCache
from jaxllm.engine.step_inputs import (
    ForwardInputs,
    forward_inputs,
    head_inputs,
    pack,
    unpack,
)
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.backend import BlockSpec
from jaxllm.sampling import sample


@dataclass(frozen=True)
class Sizes:
    block_specs: list[BlockSpec]
    num_blocks: int  # not counting the null block
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

    @property
    def block_size(self) -> int:
        return self.block_specs[0].block_size

    @property
    def max_blocks(self) -> int:
        return -(-self.max_model_len // self.block_size)


class State(NamedTuple):
    """What stays on the device from step to step."""

    cache: PagedKVCache
    tables: jax.Array  # [max_num_seqs + 1, max_blocks]; padding writes to the last row
    hidden: jax.Array  # [max_num_seqs, hidden_size]; the forward pass leaves the head's input here


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()

    def lower(self) -> jax.stages.Lowered:
        return jax.jit(self.function, donate_argnums=self.donated).lower(*self.arguments)


class Programs:
    def __init__(self, model: Decoder, params: Params, sizes: Sizes) -> None:
        """Only the shapes of `params` matter."""
        self._model, self._params, self._sizes = model, params, sizes
        self._state = jax.eval_shape(self.new_state)
        self.token_buckets = model.backend.buckets(sizes.max_num_batched_tokens)
        self.row_buckets = model.backend.buckets(sizes.max_num_seqs)

    def new_state(self) -> State:
        sizes = self._sizes
        blocks = sizes.num_blocks + 1
        cache = PagedKVCache.create(self._model.backend, sizes.block_specs, blocks, lazy=True)
        tables = jnp.zeros((sizes.max_num_seqs + 1, sizes.max_blocks), jnp.int32)
        hidden = jnp.zeros((sizes.max_num_seqs, self._model.config.hidden_size), jnp.float32)
        return State(cache, tables, hidden)

    def seqs_for(self, tokens: int) -> int:
        """How many sequences a token bucket has room for."""
        return fit(self.row_buckets, min(tokens, self._sizes.max_num_seqs))

    def forward(self, tokens: int) -> Program:
        """(weights, state, packed ForwardInputs) -> state."""
        # Weights come flat: walking their tree on every call would cost a small model dearly.
        weights, tree = jax.tree.flatten(self._params)
        empty = forward_inputs([], self._sizes.block_size, tokens, self.seqs_for(tokens))

        def forward(weights: list[jax.Array], state: State, packed: jax.Array) -> State:
            params = jax.tree.unflatten(tree, weights)
            return _forward(self._model, params, state, unpack(packed, empty))

        return Program(forward, (weights, self._state, pack(empty)), donated=(1,))

    def head(self, rows: int) -> Program:
        """(the head's params, hidden, packed HeadInputs) -> tokens over their logprobs' bits."""
        model, empty = self._model, head_inputs([], rows)

        def head(params: Params, hidden: jax.Array, packed: jax.Array) -> jax.Array:
            inputs = unpack(packed, empty)
            live = jnp.asarray(inputs.live)
            logits: Any = model.apply({"params": params}, hidden[:rows], live, method="logits")
            tokens, logprobs = sample(model.backend, logits, inputs.settings, live)
            return jnp.stack([tokens, logprobs.view(jnp.int32)])

        params = {model.head_name: self._params[model.head_name]}
        return Program(head, (params, self._state.hidden, pack(empty)))

    def set_table(self) -> Program:
        """(tables, a row's index followed by its blocks) -> tables."""

        def set_table(tables: jax.Array, row: jax.Array) -> jax.Array:
            return tables.at[row[0]].set(row[1:])

        row = jax.ShapeDtypeStruct((1 + self._sizes.max_blocks,), jnp.int32)
        return Program(set_table, (self._state.tables, row), donated=(0,))

    def working_bytes(self) -> int:
        """What the largest step needs beside the weights and the pool, by XLA's own analysis."""
        largest = self.forward(self.token_buckets[-1]), self.head(self.row_buckets[-1])
        analyses: list[Any] = [program.lower().compile().memory_analysis() for program in largest]
        kept = sum(x.size * x.dtype.itemsize for x in (self._state.tables, self._state.hidden))
        # Both count, since the head is enqueued while the forward pass still runs.
        return int(kept) + sum(
            int(a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes)
            for a in analyses
        )


def fit(buckets: list[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]


def _forward(model: Decoder, params: Params, state: State, inputs: ForwardInputs) -> State:
    batch, size = inputs.batch, state.cache.block_size
    seq = (batch.query_starts[1:] <= jnp.arange(len(batch.tokens))[:, None]).sum(axis=1)
    rows = jnp.append(inputs.table_rows, len(state.tables) - 1)[seq]
    tables = state.tables.at[rows, batch.positions // size].set(batch.slots // size)
    batch = replace(batch, block_tables=tables[inputs.table_rows])
    outputs: Any = model.apply({"params": params}, batch, state.cache)
    hidden, cache = outputs
    wanted = hidden[inputs.wanted]
    return State(cache, tables, jax.lax.dynamic_update_slice(state.hidden, wanted, (0, 0)))
