"""Adapters as pytrees: generating, training and saving."""

import copy
import json

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from safetensors.numpy import load_file

import jaxllm
from jaxllm import JaxllmError
from jaxllm.checkpoint.preparing import map_weights
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla.quantized import dequantize
from tests import adapters, families, tiny
from tests.helpers import padded

IDS, LENGTHS = padded([tiny.TOKENS[:12], tiny.TOKENS[20:29]])


def load(folder, name, **options):
    base = families.write_checkpoint(folder / "model", adapters.SETTINGS[name][0])
    model, params, _ = jaxllm.load(base, **options)
    return model, params, jaxllm.load_adapter(model, adapters.write_adapter(folder / "own", name))


def dequantized(params):
    return map_weights(lambda w: np.asarray(dequantize(w, np.float32)), params)


@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_generate_gives_pefts_tokens(tmp_path, name):
    model, params, adapter = load(tmp_path, name)
    settings = {"adapter": adapter, "max_tokens": 24, "stop_ids": ()}
    out = jaxllm.generate(model, params, *padded(families.PROMPTS), **settings)
    assert out.tokens.tolist() == adapters.recorded(name)["greedy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", adapters.DIFFERENTIATED)
def test_gradients_equal_pefts(tmp_path, name):
    """In GPT-2, queries, keys and values share an `a`."""
    (model, params, adapter), ids = load(tmp_path, name), np.array([families.tokens(name)])
    gradient = jax.grad(
        lambda own: jaxllm.score(model, params, ids, [300], adapter=own, remat=True).sum()
    )(adapter)
    g, p = (np.float64(ravel_pytree(tree)[0]) for tree in (gradient, adapter))
    np.testing.assert_allclose([g @ g, g @ p], adapters.recorded(name)["gradient"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_optax_trains_a_new_adapter_over_quantized_weights(checkpoint, tmp_path, remat):
    """The reference is a plain model, with the dequantized weights and the adapter added up."""
    model, params, _ = jaxllm.load(checkpoint, quantization="int4")
    adapter = jaxllm.new_adapter(
        model, jax.random.key(0), rank=2, alpha=6, target_modules=["v_proj"]
    )
    optimizer, plain = optax.adam(0.03), dequantized(params)

    @jax.jit
    def train(params, adapter, state):
        loss, gradient = jax.value_and_grad(
            lambda own: -jaxllm.score(model, params, IDS, LENGTHS, adapter=own, remat=remat).sum()
        )(adapter)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapter, updates), state, loss

    state, losses = optimizer.init(adapter), []
    for _ in range(20):
        last, (adapter, state, loss) = adapter, train(params, adapter, state)
        losses.append(loss)
    assert losses[-1] < 0.8 * losses[0]

    jaxllm.save(model, last, tmp_path)
    merged, saved = copy.deepcopy(plain), load_file(tmp_path / "adapter_model.safetensors")
    for layer in range(2):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_"
        own = merged[f"layers_{layer}"]["self_attn"]["v_proj"]
        own["weight"] = own["weight"] + 3 * saved[f"{name}B.weight"] @ saved[f"{name}A.weight"]
    expected = [-jaxllm.score(model, tree, IDS, LENGTHS).sum() for tree in (plain, merged)]
    np.testing.assert_allclose([losses[0], losses[-1]], expected, rtol=1e-5)


@pytest.mark.parametrize("name", [*adapters.OF_LLAMA, "gpt2", "bloom", "t5"])
def test_saving_gives_back_pefts_tensors_and_scales(tmp_path, name):
    model, _, adapter = load(tmp_path, name, backend="xla")
    jaxllm.save(model, adapter, tmp_path / "saved")
    expected = {key: value for key, value in adapters.tensors(name).items() if "lora_" in key}
    np.testing.assert_equal(load_file(tmp_path / "saved" / "adapter_model.safetensors"), expected)
    again = jaxllm.load_adapter(model, tmp_path / "saved")
    assert {n: lora.scale for n, lora in again.items()} == pytest.approx(
        {n: lora.scale for n, lora in adapter.items()}
    )
    config = json.loads((tmp_path / "saved" / "adapter_config.json").read_text())
    assert config["fan_in_fan_out"] == (name == "gpt2")


def test_a_saved_config_targets_no_expert_that_is_named_like_a_dense_layers_module(tmp_path):
    model = build_model(families.CONFIGS["qwen3_moe"], XlaBackend())
    for modules, names in (["q_proj"], ["q_proj"]), (["up_proj"], ["model.layers.0.mlp.up_proj"]):
        adapter = jaxllm.new_adapter(model, jax.random.key(0), target_modules=modules)
        jaxllm.save(model, adapter, tmp_path)
        assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == names


def test_a_new_adapter_has_the_modules_and_shapes_of_pefts(tmp_path):
    model, _, theirs = load(tmp_path, "all-linear", backend="xla")
    ours = jaxllm.new_adapter(model, jax.random.key(0), rank=9, alpha=24)
    assert jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, theirs)
    both = jaxllm.new_adapter(model, jax.random.key(0), target_modules=".*(embed_tokens|head)")
    zeros = {name: (not lora.a.any(), not lora.b.any()) for name, lora in both.items()}
    assert zeros == {"model.embed_tokens": (True, False), "lm_head": (False, True)}


def test_wrong_arguments_are_named(cpu, tmp_path):
    (model, params), key = cpu, jax.random.key(0)
    adapter = jaxllm.new_adapter(model, key, rank=9, target_modules=["q_proj"])
    name, lora = next(iter(adapter.items()))
    for wrong, message in [
        ("a/folder", "adapter is a str"),
        (params, "adapter is a dict with no Lora"),
        ({"h.0.attn": lora}, r"adapter\['h.0.attn'\] is not"),
        ({name.replace("q_", "k_"): lora}, r"takes \(rank, 72\) and \(24, rank\)"),
    ]:
        for function in (jaxllm.score, jaxllm.generate):
            with pytest.raises(JaxllmError, match=message):
                function(model, params, IDS, LENGTHS, adapter=wrong)
    for wrong, message in [
        ({"rank": 0}, "rank is 0"),
        ({"alpha": "8"}, "alpha is '8'"),
        ({"target_modules": ["q_proj", "c_attn"]}, "'c_attn'.*matches no module.*q_proj"),
        ({"target_modules": "q_proj"}, "give a list"),
    ]:
        with pytest.raises(JaxllmError, match=message):
            jaxllm.new_adapter(model, key, **wrong)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_quantized_weights_are_saved_as_their_values(tmp_path, name):
    base = families.write_checkpoint(tmp_path / "base", name)
    model, params, _ = jaxllm.load(base, dtype="float16", backend="xla", quantization="int8")
    jaxllm.save(model, params, tmp_path / "saved")
    _, saved, _ = jaxllm.load(tmp_path / "saved", backend="xla")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(saved)} == {"float16"}
    expected = jax.tree.map(np.float16, dequantized(params))
    jax.tree.map(np.testing.assert_array_equal, saved, expected)
