"""Ragged problems for the recurrent operations, with their answers worked out in float64."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm.batch import StateSlots
from jaxllm.ops.backend import DeltaInputs, ScanInputs

Floats = NDArray[Any]
Advance = Callable[[int, Floats], tuple[Floats, Floats]]  # (token, state) -> (output, state)


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    length: int
    read: int
    writes: dict[int, int]  # the slot that gets the state after so many of its tokens


def lay_out(chunks: Sequence[Chunk], tokens: int, seqs: int) -> tuple[Floats, StateSlots]:
    """Returns the query starts and the slots of a step that is padded to `tokens` and `seqs`."""
    counts, reads, writes = (np.zeros(size, np.int32) for size in (seqs + 1, seqs, tokens))
    for seq, chunk in enumerate(chunks):
        for count, slot in chunk.writes.items():
            writes[counts.sum() + count - 1] = slot
        counts[seq + 1], reads[seq] = chunk.length, chunk.read
    return counts.cumsum(dtype=np.int32), StateSlots(reads, writes)


def expected_conv(
    x: Floats,
    taps: Floats,
    bias: Floats | None,
    states: Floats,
    query_starts: Floats,
    slots: StateSlots,
    *,
    silu: bool,
) -> tuple[Floats, Floats]:
    def advance(token: int, state: Floats) -> tuple[Floats, Floats]:
        window = np.vstack([state, x[token].astype(float)])
        y = (window * taps).sum(axis=0) + (0 if bias is None else bias)
        return y / (1 + np.exp(-y)) if silu else y, window[1:]

    return _run(advance, x.shape, states, query_starts, slots)


def expected_delta_rule(
    inputs: DeltaInputs, states: Floats, query_starts: Floats, slots: StateSlots
) -> tuple[Floats, Floats]:
    queries, keys, values, a, b, a_log, dt_bias = (np.asarray(x).astype(float) for x in inputs)

    def unit(x: Floats) -> Floats:
        scaled: Floats = x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6)
        return scaled.repeat(len(a_log) // len(x), axis=0)[..., None]

    def advance(token: int, state: Floats) -> tuple[Floats, Floats]:
        decay = np.exp(-np.exp(a_log) * np.logaddexp(0, a[token] + dt_bias))
        key, state = unit(keys[token]), state * decay[:, None, None]
        error = values[token] - (key * state).sum(axis=1)
        state = state + key * (error / (1 + np.exp(-b[token, :, None])))[:, None]
        return (unit(queries[token]) * state).sum(axis=1) / keys.shape[2] ** 0.5, state

    return _run(advance, values.shape, states, query_starts, slots)


def expected_scan(
    inputs: ScanInputs, states: Floats, query_starts: Floats, slots: StateSlots
) -> tuple[Floats, Floats]:
    queries, keys, values, dt, a_log, dt_bias, skip = (np.asarray(x).astype(float) for x in inputs)

    def advance(token: int, state: Floats) -> tuple[Floats, Floats]:
        query, key = (x[token].repeat(len(skip) // x.shape[1], axis=0) for x in (queries, keys))
        step = np.logaddexp(0, dt[token] + dt_bias)[:, None, None]
        state = state * np.exp(-np.exp(a_log)[:, None, None] * step)
        state = state + step * key[..., None] * values[token][:, None]
        return (query[..., None] * state).sum(axis=1) + skip[:, None] * values[token], state

    return _run(advance, values.shape, states, query_starts, slots)


def _run(
    advance: Advance, shape: Sequence[int], states: Floats, starts: Floats, slots: StateSlots
) -> tuple[Floats, Floats]:
    out, after = np.zeros(shape), states.astype(float)
    for seq, read in enumerate(slots.reads):
        state = states[read].astype(float) if read else np.zeros(states.shape[1:])
        for token in range(starts[seq], starts[seq + 1]):
            out[token], state = advance(token, state)
            after[slots.writes[token]] = state
    return out, after


def random_delta_inputs(
    tokens: int, key_heads: int, key_dim: int, heads: int, value_dim: int
) -> Any:
    """The first head remembers thousands of tokens, and the last forgets within one or two."""
    rng = np.random.default_rng(0)
    queries, keys = rng.standard_normal((2, tokens, key_heads, key_dim), np.float32)
    values = rng.standard_normal((tokens, heads, value_dim), np.float32)
    a, b = 2 * rng.standard_normal((2, tokens, heads), np.float32)
    a_log, dt_bias = np.linspace((-8, -1), (2.5, 1), heads, dtype=np.float32).T
    fields: Any = queries, keys, values, a, b, a_log, dt_bias
    return DeltaInputs(*fields)


def random_scan_inputs(tokens: int, groups: int, state_dim: int, heads: int, head_dim: int) -> Any:
    given = random_delta_inputs(tokens, groups, state_dim, heads, head_dim)
    queries, keys = given.queries / state_dim**0.5, given.keys / state_dim**0.5
    return ScanInputs(queries, keys, given.values, given.a, given.a_log, given.dt_bias, given.b[0])


def recurrent_cases(backend: Any, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Yields each operation's name, a function, its inputs and its expected results.

    The step has a prompt with a checkpoint, a fresh sequence, a decode in place, and padding.
    """
    rng = np.random.default_rng(0)
    chunks = [Chunk(90, 1, {16: 2, 90: 3}), Chunk(2, 0, {2: 4}), Chunk(1, 5, {1: 5})]
    step = lay_out(chunks, tokens=96, seqs=4)

    def case(name: str, expected: Any, inputs: Any, *state: int, **settings: Any) -> Any:
        def run(*arrays: Any) -> Any:
            out, states = getattr(backend, name)(*arrays, **settings)
            return out, states[1:]  # the null slot may hold anything

        arrays = *inputs, rng.standard_normal((6, *state), np.float32), *step
        out, states = expected(*arrays, **settings)
        return name, run, arrays, out, states[1:]

    if "causal_conv" in names:
        x, taps, bias = np.split(rng.standard_normal((101, 128), np.float32), [96, 100])
        yield case("causal_conv", expected_conv, (x, taps, bias[0]), 3, 128, silu=True)
    if "gated_delta_rule" in names:
        inputs = random_delta_inputs(96, 1, 128, 2, 128)
        yield case("gated_delta_rule", expected_delta_rule, [inputs], 2, 128, 128)
    if "selective_scan" in names:
        inputs = random_scan_inputs(96, 1, 128, 2, 64)
        yield case("selective_scan", expected_scan, [inputs], 2, 128, 64)
