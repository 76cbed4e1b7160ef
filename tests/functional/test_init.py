"""`init` gives a model that trains, saves and serves; `merge` folds an adapter in."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import jaxllm
from jaxllm import JaxllmError
from tests import adapters, families, pooling, tiny, vision
from tests.functional.rollouts import IDS, LENGTHS, random_adapter

KEY = jax.random.key(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*families.CONFIGS])
def test_a_new_model_starts_near_uniform_learns_and_saves(tmp_path, checkpoint, name):
    model, params = jaxllm.init(families.CONFIGS[name], KEY, tokenizer=checkpoint)
    ids = np.array([[*tiny.TOKENS[:8], 0, *tiny.TOKENS[8:24]]])

    @jax.jit
    def step(params):
        def loss(params):
            return -jaxllm.score(model, params, ids, [25])[0, 9:].mean()

        value, gradient = jax.value_and_grad(loss)(params)
        return value, jax.tree.map(lambda x, g: x - 0.003 * jax.numpy.sign(g), params, gradient)

    losses = []
    for _ in range(20):
        value, params = step(params)
        losses.append(value)
    assert losses[0] == pytest.approx(np.log(300), abs=0.3)
    assert losses[-1] < losses[0] - 0.3
    jaxllm.save(model, params, tmp_path)
    assert jaxllm.load(tmp_path)[2].encode("a") == jaxllm.load(checkpoint)[2].encode("a")
    jax.tree.map(np.testing.assert_array_equal, jaxllm.load(tmp_path)[1], params)


def test_a_new_model_is_served_and_follows_its_config(tmp_path, checkpoint):
    file = tmp_path / "small.json"
    file.write_text("\ufeff" + json.dumps(tiny.BASE | {"initializer_range": 0.05}))
    (tmp_path / "words").mkdir()
    tiny.write_tokenizer(tmp_path / "words")
    model, params = jaxllm.init(file, KEY, tokenizer=tmp_path / "words", dtype="bfloat16")
    layer = params["layers_0"]["mlp"]
    assert layer["up_proj"]["weight"].dtype == "bfloat16"
    assert np.float32(layer["up_proj"]["weight"]).std() == pytest.approx(0.05, rel=0.05)
    assert (layer["up_proj"]["weight"] != layer["gate_proj"]["weight"]).any()
    assert jaxllm.init(file, KEY, tokenizer=tmp_path / "words", dtype="bfloat16")[0] == model
    llm = jaxllm.LLM(model, params, max_num_seqs=1, max_num_batched_tokens=8)
    assert llm.generate("Hi", jaxllm.SamplingParams(ignore_eos=True))[0].outputs[0].token_ids

    jaxllm.save(*jaxllm.init(checkpoint, KEY), tmp_path / "saved")
    ours, theirs = (
        load_file(own / "model.safetensors") for own in (tmp_path / "saved", checkpoint)
    )
    assert jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, theirs)
    assert (ours["model.norm.weight"] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", vision.MODELS)
def test_a_new_vision_tower_gets_a_gradient(tmp_path, name):
    tokenizer = jaxllm.load(vision.write_checkpoint(tmp_path, name))[2]
    (tmp_path / "model.safetensors").unlink()
    model, params = jaxllm.init(tmp_path, KEY)
    ids, lengths, images = tokenizer.batch_with_images(vision.CHATS[:1])
    gradient = jax.grad(lambda own: jaxllm.score(model, own, ids, lengths, images=images).sum())
    tower = flatten_dict(gradient(params)["vision"])
    learned = [x for path, x in tower.items() if not path[-1].endswith(("_min", "_max"))]
    assert np.mean([0 < np.abs(x).max() < np.inf for x in learned]) > 0.9  # a key's bias has none


@pytest.mark.slow
@pytest.mark.parametrize("name", [*pooling.EMBEDDERS, *pooling.CLASSIFIERS])
def test_a_new_encoder_tells_texts_apart(tmp_path, name):
    model, params = jaxllm.init(pooling.write_checkpoint(tmp_path, name), KEY)
    vectors = jaxllm.embed(model, params, IDS, LENGTHS)
    assert np.isfinite(vectors).all()
    assert (vectors[0] != vectors[1]).any()


def test_wrong_arguments_of_init_are_named(tmp_path, checkpoint):
    for config, settings, message in [
        (7, {}, "config is a int"),
        ({"model_type": "llama"}, {}, "vocab_size"),
        (tiny.BASE | {"odd": {1}}, {}, "config cannot be written as JSON"),
        (tiny.BASE | {"initializer_range": -1}, {}, "initializer_range -1"),
        (tiny.BASE | {"vocab_size": 99}, {"tokenizer": checkpoint}, "vocab_size of 99"),
        (tiny.BASE, {"tokenizer": tmp_path}, "which has no tokenizer.json"),
        (tiny.BASE, {"tokenizer": 7}, "tokenizer is a int"),
        (tiny.BASE, {"dtype": "int8"}, "dtype is 'int8'"),
    ]:
        with pytest.raises(JaxllmError, match=message):
            jaxllm.init(config, KEY, **settings)
    with pytest.raises(JaxllmError, match="key is 0"):
        jaxllm.init(tiny.BASE, 0)
    with pytest.raises(JaxllmError, match="give init a tokenizer"):
        jaxllm.LLM(*jaxllm.init(tiny.BASE, KEY))


@pytest.mark.slow_cases("*", but=["bloom"])
@pytest.mark.parametrize("name", [*families.CONFIGS])
def test_merged_weights_compute_what_the_adapter_does(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="float32")
    adapter = jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / "adapter", name))
    rows = [families.tokens(name)], [300]
    if model.config.tie_word_embeddings:
        with pytest.raises(JaxllmError, match="head and embeddings are one matrix"):
            jaxllm.merge(model, params, adapter)
        adapter = {
            module: lora
            for module, lora in adapter.items()
            if 300 not in (*lora.a.shape, *lora.b.shape)
        }
    expected = jaxllm.logits(model, params, *rows, adapter=adapter)
    merged = jaxllm.logits(model, jaxllm.merge(model, params, adapter), *rows)
    assert_allclose(merged, expected, atol=5e-4)


def test_merging_dequantizes_only_what_the_adapter_changes(checkpoint):
    model, params, _ = jaxllm.load(checkpoint, quantization="int4")
    adapter = random_adapter(model, 0, target_modules=["q_proj", "embed_tokens"])
    merged = jaxllm.merge(model, params, adapter)
    assert merged["lm_head"]["weight"] is params["lm_head"]["weight"]
    ours, before = (own["layers_1"]["self_attn"]["q_proj"]["weight"] for own in (merged, params))
    lora = adapter["model.layers.1.self_attn.q_proj"]
    assert_allclose(ours, before.dequantize() + 1.5 * np.float64(lora.b) @ lora.a, atol=1e-6)
