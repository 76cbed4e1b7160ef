import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from scipy.special import log_softmax

import jaxllm
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend
from tests import tiny
from tests.fixtures import cases
from tests.helpers import padded

IDS, LENGTHS = padded(cases.SCORED, fill=9999)


@pytest.mark.slow_cases("*-False")
@pytest.mark.parametrize(
    ("name", "remat"), [*zip(cases.DIFFERENTIATED, [False, True], strict=True)]
)
def test_logprobs_activations_and_gradients_equal_those_of_torch(tmp_path, name, remat):
    model, params, _ = jaxllm.load(tiny.write_checkpoint(tmp_path, tiny.CONFIGS[name]))

    def total(params):
        scores, activations = jaxllm.score(model, params, IDS, LENGTHS, layers=[0], remat=remat)
        return scores.sum(), (scores, activations)

    gradients, (scores, activations) = jax.jit(jax.grad(total, has_aux=True))(params)
    with np.load(cases.FOLDER / "tiny_gradients.npz") as recorded:
        for row, length in enumerate(LENGTHS):
            expected = np.pad(recorded[f"{name}/logprobs/{row}"], (1, 270 - length))
            np.testing.assert_allclose(scores[row], expected, atol=2e-4)
        np.testing.assert_allclose(activations[1, :9, 0], recorded[f"{name}/residual"], atol=2e-4)
        for path, gradient in traverse_util.flatten_dict(gradients).items():
            expected = recorded[f"{name}/{model.stored(path).name}"]
            assert np.abs(cases.part(gradient) - expected).max() < 1e-4 * np.abs(expected).max(), (
                path
            )


@pytest.mark.slow_cases("xla")
def test_every_backend_gives_the_same_gradient_also_in_bfloat16(loaded):
    model, params = loaded
    ids, lengths = padded([tiny.TOKENS[:12]])

    def gradient(model, params):
        tree = jax.jit(jax.grad(lambda p: jaxllm.score(model, p, ids, lengths).sum()))(params)
        return np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])

    exact = gradient(model.clone(backend=XlaBackend()), params)
    narrow = gradient(model, jax.tree.map(lambda x: x.astype(jnp.bfloat16), params))
    assert 0 < np.linalg.norm(narrow - exact) < 0.1 * np.linalg.norm(exact)


def test_steering_changes_what_follows_it_and_has_a_gradient(cpu):
    model, params = cpu
    ids, lengths = padded([tiny.TOKENS[:12]])

    @jax.jit
    def run(vector):
        def steer(layer, x, position):
            return x + vector * (position == 5) if layer == 0 else x

        return jaxllm.score(model, params, ids, lengths, steer=steer, layers=[0, -1])

    zero, vector = jnp.zeros(72), jnp.linspace(-1, 1, 72)
    (plain, before), (steered, after) = run(zero), run(vector)
    np.testing.assert_array_equal(steered[0, :6], plain[0, :6])
    assert (steered[0, 6:] != plain[0, 6:]).all()
    np.testing.assert_allclose(
        (after - before)[0, :, 0], np.eye(12)[5, :, None] * vector, atol=1e-5
    )
    slope = jax.grad(lambda vector: run(vector)[0].sum())(zero) @ vector
    difference = (run(vector / 50)[0] - run(-vector / 50)[0]).sum()
    np.testing.assert_allclose(slope, 25 * difference, rtol=0.01)

    lens = log_softmax(model.apply({"params": params}, before[0, :-1, 1], method="lens"), axis=1)
    np.testing.assert_allclose(lens[np.arange(11), ids[0, 1:]], plain[0, 1:], atol=1e-4)


def test_memory_holds_neither_all_logits_nor_with_remat_all_layers():
    sizes = {"vocab_size": 50_000, "num_hidden_layers": 6, "intermediate_size": 4000}
    model = build_model(tiny.BASE | sizes, XlaBackend())
    ids, lengths = np.ones((32, 128), np.int32), np.full(32, 128)

    def temporaries(remat):
        gradient = jax.grad(lambda p: jaxllm.score(model, p, ids, lengths, remat=remat).sum())
        compiled = jax.jit(gradient).lower(model.param_shapes()).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(remat=True) < min(ids.size * 50_000 * 4, temporaries(remat=False) / 2)


def test_prepared_params_are_refused_since_their_gradient_would_be_zero(cpu):
    model, params = cpu
    with pytest.raises(jaxllm.JaxllmError, match="is prepared, and score takes the plain"):
        jaxllm.score(model, jaxllm.prepare(model, params), IDS, LENGTHS)
    with pytest.raises(jaxllm.JaxllmError, match="513 positions; the model's context is 512"):
        jaxllm.score(model, params, np.ones((1, 513), int), [3])
