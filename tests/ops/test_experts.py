"""A mixture of experts alone, against float64."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxllm.cpu_kernels import library
from jaxllm.ops.backend import Routing
from tests.helpers import INTERPRETED
from tests.ops.conftest import BACKENDS
from tests.ops.test_dense import assert_rows, normal

pytestmark = pytest.mark.parametrize("backend", [*BACKENDS, INTERPRETED], indirect=True)


def problem(rows, count, width, inner, dtype):
    gate, up = (normal(2, count, inner, width) / width**0.5).astype(dtype)
    down = (normal(count, width, inner) / inner**0.5).astype(dtype)
    return normal(rows, width), normal(rows, count) * 2, [gate, up, down]


def run(backend, x, logits, weights, routing, live):
    prepared = list(map(backend.prepare, weights))
    call = jax.jit(backend.experts, static_argnums=3)
    return np.asarray(call(x, logits, prepared, routing, np.int32(live)), float)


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
    gate, up, down = (weight.astype(float) for weight in weights)
    shares = softmax(logits.astype(float), axis=1)
    shares[shares < np.sort(shares)[:, [-chosen]]] = 0
    shares /= shares.sum(axis=1, keepdims=True) if rescale else 1
    gates, ups = (np.einsum("ri,eoi->reo", x, weight) for weight in (gate, up))
    expected = np.einsum("re,rei,eoi->ro", shares, gates * expit(gates) * ups, down)
    rounds = dtype != "float32" and backend.name != "cpu"  # the inputs of its products
    if backend.name == "cpu" and dtype == "bfloat16":
        rounds = library.load().isa in library.BFLOAT16_ISAS
    result = run(backend, x, logits, weights, Routing(chosen, rescale, "silu"), live)
    assert_rows(result, expected, live, 2e-2 if rounds else 1e-5)


def test_rows_of_nan_take_no_other_rows_place_at_an_expert(backend):
    x, logits, weights = problem(20, 6, 32, 16, np.float32)
    logits[:, 0], routing = 9, Routing(2, True, "silu")
    expected = run(backend, x, logits, weights, routing, 20)
    x[:5] = logits[:5] = np.nan
    result = run(backend, x, logits, weights, routing, 20)
    assert np.isnan(result[:5]).all()
    np.testing.assert_array_equal(result[5:], expected[5:])


def test_unchosen_experts_are_not_read_and_a_nan_stays_in_its_row(backend):
    x, logits, weights = problem(20, 6, 32, 16, np.float32)
    logits[:, [0, 4]], routing = -50, Routing(2, True, "silu")
    expected = run(backend, x, logits, weights, routing, 20)
    for weight in weights:
        weight[[0, 4]] = np.nan
    x[3] = logits[3] = np.nan
    result = run(backend, x, logits, weights, routing, 20)
    assert np.isnan(result[3]).all()
    np.testing.assert_array_equal(np.delete(result, 3, 0), np.delete(expected, 3, 0))
