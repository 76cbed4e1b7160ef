"""The linear layer on `bfmmla`, under qemu."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.arm.emulator import WITH_MATRICES
from tests.ops import test_dense, test_experts
from tests.ops.test_dense import assert_rows, normal


@pytest.fixture
def processor():
    return WITH_MATRICES


@pytest.mark.parametrize("features", [1, 43, 64])
def test_a_row_is_rounded_and_has_the_same_right_bits_in_any_batch(backend, kernels, features):
    x, weight, bias = normal(15, features), normal(70, features, dtype=jnp.bfloat16), normal(70)
    expected = x.astype(jnp.bfloat16).astype(float) @ weight.astype(float).T
    weights = [backend.prepare(weight)] * 2
    whole = np.stack(backend.linear(x, weights, np.int32(15), [None, bias]))
    assert_rows(whole[0], expected, 15)
    assert_rows(whole[1], expected + bias, 15)
    for live in range(15):
        kernels.configure("neon_bf16", 1 + live % 4)
        part = np.stack(backend.linear(np.roll(x, live, 0), weights, np.int32(live), [None, bias]))
        np.testing.assert_array_equal(part[:, :live], whole[:, 15 - live :])
        assert not part[:, live:].any()


def test_a_nan_does_not_reach_the_row_that_shares_its_blocks(backend):
    x = normal(4, 32)
    x[1, 5] = np.nan
    (result,) = backend.linear(x, [normal(20, 32, dtype=jnp.bfloat16)], np.int32(4))
    assert np.isnan(result).sum(axis=1).tolist() == [0, 20, 0, 0]


def test_several_row_blocks(backend):
    test_dense.test_linear(backend, jnp.bfloat16, 128, 103, 2051, [70, 3])


def test_experts_use_it(backend):
    test_experts.test_each_row_mixes_its_best_experts(backend, 9, 7, 37, 8, False, "bfloat16")
