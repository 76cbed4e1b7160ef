"""The causal convolution, the gated delta rule and Mamba-2's scan, each alone against float64."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.ops.backend import DeltaInputs, ScanInputs
from jaxllm.ops.self_check import recurrent
from jaxllm.ops.self_check.check import TOLERANCE
from jaxllm.ops.self_check.recurrent import Chunk, lay_out
from jaxllm.ops.self_check.trials import trials
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla import recurrent as xla_recurrent
from tests.ops import conformance

OPERATIONS = "causal_conv", "gated_delta_rule", "selective_scan"
TOKENS, SEQS, SLOTS = 176, 12, 24
# Slots 1 to 8 hold states. The others have never been written, and hold NaN.
STEPS = {
    "mixed": [
        Chunk(1, 1, {1: 1}),
        Chunk(150, 2, {8: 9, 16: 10, 149: 11, 150: 2}),
        Chunk(0, 0, {}),
        Chunk(2, 0, {2: 12}),
        Chunk(1, 0, {1: 13}),
        Chunk(9, 3, {1: 3, 9: 14}),
        Chunk(3, 4, {3: 15}),
        Chunk(1, 4, {1: 16}),
    ],
    "decodes": [Chunk(1, slot, {1: slot}) for slot in (5, 1, 8, 2, 7, 3, 6)],
    "no padding": [Chunk(TOKENS - 11, 0, {TOKENS - 11: 9})]
    + [Chunk(1, 1, {1: 10 + seq}) for seq in range(11)],
    "nothing": [],
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class Convolution:
    def __init__(self, channels, num_taps, has_bias, silu):
        self.rows, self.state_shape = [normal(TOKENS, channels)], (num_taps - 1, channels)
        self.weights = normal(num_taps, channels), normal(channels) if has_bias else None
        self.expected = functools.partial(recurrent.expected_conv, silu=silu)
        self.operation = lambda backend: functools.partial(backend.causal_conv, silu=silu)

    def inputs(self, rows):
        return *rows, *self.weights


class DeltaRule:
    def __init__(self, key_heads, key_dim, heads, value_dim):
        inputs = recurrent.random_delta_inputs(TOKENS, key_heads, key_dim, heads, value_dim)
        inputs.keys[20:90] = inputs.keys[20]  # repeats make the chunk's system hard to solve
        inputs.keys[5] = inputs.queries[6] = 0
        inputs.a[30], inputs.b[31], inputs.b[32:90] = 200, -200, 9
        self.rows, self.weights = inputs[:5], inputs[5:]
        self.state_shape = heads, key_dim, value_dim
        self.expected = recurrent.expected_delta_rule
        self.operation = lambda backend: backend.gated_delta_rule

    def inputs(self, rows):
        return [DeltaInputs(*rows, *self.weights)]


class Scan:
    def __init__(self, groups, state_dim, heads, head_dim):
        inputs = recurrent.random_scan_inputs(TOKENS, groups, state_dim, heads, head_dim)
        self.rows, self.weights = inputs[:4], inputs[4:]
        self.state_shape = heads, state_dim, head_dim
        self.expected = recurrent.expected_scan
        self.operation = lambda backend: backend.selective_scan

    def inputs(self, rows):
        return [ScanInputs(*rows, *self.weights)]


CASES = {
    "conv of 4 with silu": Convolution(300, 4, False, True),
    "conv of 2 with a bias": Convolution(7, 2, True, False),
    "delta rule": DeltaRule(2, 19, 6, 53),
    "delta rule of whole vectors": DeltaRule(1, 19, 2, 48),
    "scan": Scan(2, 19, 4, 75),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def pool(case):
    states = normal(SLOTS, *case.state_shape)
    states[0] = states[9:] = np.nan
    return states


def arguments(case, chunks, states, order=slice(None)):
    """The step takes the case's tokens in this order, and its padding is NaN."""
    starts, slots = lay_out(chunks, TOKENS, SEQS)
    rows = [np.full_like(x, np.nan) for x in case.rows]
    for padded, x in zip(rows, case.rows, strict=True):
        padded[: starts[-1]] = x[order][: starts[-1]]
    return *case.inputs(rows), states, starts, slots


@every_case
def test_outputs_and_states_equal_float64(backend, case):
    operation = jax.jit(case.operation(backend))
    for name, chunks in STEPS.items():
        inputs = arguments(case, chunks, pool(case))
        (out, states), (right_out, right_states) = operation(*inputs), case.expected(*inputs)
        assert np.isfinite(right_out).all()
        np.testing.assert_allclose(out, right_out, atol=2e-5, err_msg=name)
        np.testing.assert_allclose(states[1:], right_states[1:], atol=2e-5, err_msg=name)


