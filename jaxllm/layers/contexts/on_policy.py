"""The Context for on-policy scores: the values of decoding, and another Context's derivatives.

Each operation runs the paged kernels on whole sequences, in a cache that lasts for that operation.
With batch invariance, that gives every token the bits that it got when it was sampled.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp

from jaxllm import arrays
from jaxllm.batch import Batch, Ints
from jaxllm.layers.context import Angles, Context, Halves, State
from jaxllm.layers.contexts.dense import attended
from jaxllm.layers.contexts.forked import tokens_of
from jaxllm.layers.contexts.paged import Paged, in_scratch, part_of
from jaxllm.ops.backend import (
    AttentionParams,
    Backend,
    BlockSpec,
    DeltaInputs,
    KeyRange,
    ScanInputs,
)
from jaxllm.ops.gradients import with_derivative_of
from jaxllm.ops.straight_through import straight_through

Array = jax.Array


class Runs(NamedTuple):
    """Consecutive tokens of the forward pass, one run for each sequence. The arrays are [seqs]."""

    firsts: Array
    counts: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnPolicy:
    backend: Backend = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})  # of the keys and values
    num_blocks: int = field(metadata={"static": True})
    plain: Context
    batch: Batch  # the sequences end to end, each after a copy of any prompt that it shares
    sources: Array  # which token of the forward pass each of the batch's is
    skipped: Array  # [seqs] how many tokens, from each one's first, need no result from it
    key_range: KeyRange | None = None
    spans: Ints | None = None

    @classmethod
    def over(
        cls,
        backend: Backend,
        dtype: str,
        plain: Context,
        shared: Runs,
        own: Runs,
        *,
        block_size: int,
        most_tokens: int,
        longest: int,
    ) -> Self:
        """A sequence is its run of `shared` tokens, and then its `own`."""
        counts, index = shared.counts + own.counts, jnp.arange(most_tokens, dtype=jnp.int32)
        starts = jnp.pad(arrays.running_total(counts), (1, 0))
        seqs, real = arrays.owners(starts[1:], most_tokens), index < starts[-1]
        positions = jnp.where(real, index - starts[seqs], 0)
        past = positions - shared.counts[seqs]
        sources = jnp.where(past < 0, shared.firsts[seqs] + positions, own.firsts[seqs] + past)
        batch = Batch(positions, positions, positions, starts, counts, counts, block_size)
        batch, num_blocks = in_scratch(batch, counts, longest)
        sources = jnp.where(real, sources, 0)
        return cls(backend, dtype, num_blocks, plain, batch, sources, shared.counts)

    @property
    def is_float8(self) -> bool:
        return self._paged(self.batch).is_float8

    def attend(
        self,
        queries: Array,
        keys: Any,
        values: Any,
        state: State,
        attention: AttentionParams,
        angles: Angles | None = None,
    ) -> tuple[Array, State]:
        if state is not None:  # the keys that layers share are those after RoPE
            backend, inputs = straight_through(self.backend), (queries, keys, values, state, angles)
            (queries, keys, values, state), angles = attended(backend, *inputs), None
        run = _with_derivative(OnPolicy._attend, "attend", state_at=3)
        return run(self, queries, keys, values, attention, angles), state

    def _attend(
        self, q: Array, k: Array, v: Any, attention: AttentionParams, angles: Angles | None
    ) -> Array:
        count, backend, batch = len(q), self.backend, self.batch
        q, k, v, angles = jax.tree.map(lambda x: x[self.sources], (q, k, v, angles))
        _, kv_heads, head_dim = k.shape
        spec = BlockSpec(batch.block_size, kv_heads, head_dim, self.dtype, is_latent=v is None)
        block = backend.block_layout(spec)
        blocks = jnp.zeros((self.num_blocks, *block.shape), block.dtype)
        where = batch.slots, batch.num_tokens
        if angles:
            q, blocks = backend.rope_and_cache(blocks, self.dtype, (q, k, v), angles, *where)
        else:
            blocks = backend.reshape_and_cache(blocks, self.dtype, k, v, *where)
        part, rows = self._read()
        mixed, _ = self._paged(part).attend(q[rows], None, None, blocks, attention)
        return self._scatter(mixed, count)

    def store(self, keys: Array, values: Array, state: State) -> State:
        return state

    def convolve(
        self, x: Array, taps: Array, bias: Array | None, state: State, *, silu: bool
    ) -> tuple[Array, State]:
        run = _with_derivative(OnPolicy._convolve, "convolve", state_at=3, silu=silu)
        return run(self, x, taps, bias), state

    def _convolve(self, x: Array, taps: Array, bias: Array | None, *, silu: bool) -> Array:
        paged, states = self._recurrent(len(taps) - 1, x.shape[1])
        y, _ = paged.convolve(x[self.sources], taps, bias, states, silu=silu)
        return self._scatter(y[self._read()[1]], len(x))

    def delta_rule(self, inputs: DeltaInputs, state: State) -> tuple[Array, State]:
        return _with_derivative(OnPolicy._scan, "delta_rule", state_at=1)(self, inputs), state

    def selective_scan(self, inputs: ScanInputs, state: State) -> tuple[Array, State]:
        return _with_derivative(OnPolicy._scan, "selective_scan", state_at=1)(self, inputs), state

    def _scan(self, inputs: DeltaInputs | ScanInputs) -> Array:
        count, heads, value_dim = inputs.values.shape
        paged, states = self._recurrent(heads, inputs.keys.shape[2], value_dim)
        scan = paged.delta_rule if isinstance(inputs, DeltaInputs) else paged.selective_scan
        y, _ = scan(tokens_of(inputs, self.sources), states)
        return self._scatter(y[self._read()[1]], count)

    def lengths(self) -> Array:
        return self.plain.lengths()

    def with_spans(self, spans: Ints) -> Self:
        return replace(self, plain=self.plain.with_spans(spans), spans=spans)

    def encoding(self, kv_heads: int, head_dim: int) -> NoReturn:
        raise NotImplementedError("an encoder samples nothing")

    def split(self, tokens: Ints, marker: int, state: State) -> Halves:
        halves = self.plain.split(tokens, marker, state)

        def wrap(plain: Any, skips: bool) -> OnPolicy:
            firsts, ends = plain.key_range
            skipped = (ends if firsts is None else firsts) if skips else self.skipped
            return replace(self, plain=plain, key_range=plain.key_range, skipped=skipped)

        return halves._replace(
            encoder=halves.encoder._replace(context=wrap(halves.encoder.context, skips=False)),
            decoder=halves.decoder._replace(context=wrap(halves.decoder.context, skips=True)),
            across=wrap(halves.across, skips=True),
        )

    def _paged(self, batch: Batch) -> Paged:
        return Paged(self.backend, self.dtype, batch, key_range=self.key_range, spans=self.spans)

    def _recurrent(self, *shape: int) -> tuple[Paged, Array]:
        """A context in which each sequence has a slot of its own, and room for those states."""
        slots = 1 + jnp.arange(len(self.skipped), dtype=jnp.int32)
        paged = replace(self._paged(self.batch), state_slots=self.batch.state_in_slots(slots))
        return paged, self.backend.allocate((1 + len(slots), *shape), jnp.float32)

    def _read(self) -> tuple[Batch, Array]:
        """The tokens that are not skipped, and where they are in the whole batch."""
        counts = jnp.asarray(self.batch.context_lens)
        skipped = jnp.minimum(self.skipped, counts)
        return part_of(self.batch, skipped, counts - skipped)

    def _scatter(self, results: Array, count: int) -> Array:
        """Puts those tokens' results in the order of the forward pass, with zeros for the rest."""
        part, rows = self._read()
        targets = jnp.where(jnp.arange(len(rows)) < part.num_tokens, self.sources[rows], count)
        places = jnp.full(count, len(rows)).at[targets].set(jnp.arange(len(rows)), mode="drop")
        return results.at[places].get(mode="fill", fill_value=0)


def _with_derivative(
    kernels: Callable[..., Array], method: str, state_at: int, **static: Any
) -> Callable[..., Array]:
    """Gives an operation the derivative of the plain Context's method, which also takes a state."""

    def plain(context: OnPolicy, *inputs: Any) -> Any:
        with_state = *inputs[:state_at], None, *inputs[state_at:]
        return getattr(context.plain, method)(*with_state, **static)[0]

    both: Callable[..., Array] = with_derivative_of(plain, functools.partial(kernels, **static))
    return both
