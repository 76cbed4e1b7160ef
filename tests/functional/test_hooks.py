"""A caller's functions and Flax's interceptors apply as they are at each call."""

import dataclasses
import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxllm
from jaxllm.models import MLP
from tests import tiny
from tests.helpers import padded

IDS, LENGTHS = padded([tiny.TOKENS[:12]])
RAMP = np.linspace(-1, 1, 72, dtype=np.float32)


def stream(cpu, steer):
    """After the first layer."""
    return jaxllm.score(*cpu, IDS, LENGTHS, steer=steer, layers=[0])[1][0, :, 0]


@pytest.fixture(scope="module")
def plain(cpu):
    return np.asarray(stream(cpu, None))


@dataclasses.dataclass
class Push:
    """Mutable, and not hashable."""

    amount: object

    def __call__(self, layer, x, position):
        return x + self.amount


@pytest.mark.parametrize("make", [float, lambda n: n * RAMP, lambda n: jnp.asarray(n * RAMP)])
def test_steer_reads_what_it_closes_over_at_each_call_and_compiles_once(
    cpu, plain, compilations, make
):
    def closure(layer, x, position):
        return x + push.amount

    push, amounts = Push(make(1)), [make(2), make(-3)]
    stream(cpu, push)
    compilations.clear()
    for amount in amounts:
        push.amount = amount
        for steer in (push, closure, Partial(closure)):
            np.testing.assert_allclose(stream(cpu, steer), plain + np.asarray(amount), atol=1e-5)
    assert not compilations


def test_a_logits_function_reads_an_array_that_was_changed_in_place(cpu, compilations):
    def force(logits, tokens, count):
        return (logits + jax.nn.relu(bias)).at[first].set(jnp.where(count == 0, jnp.inf, 0))

    bias, results = np.zeros(300), []
    for first, later in (5, 6), (7, 8), (9, 10):
        bias[:] = 1000 * (np.arange(300) == later)
        results.append(jaxllm.generate(*cpu, IDS, LENGTHS, max_tokens=2, logits_fn=force))
        if first == 5:
            compilations.clear()
    assert not compilations
    assert [out.tokens.tolist() for out in results] == [[[5, 6]], [[7, 8]], [[9, 10]]]
    assert np.isfinite(results[0].logprobs).all()


@pytest.mark.slow
def test_a_hook_keeps_no_array_alive(cpu):
    push = Push(jnp.asarray(RAMP) * 2)
    stream(cpu, lambda layer, x, position: x * push.amount).block_until_ready()
    gone, push.amount = weakref.ref(push.amount), None
    gc.collect()
    assert gone() is None


@pytest.mark.slow
def test_values_in_branches_and_in_inner_jits_are_read_again(cpu, plain):
    def branching(layer, x, position):
        return jax.lax.cond(position >= 0, lambda: x + amount, lambda: x)

    def jitted(layer, x, position):
        vector = np.full(72, amount)
        return jax.jit(lambda x: x + vector)(x)

    for amount in (1.0, 2.0):
        for steer in (branching, jitted):
            np.testing.assert_allclose(stream(cpu, steer), plain + amount, atol=1e-5)


@pytest.mark.slow
def test_hooks_that_differ_only_in_their_gradient_are_told_apart(cpu):
    def slope(factor):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
        return jax.grad(lambda by: stream(cpu, lambda _, x, at: scaled(x + by)).mean())(0.0)

    np.testing.assert_allclose([slope(1.0), slope(-2.0)], [1, -2], rtol=1e-5)


def without_mlps(call, args, kwargs, context):
    result = call(*args, **kwargs)
    return 0 * result if isinstance(context.module, MLP) and result is not None else result


def run_score(model, params, ids):
    return jax.jit(lambda: jaxllm.score(model, params, ids, [ids.size]))()


def run_score_directly(model, params, ids):
    return jaxllm.score(model, params, ids, [ids.size])


def run_generate(model, params, ids):
    return jaxllm.generate(model, params, ids, [ids.size], max_tokens=2).logprobs


def run_apply(model, params, ids):
    cache = model.new_cache(2)
    return model.apply({"params": params}, jaxllm.Batch.start(cache, 1).extend(ids), cache)[0]


def with_mlps_zeroed(params):
    return jax.tree.map_with_path(lambda path, x: np.asarray(x) * ("down" not in str(path)), params)


@pytest.mark.parametrize(
    "run",
    [
        run_score,
        *(
            pytest.param(run, marks=pytest.mark.slow)
            for run in (run_score_directly, run_generate, run_apply)
        ),
    ],
)
def test_an_interceptor_applies_inside_its_block_only(cpu, run):
    """The first block meets a new shape, and the second a known one."""
    (model, params), ids = cpu, IDS[:, :7]
    with nn.intercept_methods(without_mlps):
        first = run(model, params, ids)
    after, expected = run(model, params, ids), run(model, with_mlps_zeroed(params), ids)
    with nn.intercept_methods(without_mlps):
        second = run(model, params, ids)
    np.testing.assert_allclose([first, second], [expected, expected], atol=1e-4)
    assert np.abs(after - expected).max() > 0.01


@pytest.mark.slow
def test_a_backward_pass_has_the_interceptors_of_its_forward_pass(cpu):
    model, params = cpu

    def total(params):
        return jaxllm.score(model, params, IDS, LENGTHS, remat=True).sum()

    def intercepted(params):
        with nn.intercept_methods(without_mlps):
            return total(params)

    def of_an_mlp(gradient):
        return gradient["layers_0"]["mlp"]["up_proj"]["weight"]

    assert not of_an_mlp(jax.jit(jax.grad(intercepted))(params)).any()
    _, backward = jax.vjp(total, params)
    with nn.intercept_methods(without_mlps):
        assert of_an_mlp(backward(1.0)[0]).any()
