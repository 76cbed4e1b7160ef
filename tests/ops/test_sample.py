"""The samplers, against the textbook one that sorts."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from jaxllm import sampling
from tests.helpers import INTERPRETED
from tests.ops.conftest import BACKENDS, named_backend

SETTINGS = [(1, 0, 1), (0.3, 0, 1), (2, 7, 1), (1, 0, 0.6), (1.5, 20, 0.8), (1, 1, 1), (5, 0, 0)]


@pytest.fixture(params=[*BACKENDS, INTERPRETED])
def backend(request):
    return named_backend(request)


def distribution(logits, temperature, top_k, top_p):
    order = np.argsort(-logits)[: top_k or None]
    probs = softmax(logits[order].astype(float) / temperature)
    count = np.searchsorted(np.cumsum(probs), top_p) + 1 if top_p < 1 else len(order)
    result = np.zeros(len(logits))
    result[order[:count]] = probs[:count] / probs[:count].sum()
    return result


def columns(settings):
    temperature, top_k, top_p = np.array(settings, np.float32).T
    return temperature, top_k.astype(np.int32), top_p


def draw(backend, logits, settings, uniform, allowed=None):
    uniform, live = np.asarray(uniform, np.float32), np.int32(len(logits))
    if allowed is not None:
        bits = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)), constant_values=True)
        allowed = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
    sample = jax.jit(backend.sample)
    return map(np.asarray, sample(logits, *columns(settings), uniform, live, allowed))


@pytest.mark.parametrize(("vocab", "masked"), [(1, False), (37, False), (37, True), (17_003, True)])
def test_each_row_inverts_its_own_filtered_distribution(backend, vocab, masked):
    rng = np.random.default_rng(vocab)
    settings = SETTINGS * 12
    logits = 3 * rng.standard_normal((len(settings), vocab), np.float32)
    logits[:, 1::5] = -np.inf
    uniform = rng.random(len(settings), np.float32)
    uniform[:7], uniform[7:14] = 0, 1 - 2**-24
    shares = rng.choice([0.001, 0.5, 1] if masked else [1], (len(settings), 1))
    allowed = rng.random(logits.shape) < shares
    allowed[:, 0] = True
    tokens, logprobs = draw(backend, logits, settings, uniform, allowed if masked else None)
    for row, token in enumerate(tokens):
        probs = distribution(np.where(allowed[row], logits[row], -np.inf), *settings[row])
        assert probs[token] > 0
        assert probs[:token].sum() - 1e-5 <= uniform[row] <= probs[: token + 1].sum() + 1e-5
    expected = log_softmax(logits.astype(float), axis=-1)[np.arange(len(tokens)), tokens]
    np.testing.assert_allclose(logprobs, expected, atol=1e-5)


def test_greedy_takes_the_first_best_token_beside_rows_that_sample(backend):
    logits = np.zeros((4, 300), np.float32)
    logits[:, 270], logits[0, 299] = 4, 4
    settings = [(0, 5, 0.5), (1e-30, 0, 1), (1e30, 1, 1), (1e30, 0, 1)]
    tokens, _ = draw(backend, logits, settings, [0.999] * 4)
    assert tokens.tolist() == [270, 270, 270, 299]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_is_flagged_alone(backend, temperature):
    logits = np.ones((4, 50), np.float32)
    logits[0, 7], logits[1, 7], logits[2] = np.nan, np.inf, -np.inf
    tokens, logprobs = draw(backend, logits, [(temperature, 3, 0.9)] * 4, [0.5] * 4)
    assert np.isnan(logprobs).tolist() == [True, True, True, False]
    assert ((tokens >= 0) & (tokens < 50)).all()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_may_leave_only_a_most_unlikely_token_or_none(backend, temperature):
    logits, allowed = np.zeros((2, 50), np.float32), np.zeros((2, 50), bool)
    logits[:, 49], allowed[0, 49] = -500, True
    tokens, logprobs = draw(backend, logits, [(temperature, 3, 0.9)] * 2, [0.5] * 2, allowed)
    assert (tokens[0], logprobs[0]) == (49, pytest.approx(-500 - np.log(49)))
    assert 0 <= tokens[1] < 50


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(backend, varied):
    rows, setting = 4000, (1.3, 12, 0.9)
    logits = np.random.default_rng(0).standard_normal(40, np.float32)
    seeds, positions = np.zeros((rows, 2), np.uint32), np.zeros(rows, np.int32)
    (seeds[:, 1] if varied == "seed" else positions)[:] = np.arange(rows)
    settings = sampling.RowSettings(*columns([setting] * rows), seeds, positions)
    sample = jax.jit(sampling.sample, static_argnums=0)
    tokens, _ = sample(backend, np.tile(logits, (rows, 1)), settings, np.int32(rows))
    probs, counts = distribution(logits, *setting), np.bincount(tokens, minlength=40)
    assert not counts[probs == 0].any()
    assert chisquare(counts[probs > 0], rows * probs[probs > 0]).pvalue > 0.001


@pytest.mark.parametrize("vocab", [70, 5003])
@pytest.mark.parametrize("backend", ["xla", "metal"], indirect=True)
def test_the_likeliest_tokens_are_those_of_a_stable_sort(backend, vocab):
    values = np.random.default_rng(0).standard_normal((3, vocab), np.float32).round(1) + 0.0
    values[1, 30:], values[2, -40:] = -np.inf, 9
    found, tokens = jax.jit(sampling.likeliest, static_argnums=(0, 2))(backend, values, 64)
    expected = np.argsort(-values, kind="stable")[:, :64]
    np.testing.assert_array_equal(tokens, expected)
    np.testing.assert_array_equal(found, np.take_along_axis(values, expected, axis=1))
