"""Packed rows, and samples that share a prompt, score as their sequences do alone."""

from itertools import chain

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxllm
from jaxllm import JaxllmError
from tests import families, tiny
from tests.functional.rollouts import IDS, LENGTHS, VARIED, distance
from tests.helpers import padded

# The first row crosses the chunks of attention and of recurrent layers.
ROWS = [[70, 1, 150, 45], [3, 64, 2]]
ENDS = np.cumsum([count for row in ROWS for count in row])
SEQUENCES = [own.tolist() for own in np.split(np.resize(tiny.TOKENS, ENDS[-1]), ENDS[:-1])]


def gradient(model, params, rows, weights, **layout):
    def loss(params):
        scores = jaxllm.score(model, params, *rows, **layout)
        return (weights * scores).sum(), scores

    return jax.jit(jax.grad(loss, has_aux=True))(params)


@pytest.mark.slow_cases("*", but=["lfm2"])
@pytest.mark.parametrize("name", VARIED)
def test_packed_scores_and_gradients_equal_unpacked_ones(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="float32")
    ids, lengths = padded(SEQUENCES)
    expected, alone = gradient(model, params, (ids, lengths), np.cos(ids))
    packed, counts = padded([[*chain(*SEQUENCES[:4])], [*chain(*SEQUENCES[4:])]], fill=-1)
    # An id may come again, and the padding's may be the last sequence's.
    segments, _ = padded(
        [np.repeat([5, 0, 5, 2][: len(row)], row).tolist() for row in ROWS], fill=5
    )
    ours, scores = gradient(model, params, (packed, counts), np.cos(packed), segment_ids=segments)
    assert_allclose(scores[packed >= 0], alone[np.arange(150) < lengths[:, None]], atol=2e-4)
    assert not scores[packed < 0].any()
    assert distance(ours, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama", "bloom", "gemma4_text", "deepseek_v3", "nemotron_h", "gpt_oss"]
)
def test_samples_that_share_a_prompt_score_as_whole_sequences(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="float32")
    new, counts = np.reshape(tiny.TOKENS[:240], (3, 2, 40)), np.array([[40, 3], [0, 17], [1, 40]])
    heat, places = np.array([0.5, 1, 2]), LENGTHS[:, None, None] + np.arange(40)
    ids, weights = np.pad(IDS, ((0, 0), (0, 40)))[:, None].repeat(2, axis=1), np.zeros((3, 2, 61))
    np.put_along_axis(ids, places, new, axis=2)
    np.put_along_axis(weights, places, np.cos(new), axis=2)
    rows = ids, LENGTHS[:, None] + counts
    expected, whole = gradient(model, params, rows, weights, temperature=heat)
    layout = {"prompts": (IDS, LENGTHS), "temperature": heat}
    ours, scores = gradient(model, params, (new, counts), np.cos(new), **layout)
    assert_allclose(scores, np.take_along_axis(np.asarray(whole), places, axis=2), atol=2e-4)
    assert distance(ours, expected) < 1e-4


def test_a_row_may_be_longer_than_the_context_but_a_sequence_may_not(cpu):
    ids = np.resize(tiny.TOKENS, (2, 600))
    segments = np.arange(600) // np.array([[300], [513]])
    scores = jax.jit(lambda own: jaxllm.score(*cpu, ids, [600, 600], segment_ids=own))(segments)
    assert_allclose(scores[0, :300], scores[0, 300:], atol=2e-4)
    assert np.isnan(scores[1, 1])
    for own, how, message in [
        (segments, {}, "a sequence of 513 tokens; the most is 512"),
        (segments[0], {}, r"segment_ids has shape \(600,\)"),
        (segments / 2, {}, "segment_ids has type float64"),
        (ids, {"on_policy": True}, "with on_policy, a row of 600 positions may hold 75"),
    ]:
        with pytest.raises(JaxllmError, match=message):
            jaxllm.score(*cpu, ids, [600, 600], segment_ids=own, **how)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 3])
def test_a_samples_activations_are_those_of_the_whole_sequence(cpu, width):
    new = np.array([tiny.TOKENS[100 : 100 + width]])
    expected = jaxllm.score(*cpu, np.hstack([IDS[:1], new]), [21 + width], layers=[0])
    ours = jaxllm.score(*cpu, new, [width], prompts=(IDS[:1], [21]), layers=[0])
    for own, whole in zip(ours, expected, strict=True):
        assert_allclose(own, whole[:, 21:], atol=2e-4)
    assert_allclose(jaxllm.score(*cpu, new, [width], prompts=(IDS[:1], [21])), ours[0], atol=2e-4)