@every_case
def test_a_sequence_of_nan_spoils_no_other(backend, case):
    operation, states = jax.jit(case.operation(backend)), pool(case)
    chunks = [Chunk(70, 1, {70: 1}), Chunk(1, 2, {1: 2}), Chunk(5, 0, {5: 3}), Chunk(1, 4, {1: 4})]
    inputs = arguments(case, chunks, states)
    clean, clean_states = map(np.array, operation(*inputs))
    for x in jax.tree.leaves(inputs)[: len(case.rows)]:
        x[:71] = np.nan
    out, states = operation(*inputs)
    assert np.isnan(out[:71]).all()
    np.testing.assert_array_equal(out[71:], clean[71:])
    np.testing.assert_array_equal(states[3:], clean_states[3:])


@every_case
def test_the_cpu_kernels_are_batch_invariant(backend, kernels, case):
    """A token's bits depend neither on the cuts, nor on other sequences, nor on the threads."""
    if backend.name != "cpu":
        pytest.skip("only the cpu backend is batch invariant")
    operation = jax.jit(case.operation(backend))
    whole, kept = operation(*arguments(case, [Chunk(60, 0, {16: 10, 60: 9})], pool(case)))
    states, first = pool(case), 0
    for others, count in enumerate([1, 2, 13, 1, 1, 35, 7]):
        kernels.configure(kernels.isa, 1 + others % 4)
        chunks = [Chunk(others, 1, {others: 1} if others else {})]
        chunks.append(Chunk(count, 9 if first else 0, {count: 9}))
        order = np.r_[100 : 100 + others, first : first + count]
        out, states = operation(*arguments(case, chunks, states, order))
        np.testing.assert_array_equal(out[others : others + count], whole[first : first + count])
        first += count
        if first == 16:
            np.testing.assert_array_equal(states[9], kept[10])
    np.testing.assert_array_equal(states[9], kept[9])


@every_case
def test_the_cpu_kernels_refuse_a_slot_outside_the_pool(backend, case):
    if backend.name != "cpu":
        pytest.skip("only the cpu backend checks indices")
    for chunk in (Chunk(2, SLOTS, {2: 1}), Chunk(2, 1, {2: -1})):
        with pytest.raises(Exception, match=r"state slot -?\d+ is outside 0 to 23"):
            np.asarray(case.operation(backend)(*arguments(case, [chunk], pool(case)))[0])


@pytest.mark.parametrize("case", [Convolution(64, 3, True, False), *list(CASES.values())[2:]])
@pytest.mark.parametrize(("tokens", "seqs"), [(1, 1), (TOKENS, SEQS)])
def test_the_portable_form_does_not_copy_the_pool(case, tokens, seqs):
    states = jax.ShapeDtypeStruct((50_000, *case.state_shape), jnp.float32)
    inputs = *case.inputs([x[:tokens] for x in case.rows]), states, *lay_out([], tokens, seqs)
    operation = jax.jit(case.operation(XlaBackend()), donate_argnums=len(inputs) - 3)
    usage = operation.lower(*inputs).compile().memory_analysis()
    assert usage.temp_size_in_bytes < states.size * 4 / 10


def test_the_self_check_tries_the_operations_that_a_model_names():
    class Forgetful(XlaBackend):
        def gated_delta_rule(self, inputs, states, *where):
            return xla_recurrent.update_states(inputs, states, *where)[0], states

    def errors(backend, *names):
        own = replace(conformance.SHAPES[0], recurrent_ops=names)
        tried = (trial for trial in trials(backend, own) if trial.name in OPERATIONS)
        return {trial.name: trial.error(trial.run()) > TOLERANCE for trial in tried}

    assert errors(XlaBackend()) == {}
    assert errors(XlaBackend(), *OPERATIONS) == dict.fromkeys(OPERATIONS, False)
    assert errors(Forgetful(), "gated_delta_rule") == {"gated_delta_rule": True}


@pytest.mark.parametrize("name", ["delta rule", "scan"])
def test_whole_rows_have_the_right_values_and_gradient(name):
    case, width = CASES[name], TOKENS // 2
    (inputs,), weights = case.inputs(case.rows), normal(*case.rows[2].shape)
    step = pool(case), *lay_out([Chunk(width, 0, {})] * 2, TOKENS, 2)

    def loss(inputs):
        out = xla_recurrent.run_rows(inputs, width)
        return (out * weights).sum(), out

    gradient, out = jax.jit(jax.grad(loss, has_aux=True))(inputs)
    np.testing.assert_allclose(out, case.expected(inputs, *step)[0], atol=2e-5)
    for name, x in inputs._asdict().items():
        direction = normal(*x.shape) * (x != 0)
        moved = (inputs._replace(**{name: x + h * direction.astype(float)}) for h in (1e-6, -1e-6))
        above, below = ((case.expected(own, *step)[0] * weights).sum() for own in moved)
        slope = (np.float64(getattr(gradient, name)) * direction).sum()
        assert slope == pytest.approx((above - below) / 2e-6, rel=1e-3), name
