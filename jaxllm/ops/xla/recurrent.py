"""The recurrent operations in plain JAX: a causal convolution, the delta rule and Mamba-2's scan.

Each has a form for a ragged batch over a pool of states, and a differentiable one for whole rows.
The scan is the delta rule without its correction, so the two share their code.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm import arrays
from jaxllm.batch import Ints, StateSlots
from jaxllm.ops.backend import DeltaInputs, ScanInputs
from jaxllm.ops.xla.attention import matmul

Array = jax.Array
Inputs = DeltaInputs | ScanInputs
CHUNK = 64  # tokens of one sequence that are taken together, in matrix form
FORGET = -1e4  # a log decay that leaves nothing, and is finite, so that zero times it is zero
DECODE_GROUP = 4  # single-token sequences whose states are out of the pool at one time


def causal_conv(
    x: Array,
    taps: Array,
    bias: Array | None,
    states: Array,
    query_starts: Ints,
    slots: StateSlots,
    *,
    silu: bool,
) -> tuple[Array, Array]:
    """It has no loop and no index out of range, so that a Metal plugin can run it.

    XLA updates the pool in place, except with two taps in a step that has room for only one token.
    """
    x, states, query_starts = map(jnp.asarray, (x, states, query_starts))
    kept, tokens = len(taps) - 1, jnp.arange(len(x))
    seq, live = arrays.owners(query_starts[1:], len(x))[:, None], tokens < query_starts[-1]
    rows = tokens[:, None] + jnp.arange(-kept, 1)
    columns = rows - query_starts[seq]  # negative for the tokens of earlier steps
    earlier = _read(states, slots.reads)[seq, jnp.clip(kept + columns, 0, kept - 1)]
    windows = jnp.where((columns >= 0)[..., None], x[jnp.maximum(rows, 0)], earlier)
    y = _convolve([windows[:, tap] for tap in range(kept + 1)], taps, bias, silu)
    states = states.at[jnp.where(live, slots.writes, 0)].set(windows[:, 1:])
    return jnp.where(live[:, None], y, 0).astype(x.dtype), states


def causal_conv_rows(
    x: Array, taps: Array, bias: Array | None, positions: Array | None = None, *, silu: bool
) -> Array:
    """Convolves rows [rows, tokens, channels]. With `positions`, each has several sequences."""
    padded = jnp.pad(x.astype(jnp.float32), ((0, 0), (len(taps) - 1, 0), (0, 0)))
    shifted = [padded[:, tap : tap + x.shape[1]] for tap in range(len(taps))]
    if positions is not None:
        behind = zip(reversed(range(len(taps))), shifted, strict=True)
        shifted = [jnp.where(positions[..., None] >= distance, y, 0) for distance, y in behind]
    return _convolve(shifted, taps, bias, silu).astype(x.dtype)


def _convolve(shifted: Sequence[Array], taps: Array, bias: Array | None, silu: bool) -> Array:
    y: Array = functools.reduce(jnp.add, (x * taps[tap] for tap, x in enumerate(shifted)))
    y = y if bias is None else y + bias.astype(jnp.float32)
    return jax.nn.silu(y) if silu else y


def _read(states: Array, slots: Ints) -> Array:
    """The states in these slots, with zeros for slot 0."""
    return jnp.where((slots > 0).reshape(-1, *[1] * (states.ndim - 1)), states[slots], 0)


class _Tokens(NamedTuple):
    """The inputs in float32, after any norms and gates, for each value head."""

    queries: Array  # [tokens, heads, key_dim]
    keys: Array
    values: Array  # [tokens, heads, value_dim]
    log_decay: Array  # [tokens, heads]
    beta: Array | None  # the delta rule's
    bypass: Array | None = None  # like the values: what the scan adds to its output

    @classmethod
    def take(cls, inputs: Inputs, rows: Array, real: Array) -> Self:
        """Takes these rows. One that is not `real` becomes a token that leaves the state alone."""

        def take(x: Array) -> Array:
            own = x[jnp.where(real, rows, 0)].astype(jnp.float32)
            return jnp.where(real.reshape(-1, *[1] * (x.ndim - 1)), own, 0)

        return cls.of(jax.tree.map(lambda x: take(x) if x.ndim > 1 else x, inputs), real)

    @classmethod
    def of(cls, inputs: Inputs, real: Array | bool = True) -> Self:
        inputs = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
        values, group = inputs.values, inputs.values.shape[1] // inputs.keys.shape[1]
        queries, keys = (jnp.repeat(x, group, axis=1) for x in inputs[:2])
        step = jax.nn.softplus(inputs[3] + inputs.dt_bias)
        log_decay = jnp.where(jnp.reshape(real, (-1, 1)), -jnp.exp(inputs.a_log) * step, 0)
        if isinstance(inputs, ScanInputs):
            bypass = values * inputs.skip[:, None]
            return cls(queries, keys, values * step[..., None], log_decay, None, bypass)
        queries, keys = (
            x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (queries, keys)
        )
        scale = keys.shape[-1] ** -0.5
        return cls(queries * scale, keys, values, log_decay, jax.nn.sigmoid(inputs.b))


def update_states(
    inputs: Inputs, states: Array, query_starts: Ints, slots: StateSlots
) -> tuple[Array, Array]:
    """The delta rule or the scan. Its loops run as often as the batch needs, and work in place."""
    inputs, states, starts, slots = jax.tree.map(jnp.asarray, (inputs, states, query_starts, slots))
    carry = _decode(inputs, starts, slots, (jnp.zeros_like(inputs.values), states))
    return _prefill(inputs, starts, slots, carry) if len(inputs.values) > 1 else carry


def _decode(
    inputs: Inputs, starts: Array, slots: StateSlots, carry: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Steps the sequences that have one token, a group of them at a time."""
    tokens, is_decode = len(inputs.values), jnp.diff(starts) == 1
    size, count = min(DECODE_GROUP, tokens, len(is_decode)), is_decode.sum()
    (order,) = jnp.nonzero(is_decode, size=len(is_decode) + size, fill_value=0)

    def step_group(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, states = carry
        places = index * size + jnp.arange(size)
        seqs, real = order[places], places < count
        rows = jnp.where(real, starts[seqs], tokens)
        y, new = _step(_Tokens.take(inputs, rows, real), _read(states, slots.reads[seqs]))
        targets = jnp.where(real, slots.writes[starts[seqs]], 0)
        return out.at[rows].set(y.astype(out.dtype), mode="drop"), states.at[targets].set(new)

    result: tuple[Array, Array] = lax.fori_loop(0, -(-count // size), step_group, carry)
    return result


def _prefill(
    inputs: Inputs, starts: Array, slots: StateSlots, carry: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Takes the longer sequences in chunks, each of which ends at the latest at a write.

    After a chunk with no write, the null slot carries the state over to the next chunk.
    """
    tokens, (reads, writes) = len(inputs.values), slots
    index, size = jnp.arange(tokens), min(CHUNK, tokens)
    owners = arrays.owners(starts[1:], tokens)
    is_prefill = (jnp.diff(starts)[owners] > 1) & (index < starts[-1])
    ends_chunk = jnp.logical_or(writes > 0, index + 1 == starts[owners + 1])

    def first_from(start: Array | int, flags: Array) -> Array:
        return jnp.where(flags & (index >= start), index, tokens).min()

    def run_chunk(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, out, states = loop
        last, seq = jnp.minimum(first_from(first, ends_chunk), first + size - 1), owners[first]
        rows, is_first = first + jnp.arange(size), first == starts[seq]
        slot = jnp.where(is_first, reads[seq], writes[first - 1])
        state = jnp.where(is_first & (slot == 0), 0, states[slot])
        y, state = _chunk(_Tokens.take(inputs, rows, rows <= last), state)
        out = out.at[jnp.where(rows <= last, rows, tokens)].set(y.astype(out.dtype), mode="drop")
        states = lax.dynamic_update_index_in_dim(states, state, writes[last], 0)
        return first_from(last + 1, is_prefill), out, states

    start = first_from(0, is_prefill), *carry
    _, out, states = lax.while_loop(lambda loop: loop[0] < tokens, run_chunk, start)
    return out, states


def run_rows(inputs: Inputs, width: int, positions: Array | None = None) -> Array:
    """Runs rows of `width` tokens each, which lie end to end.

    With `positions`, the state starts anew at each 0 among them. The backward pass keeps one state
    for each chunk, and recomputes the rest.
    """
    tokens, heads, value_dim = inputs.values.shape
    size, constants = min(CHUNK, width), [x.astype(jnp.float32) for x in inputs if x.ndim == 1]

    @jax.checkpoint
    def run_chunk(state: Array, chunk: list[Array]) -> tuple[Array, Array]:
        *own, is_first = chunk
        taken = _Tokens.of(type(inputs)(*own, *constants))
        log_decay = jnp.where(is_first[:, None], FORGET, taken.log_decay)
        y, state = _chunk(taken._replace(log_decay=log_decay), state)
        return state, y.astype(inputs.values.dtype)

    def run_row(row: list[Array]) -> Array:
        padded = (jnp.pad(x, [(0, -width % size)] + [(0, 0)] * (x.ndim - 1)) for x in row)
        chunks = [x.reshape(-1, size, *x.shape[1:]) for x in padded]
        zeros = jnp.zeros((heads, inputs.keys.shape[2], value_dim), jnp.float32)
        y: Array = lax.scan(run_chunk, zeros, chunks)[1]
        return y.reshape(-1, heads, value_dim)[:width]

    rows = [x.reshape(tokens // width, width, *x.shape[1:]) for x in inputs if x.ndim > 1]
    is_first = jnp.zeros(rows[0].shape[:2], bool) if positions is None else positions == 0
    return jax.vmap(run_row)([*rows, is_first]).reshape(inputs.values.shape)


def _step(token: _Tokens, states: Array) -> tuple[Array, Array]:
    """One token of each sequence, with their states [seqs, heads, key_dim, value_dim].

    One matmul reads the old state for both the key and the query. With plain sums in its place, XLA
    would fuse the read of a lone state into its write, and then copy the whole pool to be safe.
    """
    queries, keys, values, log_decay, beta, bypass = token
    decay = jnp.exp(log_decay)[..., None]
    reads = matmul("shnk,shkv->shnv", jnp.stack([keys, queries], axis=2), states)
    if beta is None:  # the zero makes the scan's write wait for that matmul too
        update = values + 0 * reads[:, :, 0]
    else:
        update = beta[..., None] * (values - decay * reads[:, :, 0])
    y = decay * reads[:, :, 1] + (queries * keys).sum(axis=-1, keepdims=True) * update
    states = decay[..., None] * states + keys[..., None] * update[:, :, None]
    return y if bypass is None else y + bypass, states


def _chunk(tokens: _Tokens, state: Array) -> tuple[Array, Array]:
    """Consecutive tokens of one sequence, with the state [heads, key_dim, value_dim] before them.

    Token t adds outer(key[t], update[t]) to the state. In the delta rule an update is linear in
    those of the earlier tokens, so all come from one triangular system. The rest is matmuls.
    """
    queries, keys, updates, log_decay, beta, bypass = jax.tree.map(
        lambda x: x.swapaxes(0, 1), tokens
    )
    up_to = jnp.tri(keys.shape[1], dtype=jnp.float32)
    before = jnp.tril(up_to, -1)
    # How much is left at token t of the first state, and of what token s added. Each exponent is
    # a sum of its own, because a difference of two running totals would cancel after a fast decay.
    from_start = jnp.exp(matmul("tm,hm->ht", up_to, log_decay))[..., None]
    between = jnp.exp(matmul("tm,hms->hts", up_to, log_decay[..., None] * before)) * up_to

    recalled = matmul("htk,hkv->htv", queries, state)
    if beta is None:  # as in `_step`
        updates += 0 * recalled
    else:
        overlaps = beta[..., None] * matmul("htk,hsk->hts", keys, keys) * between
        errors = beta[..., None] * (updates - from_start * matmul("htk,hkv->htv", keys, state))
        updates = matmul("hts,hsv->htv", _unit_lower_inverse(overlaps), errors)

    scores = matmul("htk,hsk->hts", queries, keys) * between
    y = from_start * recalled + matmul("hts,hsv->htv", scores, updates)
    y = y if bypass is None else y + bypass
    added = matmul("hsk,hsv->hkv", keys * between[:, -1, :, None], updates)
    return y.swapaxes(0, 1), from_start[:, -1:] * state + added


def _unit_lower_inverse(matrices: Array) -> Array:
    """The inverse of each matrix, taken to have ones on its diagonal and zeros above it.

    Each pass joins pairs of inverted diagonal blocks. Unlike a power series, this stays accurate
    when keys repeat.
    """
    rows, columns = np.indices(matrices.shape[1:])

    def corners(size: int) -> Array:
        """The lower left quarter of each diagonal block of twice this size."""
        return jnp.where((rows > columns) & ((rows ^ columns) // size == 1), matrices, 0)

    inverse = jnp.eye(len(rows), dtype=jnp.float32) - corners(1)
    for level in range(1, (len(rows) - 1).bit_length()):
        product = matmul("hij,hjk->hik", corners(2**level), inverse)
        inverse -= matmul("hij,hjk->hik", inverse, product)
    return inverse
