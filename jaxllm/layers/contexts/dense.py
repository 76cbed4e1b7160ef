"""The Context for `score`. It sees whole sequences and keeps no cache, so it has a gradient."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.layers.context import Angles, Half, Halves, State
from jaxllm.layers.probes import PATTERN, SCORES, Probes
from jaxllm.ops.backend import AttentionParams, Backend, DeltaInputs, KeyRange, ScanInputs
from jaxllm.ops.gradients import Reused
from jaxllm.ops.xla.attention import adjust_scores, matmul
from jaxllm.ops.xla.recurrent import causal_conv_rows, run_rows

Array = jax.Array
QUERY_ROWS = 256  # the most queries whose scores are in memory at once, in either pass


class Packing(NamedTuple):
    """Where rows hold several sequences each. The arrays are [rows, width]."""

    positions: Array  # of each token in its own sequence
    lengths: Array  # of that sequence


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    """Each sequence is a row of `width` tokens. Its padding comes last, so no token sees it."""

    backend: Backend = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    row_lengths: Array
    key_range: KeyRange = field(default_factory=KeyRange)
    sees_until: Array | None = None  # [rows, width] the end of the span that a token is in, or 0
    packing: Packing | None = None
    first_queries: Array | None = None  # [rows] their places, if only some tokens have a query

    is_float8 = False

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        state: State,
        attention: AttentionParams,
        angles: Angles | None = None,
        probes: Probes | None = None,
    ) -> tuple[Array, State]:
        queries, keys, values, state = attended(self.backend, queries, keys, values, state, angles)
        if attention.latent_dim:
            values = keys[..., : attention.latent_dim]
        _, kv_heads, head_dim = keys.shape
        k, v = (x.reshape(-1, self.width, *x.shape[1:]) for x in (keys, values))
        q = queries.reshape(len(k), len(queries) // len(k), kv_heads, -1, head_dim).swapaxes(0, 1)

        def attend(past: tuple[Array, Array], q: Array, places: Array) -> Array:
            k, v = past
            scores = matmul("tghqd,gshd->ghtqs", q, k) * attention.scale
            scores = _probed(probes, SCORES, self._masked(scores, places, attention))
            if attention.sinks is not None:
                sinks = attention.sinks.reshape(kv_heads, 1, -1, 1)
                scores = jnp.concatenate([scores, sinks + jnp.zeros_like(scores[..., :1])], axis=-1)
            weights = _probed(probes, PATTERN, _softmax(scores)[..., : self.width])
            return matmul("ghtqs,gshd->tghqd", weights.astype(v.dtype), v).astype(q.dtype)

        most = len(q) if probes else QUERY_ROWS
        mixed = in_chunks(self.backend, attend, most, (k, v), q, jnp.arange(len(q)))
        return mixed.swapaxes(0, 1).reshape(*queries.shape[:2], -1), state

    def _masked(self, scores: Array, places: Array, attention: AttentionParams) -> Array:
        """`adjust_scores`, for the queries at these places of each row."""
        keys = jnp.arange(self.width)
        until = None if self.sees_until is None else self.sees_until[:, places]
        own = places[None] if self.first_queries is None else self.first_queries[:, None] + places
        scores, _ = adjust_scores(scores, own, keys[None], attention, self.key_range, until)
        if self.packing is None:
            return scores
        firsts = places - self.packing.positions[:, places]
        return jnp.where(keys >= firsts[:, None, :, None, None], scores, -jnp.inf)

    def store(self, keys: Array, values: Array, state: State) -> State:
        return state

    def convolve(
        self, x: Array, taps: Array, bias: Array | None, state: State, *, silu: bool
    ) -> tuple[Array, State]:
        rows = x.reshape(-1, self.width, x.shape[1])
        return causal_conv_rows(rows, taps, bias, self._positions, silu=silu).reshape(
            x.shape
        ), state

    def delta_rule(self, inputs: DeltaInputs, state: State) -> tuple[Array, State]:
        return run_rows(inputs, self.width, self._positions), state

    def selective_scan(self, inputs: ScanInputs, state: State) -> tuple[Array, State]:
        return run_rows(inputs, self.width, self._positions), state

    def lengths(self) -> Array:
        if self.packing:
            return self.packing.lengths.ravel()
        return jnp.repeat(self.row_lengths, self.width)

    @property
    def _positions(self) -> Array | None:
        return self.packing.positions if self.packing else None

    def with_spans(self, spans: Ints) -> "Dense":
        (rows, starts, stops), places = jnp.asarray(spans).T[..., None], jnp.arange(self.width)
        ends = jnp.where((starts <= places) & (places < stops), stops, 0)
        until = jnp.zeros((len(self.row_lengths), self.width), ends.dtype).at[rows[:, 0]].max(ends)
        return replace(self, sees_until=until)

    def encoding(self, kv_heads: int, head_dim: int) -> tuple["Dense", State]:
        return replace(self, key_range=KeyRange(ends=self.row_lengths)), None

    def split(self, tokens: Ints, marker: int, state: State) -> Halves:
        """The encoder and the decoder both compute every token, and differ in the keys they see."""
        lens = encoder_lengths(tokens.reshape(-1, self.width), self.row_lengths, marker)
        rows, live = jnp.arange(len(tokens)), jnp.int32(len(tokens))
        return Halves(
            Half(rows, live, replace(self, key_range=KeyRange(ends=lens))),
            Half(rows, live, replace(self, key_range=KeyRange(firsts=lens))),
            replace(self, key_range=KeyRange(ends=lens)),
            jnp.where(rows % self.width >= lens[rows // self.width], rows, -1),
            0,
            state,
        )


def attended(
    backend: Backend, queries: Array, keys: Any, values: Any, state: State, angles: Angles | None
) -> tuple[Array, Array, Array, State]:
    """The queries, keys and values after any RoPE, and the state of a layer that has no cache."""
    if angles:
        queries, keys = backend.apply_rope(queries, keys, *angles, jnp.int32(len(keys)))
    if state is not None:  # a later layer shares these keys and values, or this one does
        keys, values = state = state or (keys, values)
    return queries, keys, values, state


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    """Its backward pass keeps nothing but the result."""
    return jax.nn.softmax(jnp.maximum(scores, -1e30))  # a query may see nothing


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights, change = _softmax(*primals), tangents[0]
    return weights, weights * (change - (weights * change).sum(axis=-1, keepdims=True))


def _probed(probes: Probes | None, name: str, x: Array) -> Array:
    """Shows x [rows, kv_heads, queries, heads of a KV head, keys] with one axis for all heads."""
    if probes is None:
        return x
    rows, kv_heads, queries, group, keys = x.shape
    shown = probes.by_row(name, x.swapaxes(2, 3).reshape(rows, -1, queries, keys))
    return shown.reshape(rows, kv_heads, group, queries, keys).swapaxes(2, 3)


def encoder_lengths(ids: Ints, lengths: Array, marker: int | None) -> Array:
    """Counts the encoder's tokens in each row of ids [..., L]."""
    if marker is None:
        return jnp.zeros_like(lengths)
    places = jnp.arange(ids.shape[-1])
    marks = jnp.where((ids == marker) & (places > 0), places, len(places))
    return jnp.minimum(marks.min(axis=-1), lengths)


def chunk_size(rows: int, most: int) -> int:
    """The size of the fewest equal chunks, of at most `most` rows each."""
    return -(-rows // -(-rows // most))


def in_chunks(
    backend: Backend, function: Callable[..., Array], most: int, shared: Any, *arrays: Array
) -> Array:
    """Computes function(shared, *arrays) for at most `most` rows at a time.

    The backward pass recomputes each chunk. The chunks' gradients for `shared` add up in float32.
    """
    if len(arrays[0]) <= most:
        return function(shared, *arrays)
    size, reused = chunk_size(len(arrays[0]), most), Reused.of(shared)

    @jax.checkpoint
    def run(chunk: list[Array]) -> Array:
        return function(reused.read(), *chunk)

    return backend.map_chunks(run, arrays, size)
