"""Routing, a mixture of experts and a matrix for each head, each alone against float64."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from jaxllm.cpu_kernels import library
from jaxllm.ops.backend import Routing, Stack
from jaxllm.ops.self_check.routing import expected_choices
from tests.helpers import INTERPRETED, mix
from tests.ops.conftest import BACKENDS
from tests.ops.test_dense import assert_rows, normal

pytestmark = pytest.mark.parametrize("backend", [*BACKENDS, INTERPRETED], indirect=True)
DEEPSEEK = Routing(8, True, sigmoid=True, scale=2.5, epsilon=1e-20, groups=8, chosen_groups=4)
ROUTINGS = {
    "softmax": (37, Routing(8, False)),
    "deepseek": (256, DEEPSEEK),
    "odd groups": (21, Routing(3, False, sigmoid=True, groups=3, chosen_groups=1)),
    "epsilon": (5, Routing(5, True, sigmoid=True, epsilon=0.5)),
}


def problem(rows, count, width, inner, dtype):
    gate, up = (normal(2, count, inner, width) / width**0.5).astype(dtype)
    down = (normal(count, width, inner) / inner**0.5).astype(dtype)
    return normal(rows, width), normal(rows, count) * 2, [gate, up, down]


def run(backend, x, logits, weights, routing, live):
    prepared = list(map(backend.prepare, weights))
    call = jax.jit(mix, static_argnums=(0, 4))
    return np.asarray(call(backend, x, logits, prepared, routing, np.int32(live)), float)


def tolerance(backend, dtype):
    rounds = dtype != "float32" and backend.name != "cpu"  # the inputs of its products
    if backend.name == "cpu" and dtype == "bfloat16":
        rounds = library.load().isa in library.BFLOAT16_ISAS
    return 2e-2 if rounds else 1e-5


@pytest.mark.parametrize(("count", "routing"), ROUTINGS.values(), ids=ROUTINGS)
def test_a_row_gets_its_best_experts_and_a_row_of_nan_any(backend, count, routing):
    logits, bias = normal(9, count) * 2, normal(count) / 4 if routing.sigmoid else None
    logits[1, 1::2] = logits[1, 0]  # ties
    expected = expected_choices(logits, bias, routing)
    logits[7] = np.nan
    experts, shares = jax.jit(backend.route, static_argnums=2)(logits, bias, routing, np.int32(8))
    np.testing.assert_array_equal(experts[:7], expected[0][:7])
    np.testing.assert_allclose(shares[:7], expected[1][:7], rtol=1e-5)
    assert np.isnan(shares[7]).all()
    assert len({*experts[7].tolist()} & {*range(count)}) == routing.chosen


@pytest.mark.parametrize(
    ("rows", "live", "count", "chosen", "rescale", "dtype"),
    [
        (1, 1, 8, 2, True, "float32"),
        (150, 141, 5, 2, False, "float32"),
        (9, 7, 37, 8, True, "bfloat16"),
        (4, 0, 3, 3, False, "float16"),
    ],
)
def test_each_row_mixes_its_best_experts(backend, rows, live, count, chosen, rescale, dtype):
    x, logits, weights = problem(rows, count, 70, 83, jax.numpy.dtype(dtype))
    logits[:, 1] += 3  # so that one expert needs several tiles
    routing = Routing(chosen, rescale)
    experts, shares = expected_choices(logits, None, routing)
    gate, up, down = (weight.astype(float)[experts] for weight in weights)
    gates, ups = (np.einsum("ri,reoi->reo", x, weight) for weight in (gate, up))
    expected = np.einsum("re,rei,reoi->ro", shares, gates * expit(gates) * ups, down)
    result = run(backend, x, logits, weights, routing, live)
    assert_rows(result, expected, live, tolerance(backend, dtype))


@pytest.mark.parametrize("kind", ["clamped_swiglu", "relu2"])
def test_biases_no_gate_and_the_choices_of_another_device(backend, kind):
    x, _, weights = problem(11, 30, 40, 24, np.float32)
    stacks = [Stack(w, normal(3, *w.shape[:2])[i] * 4) for i, w in enumerate(weights)]
    experts, shares = expected_choices(normal(11, 40), None, Routing(6, True))
    experts, shares = np.int32(experts - 5), np.float32(shares)
    own = experts.clip(0, 29)

    def project(stack, x):
        return np.einsum("rei,reoi->reo", x, stack.weight.astype(float)[own]) + stack.biases[own]

    gates, ups = (project(stack, x[:, None].repeat(6, axis=1)) for stack in stacks[:2])
    inner, gates = np.maximum(ups, 0) ** 2, np.minimum(gates, 7)
    if kind == "clamped_swiglu":
        inner = gates * expit(1.702 * gates) * (ups.clip(-7, 7) + 1)
    expected = np.einsum("re,reo->ro", shares * (own == experts), project(stacks[2], inner))
    call, used = jax.jit(backend.experts, static_argnums=3), stacks[kind == "relu2" :]
    assert_rows(call(x, (experts, shares), used, kind, np.int32(10)) / 8, expected / 8, 10)


@pytest.mark.parametrize(("rows", "heads", "dtype"), [(1, 13, "bfloat16"), (140, 2, "float32")])
def test_each_head_has_its_own_matrix(backend, rows, heads, dtype):
    x, weight = normal(rows, heads, 40), (normal(heads, 70, 40) / 6).astype(jax.numpy.dtype(dtype))
    expected = np.einsum("rhi,hoi->rho", x, weight.astype(float)).reshape(rows, -1)
    result = jax.jit(backend.head_linear)(x, backend.prepare(weight), np.int32(rows))
    assert_rows(np.float64(result).reshape(rows, -1), expected, rows, tolerance(backend, dtype))


def test_rows_of_nan_take_no_other_rows_place_at_an_expert(backend):
    x, logits, weights = problem(20, 6, 32, 16, np.float32)
    logits[:, 0], routing = 9, Routing(2, True)
    expected = run(backend, x, logits, weights, routing, 20)
    x[:5] = logits[:5] = np.nan
    result = run(backend, x, logits, weights, routing, 20)
    assert np.isnan(result[:5]).all()
    np.testing.assert_array_equal(result[5:], expected[5:])


def test_unchosen_experts_are_not_read_and_a_nan_stays_in_its_row(backend):
    x, logits, weights = problem(20, 6, 32, 16, np.float32)
    logits[:, [0, 4]], routing = -50, Routing(2, True)
    expected = run(backend, x, logits, weights, routing, 20)
    for weight in weights:
        weight[[0, 4]] = np.nan
    x[3] = logits[3] = np.nan
    result = run(backend, x, logits, weights, routing, 20)
    assert np.isnan(result[3]).all()
    np.testing.assert_array_equal(np.delete(result, 3, 0), np.delete(expected, 3, 0))
