"""The adapters' products against float64, with fewer rows than adapters and with more."""

import jax
import numpy as np
import pytest

from tests.ops.test_dense import assert_rows, normal

IDS = pytest.mark.parametrize("ids", [[2, -1, 0], [3, 3, -1, 1, 2, 2, 2, 2, 1, -1, 0] * 4])


def problem(rows):
    return normal(rows, 43), normal(rows, 70), normal(4, 5, 43) / 7, normal(4, 5, 70) / 2


@IDS
def test_each_row_gets_its_own_adapter(backend, ids):
    ids, live = np.int32(ids), len(ids) - 1
    x, y, down, up = problem(len(ids))
    change = np.einsum("ti,tri,tro->to", x.astype(float), down[ids], up[ids])
    out = np.asarray(jax.jit(backend.add_lora)(x, y, down, up, ids, np.int32(live)))
    assert_rows(out, y + change * (ids >= 0)[:, None], live)
    np.testing.assert_array_equal(out[ids < 0], y[ids < 0])


@IDS
def test_nan_stays_with_its_row_or_its_adapter(backend, ids):
    ids, add_lora = np.int32(ids), jax.jit(backend.add_lora)
    clean = np.asarray(add_lora(*problem(len(ids)), ids, np.int32(len(ids))))
    for spoilt, place, reached in [
        (0, 0, np.arange(len(ids)) == 0),
        (2, 0, ids == 0),
        (3, 0, ids == 0),
    ]:
        arrays = problem(len(ids))
        arrays[spoilt][place] = np.nan
        out = np.asarray(add_lora(*arrays, ids, np.int32(len(ids))))
        assert np.isnan(out[reached]).all()
        np.testing.assert_array_equal(out[~reached], clean[~reached])
