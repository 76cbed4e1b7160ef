"""Reading and replacing values inside the layers, against transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxllm
from jaxllm import JaxllmError
from tests import families, tiny
from tests.fixtures import cases
from tests.functional.rollouts import IDS, LENGTHS, VARIED, random_adapter

ROWS = np.array([tiny.TOKENS[:7], tiny.TOKENS[10:17]]), np.array([7, 5])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    config = tiny.CONFIGS["llama3-rope-biases"]
    return jaxllm.load(tiny.write_checkpoint(tmp_path_factory.mktemp("probed"), config))[:2]


@pytest.fixture(scope="module")
def recorded():
    with np.load(cases.FOLDER / "probes.npz") as arrays:
        return {name: array[0] for name, array in arrays.items()}


def test_what_is_read_equals_the_values_inside_transformers(llama, recorded):
    _, layers, seen = jaxllm.score(*llama, *ROWS, layers=[1], probes="blocks.1.*")
    assert len(seen) == 15
    assert seen["blocks.1.attn.hook_k"].shape == (2, 7, 2, 32)
    assert seen["blocks.1.attn.hook_pattern"].shape == (2, 6, 7, 7)
    for name, expected in recorded.items():
        if "hook" in name:
            assert_allclose(
                seen[f"blocks.1.{name}"][0].reshape(expected.shape), expected, atol=1e-4
            )
    pattern = jax.nn.softmax(seen["blocks.1.attn.hook_attn_scores"])
    assert_allclose(pattern[0], recorded["attn.hook_pattern"], atol=1e-5)
    assert_allclose(layers[0, :, 0], recorded["hook_resid_post"], atol=1e-4)


@pytest.mark.slow_cases("hook_z")
@pytest.mark.parametrize("name", ["hook_z", "hook_result", "hook_pattern"])
def test_a_head_is_ablated_as_in_transformers(llama, recorded, name, compilations):
    def without(head):
        keep = (np.arange(6) != head).reshape(-1, *[1] * (2 if name == "hook_pattern" else 1))
        patch = {f"blocks.1.attn.{name}": lambda value, _: value * keep}
        return jaxllm.logits(*llama, *ROWS, patch=patch)[0]

    other, before = without(3), len(compilations)
    assert_allclose(without(4), recorded["logits without head 4"], atol=2e-4)
    assert len(compilations) == before
    assert np.abs(other - recorded["logits without head 4"]).max() > 0.01


def test_generate_takes_the_same_patches(llama):
    patch = {"*.attn.hook_z": lambda z, name: z.at[:, :, int(name.split(".")[1])].set(0)}
    patch |= {"blocks.0.mlp.hook_pre": lambda x, _: -x, "*.hook_result": lambda x, _: 2 * x}
    out = jaxllm.generate(*llama, *ROWS, max_tokens=4, stop_ids=(), patch=patch)
    scores = jaxllm.score(*llama, out.sequences, out.sequence_lengths, patch=patch)
    assert_allclose(out.logprobs[0], scores[0, 7:], atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
def test_a_patch_has_a_gradient_as_attribution_needs(llama, remat):
    def total(change):
        patch = {"blocks.0.mlp.hook_post": lambda x, _: x + change}
        scores, seen = jaxllm.score(*llama, *ROWS, patch=patch, probes="*.hook_z", remat=remat)
        return scores.sum() + seen["blocks.1.attn.hook_z"].sum()

    step = 1e-3 * np.random.default_rng(0).standard_normal((2, 7, 100), "f4")
    slope = (jax.grad(total)(jnp.zeros_like(step)) * step).sum()
    assert_allclose(slope, (total(step) - total(-step)) / 2, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*VARIED, "t5"])
def test_in_other_families_reading_changes_nothing_and_patching_does(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="float32")
    rows = model, params, np.where(np.arange(21) == 1, 0, IDS), LENGTHS
    adapter = {"adapter": random_adapter(model, 0)}
    scores, seen = jaxllm.score(*rows, probes="*", **adapter)
    assert_allclose(scores, jaxllm.score(*rows, **adapter), atol=2e-4)
    endings = {own.rpartition(".")[2] for own in seen}
    assert endings >= {"hook_pattern", "hook_z", "hook_result", "hook_attn_out", "hook_mlp_out"}

    def total(sizes):
        def add_noise(x, own):
            return x + sizes[own] * jnp.sin(jnp.arange(x.size)).reshape(x.shape)

        return jaxllm.score(*rows, patch={"*": add_noise}, **adapter).sum()

    slopes = jax.jit(jax.grad(total))(dict.fromkeys(seen, 0.0))
    assert not [own for own, slope in slopes.items() if not 0 < abs(slope) < np.inf]


def test_wrong_names_and_patches_are_explained(llama):
    for settings, message in [
        ({"probes": ["blocks.2.hook_mlp_out"]}, "matches no name.* N up to 1, .* attn.hook_k"),
        ({"probes": 3}, "probes has 3"),
        ({"patch": [("*", abs)]}, "patch is a list"),
        ({"patch": {"*.hook_z": 0}}, r"patch\['blocks.0.attn.hook_z'\] is a int"),
        ({"patch": {"*.hook_z": lambda z, _: z[0]}}, r"expected shape \(2, 7, 6, 32\)"),
    ]:
        with pytest.raises(JaxllmError, match=message):
            jaxllm.score(*llama, *ROWS, **settings)
    with pytest.raises(JaxllmError, match=r"patch has '\*.hook_pattern', which matches no name"):
        jaxllm.generate(*llama, *ROWS, patch={"*.hook_pattern": lambda x, _: x})
