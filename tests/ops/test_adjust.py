"""Masks, biases, penalties and min-p, against a loop over tokens in float64."""

import jax
import numpy as np
import pytest

from jaxllm.ops.backend import Adjustments
from jaxllm.ops.select import select_backend

VOCAB, ROWS = 83, 7


def problem():
    rng = np.random.default_rng(0)
    history, edited = rng.integers(VOCAB, size=(2, 9, 60), dtype=np.int32)
    first = rng.integers(30, size=ROWS)
    ints = (
        rng.permutation(9)[:ROWS],
        rng.integers(20, size=ROWS),
        first,
        first + np.array([0, *range(25, 31)]),
    )
    floats = rng.uniform(0.5, 2, (3, ROWS)), [[np.nan, np.inf, 0, 2, 3, 4, np.inf]]
    changes = Adjustments(
        *(history, edited, rng.standard_normal((9, 60), np.float32)),
        *np.int32([*ints, first + 9]),
        *np.concatenate(floats, dtype=np.float32),
    )
    changes.amounts[:, 3] = -np.inf
    allowed = rng.random((ROWS, 96)) < np.array([1, 0.5] * 4)[:ROWS, None]
    return 3 * rng.standard_normal((ROWS, VOCAB), np.float32), changes, allowed


def expected_row(logits, c, allowed, row):
    logits, own = np.where(allowed[:VOCAB], logits.astype(float), -np.inf), c.owners[row]
    for place in range(c.num_edits[row]):
        logits[c.edited[own, place]] += c.amounts[own, place]
    output = c.history[own, c.num_prompt_tokens[row] : c.end[row]].tolist()
    for token in set(c.history[own, c.first[row] : c.end[row]]):
        logits[token] *= 1 / c.repetition[row] if logits[token] > 0 else c.repetition[row]
        logits[token] -= c.presence[row] * (token in output) + c.frequency[row] * output.count(
            token
        )
    return np.where(logits.max() - logits > c.most_gap[row], -np.inf, logits)


def adjust(backend, logits, changes, allowed):
    mask = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    return np.asarray(jax.jit(backend.adjust)(logits, changes, np.int32(ROWS), mask))


def test_each_row_gets_its_own_changes(backend):
    logits, changes, allowed = problem()
    expected = [expected_row(logits[row], changes, allowed[row], row) for row in range(ROWS)]
    np.testing.assert_allclose(adjust(backend, logits, changes, allowed), expected, atol=1e-5)


@pytest.mark.parametrize("field", ["history", "edited", "owners", "num_edits", "end"])
def test_the_cpu_kernel_refuses_an_index_out_of_range(field):
    logits, changes, allowed = problem()
    getattr(changes, field)[:] = 1000
    with pytest.raises(Exception, match="1000 is outside"):
        adjust(select_backend("cpu"), logits, changes, allowed)
