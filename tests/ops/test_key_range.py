"""The attention of an encoder-decoder alone, against float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jaxllm.ops.backend import KeyRange
from jaxllm.ops.self_check.problem import AttentionProblem
from tests.ops.conformance import shape
from tests.ops.test_dense import normal

BOUNDS, BIASES = np.int32([261, 5, 1, 0]), normal(4, 2 * 20 + 1)


every_key_range = pytest.mark.parametrize(
    ("spans", "key_range", "biases"),
    [
        ([(0, 0, 261), (1, 0, 5), (2, 0, 1)], KeyRange(ends=BOUNDS), BIASES),
        ([(0, 261, 400), (1, 39, 40), (2, 1, 2)], KeyRange(firsts=BOUNDS), BIASES),
        ([(0, 599, 600), (1, 5, 40), (2, 1, 2)], KeyRange(ends=BOUNDS), None),
    ],
    ids=["encoder", "decoder", "across"],
)


@pytest.mark.slow_cases("xla-int8-*")
@every_key_range
@pytest.mark.parametrize("cache", ["float32", "int8"])
def test_queries_see_their_reach_and_nothing_else(backend, spans, key_range, biases, cache):
    problem = AttentionProblem(backend, shape(4, 2, 24, 16, "float32", cache), [600, 40, 2])
    params, expected = replace(problem.shape.params, biases=biases), []
    for (seq, start, end), bound in zip(spans, BOUNDS, strict=False):
        places = np.arange(len(problem.k[seq]))
        inside = places >= bound if key_range.ends is None else places < bound
        ahead = places - np.arange(start, end)[:, None]
        k, v = (x[seq].astype(float).repeat(2, axis=1) for x in (problem.k, problem.v))
        scores = np.einsum("qhd,khd->hqk", problem.q[seq][start:end], k) * params.scale
        scores += 0 if biases is None else BIASES[:, ahead.clip(-20, 20) + 20]
        seen = inside & ((ahead <= 0) | (key_range.ends is not None))
        expected.append(np.einsum("hqk,khd->qhd", softmax(np.where(seen, scores, -np.inf), 2), v))
        slots = problem.batch([(seq, 0, len(places))]).slots[~inside]
        poison = np.full((len(slots), 2, 24), np.nan, np.float32)
        problem.write(poison, poison, slots, len(slots))

    queries = np.concatenate([problem.q[seq][start:end] for seq, start, end in spans])
    attend = jax.jit(backend.paged_attention, static_argnums=2)
    batch = problem.batch(spans, seqs=4)
    result = attend(queries, problem.blocks, cache, batch, params, key_range)
    # Where the weights are rounded, each moves the result by at most that share of a value.
    rounding = 0 if problem.precision == np.float32 else float(jnp.finfo(problem.precision).eps) / 2
    tolerance = 1e-5 + rounding * abs(problem.v[0]).max()
    np.testing.assert_allclose(result, np.concatenate(expected), atol=tolerance)


def test_a_window_stays_with_a_query_that_sees_ahead(backend):
    """As an image's tokens do in Gemma's local layers. Some windows start before a span of keys."""
    problem = AttentionProblem(backend, shape(4, 2, 24, 16, "float32", "float32"), [600, 40])
    params, spans = replace(problem.shape.params, window=37), [(0, 200, 480), (1, 3, 40)]
    expected = []
    for seq, start, end in spans:
        k, v = (x[seq][:end].astype(float).repeat(2, axis=1) for x in (problem.k, problem.v))
        scores = np.einsum("qhd,khd->hqk", problem.q[seq][start:end], k) * params.scale
        seen = np.arange(start, end)[:, None] - np.arange(end) < 37
        expected.append(np.einsum("hqk,khd->qhd", softmax(np.where(seen, scores, -np.inf), 2), v))

    queries = np.concatenate([problem.q[seq][start:end] for seq, start, end in spans])
    attend, ends = jax.jit(backend.paged_attention, static_argnums=2), np.int32([480, 40, 0])
    batch = problem.batch(spans, seqs=3)
    result = attend(queries, problem.blocks, "float32", batch, params, KeyRange(ends=ends))
    np.testing.assert_allclose(result, np.concatenate(expected), atol=1e-5)
