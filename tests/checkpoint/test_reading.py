"""Checkpoints are read as transformers or llama.cpp reads them, and nothing is dropped unseen."""

import json
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxllm
from jaxllm import JaxllmError
from jaxllm.checkpoint.settings import Settings
from jaxllm.checkpoint.source import open_source
from jaxllm.metal_plugin import discovery
from tests import families, gguf_files, tiny

TIED = tiny.BASE | {"tie_word_embeddings": True}
TENSORS = tiny.weights(tiny.BASE)
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def load(folder, **options):
    return jaxllm.load(folder, backend="xla", **options)


def tensors_of(name):
    return families.weights(families.recorded(name)["shapes"])


def write(folder, name, changes=(), tensors=None):
    config = families.CONFIGS[name] | dict(changes)
    return tiny.write_checkpoint(folder, config, tensors or tensors_of(name))


def assert_same_model(first, second):
    (a, a_params, _), (b, b_params, _) = first, second
    assert (type(a), a.config.kinds) == (type(b), b.config.kinds)
    chex.assert_trees_all_equal(a_params, b_params)


@pytest.mark.parametrize("form", ["one file", "shards", "gguf"])
def test_a_tied_config_with_a_head_of_its_own_is_the_untied_model(tmp_path, checkpoint, form):
    path = tiny.write_checkpoint(tmp_path, TIED, TENSORS, shards=3 if form == "shards" else 1)
    if form == "gguf":  # as candle writes them
        path = gguf_files.write(tmp_path / "m.gguf", {}, gguf_files.encode_all(TENSORS, "F32"))
    assert_same_model(load(path), load(checkpoint))


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "opt", "bloom", "gemma3", "lfm2", "t5"])
def test_a_head_that_differs_in_its_last_value_is_used_and_saved(tmp_path, name):
    tensors = tensors_of(name)
    pattern = r"(embed_tokens|wte|word_embeddings|shared)\.weight"
    (head,) = (tensor.copy() for key, tensor in tensors.items() if re.search(pattern, key))
    head[-1, -1] += 1
    key = f"language_model.{HEAD}" if name == "gemma3" else HEAD
    model, params, _ = load(write(tmp_path / "in", name, tensors=tensors | {key: head}))
    np.testing.assert_array_equal(params["lm_head"]["weight"], head)
    jaxllm.save(model, params, tmp_path / "out")
    again, restored, _ = load(tmp_path / "out")
    assert again.config == model.config
    chex.assert_trees_all_equal(restored, params)
    if name != "t5":  # so that programs which trust the config use the head too
        config = json.loads((tmp_path / "out/config.json").read_text())
        assert config["tie_word_embeddings"] is False


@pytest.mark.parametrize("stored", ["copy", "wider copy", "head alone"])
def test_a_head_that_is_the_embeddings_stays_tied(tmp_path, stored):
    table = TENSORS[EMBEDDINGS].astype(jnp.bfloat16)
    head = table.astype(np.float32) if stored == "wider copy" else table
    tensors = TENSORS | {EMBEDDINGS: table, HEAD: head}
    if stored == "head alone":
        del tensors[EMBEDDINGS]
    params = load(tiny.write_checkpoint(tmp_path, TIED, tensors))[1]
    assert "lm_head" not in params
    np.testing.assert_array_equal(params["embed_tokens"]["weight"], table.astype(np.float32))


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "v_head.summary.weight"),
        ("gpt2", "transformer.h.1.attn.bias"),
        ("gptj", "transformer.h.0.attn.masked_bias"),
        ("opt-350m", "decoder.version"),
        ("t5", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"),
    ],
)
def test_what_published_checkpoints_store_in_vain_is_passed_over(tmp_path, name, extra):
    tensors = tensors_of(name) | {extra: np.ones(3, np.uint8)}
    assert_same_model(load(write(tmp_path, name, tensors=tensors)), load(write(tmp_path, name)))


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "model.layers.0.self_attn.k_norm.weight"),
        ("llama", "model.layers.2.input_layernorm.weight"),
        ("llama", "score.weight"),
        ("qwen2", "lm_head.bias"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.4.w1.weight"),
        ("t5", "decoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"),
    ],
)
def test_any_other_tensor_without_a_place_is_refused_by_name(tmp_path, name, extra):
    with pytest.raises(JaxllmError, match=f"'{extra}'.*has no place"):
        load(write(tmp_path, name, tensors=tensors_of(name) | {extra: np.ones(72, np.float32)}))


def test_copies_of_one_parameter_must_agree(tmp_path):
    tensors, copy = tensors_of("t5"), "decoder.embed_tokens.weight"
    load(write(tmp_path, "t5", tensors=tensors | {copy: tensors["shared.weight"]}))
    with pytest.raises(JaxllmError, match=f"different values in {copy} and shared.weight"):
        load(write(tmp_path, "t5", tensors=tensors | {copy: -tensors["shared.weight"]}))


def fused(name):
    """As transformers 5 holds experts: [experts, gate's rows and then up's, width]."""
    tensors, stacks = {}, {}
    for key, tensor in tensors_of(name).items():
        key = key.replace("block_sparse_moe", "mlp")
        if match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)\.weight", key):
            role = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(match[3], match[3])
            stacks.setdefault(match[1], {}).setdefault(role, []).append(tensor)
        else:
            tensors[key] = tensor
    for key, own in stacks.items():
        tensors[f"{key}.gate_up_proj"] = np.concatenate([own["gate_proj"], own["up_proj"]], 1)
        tensors[f"{key}.down_proj"] = np.stack(own["down_proj"])
    return tensors


@pytest.mark.parametrize(("name", "devices"), [("qwen3_moe", 1), ("mixtral", 1), ("mixtral", 2)])
def test_experts_may_be_fused(tmp_path, name, devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("model",)) if devices > 1 else None
    found = load(write(tmp_path / "fused", name, tensors=fused(name)), mesh=mesh)
    assert_same_model(found, load(write(tmp_path / "apart", name), mesh=mesh))


def test_qwen2_has_biases_whatever_its_config_says(tmp_path):
    expected, off = load(write(tmp_path, "qwen2")), {"attention_bias": False}
    assert_same_model(load(write(tmp_path, "qwen2", off)), expected)
    weights = {key: tensor for key, tensor in tensors_of("qwen2").items() if "bias" not in key}
    params = load(write(tmp_path, "qwen2", off, weights))[1]
    np.testing.assert_array_equal(params["layers_1"]["self_attn"]["k_proj"]["bias"], np.zeros(24))
    with pytest.raises(JaxllmError, match=r"no tensor .*bias"):
        load(write(tmp_path, "qwen2", tensors=weights))


def test_ministral_has_a_window_in_the_layers_that_it_lists(tmp_path):
    changes = {"model_type": "ministral", "layer_types": ["full_attention", "sliding_attention"]}
    model = load(write(tmp_path, "mistral", changes))[0]
    assert [kind.attention.window for kind in model.config.kinds] == [None, 37]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("t5", "T5ForSequenceClassification"),
        ("qwen2", "Qwen2ForRewardModel"),
        ("gpt2", "GPT2ForTokenClassification"),
        ("t5", "T5EncoderModel"),
    ],
)
def test_a_head_that_is_not_implemented_is_refused_by_name(tmp_path, name, architecture):
    with pytest.raises(JaxllmError, match=f"'{architecture}' has a head that is not supported"):
        load(write(tmp_path, name, {"architectures": [architecture]}))


def test_yarn_has_its_usual_amplitude_beside_an_attn_factor_which_is_logged(tmp_path, caplog):
    folder = write(tmp_path, "llama", {"rope_scaling": YARN | {"attn_factor": 0.8782}})
    keys = {"llama.rope.scaling.yarn_attn_factor": 0.8782}
    file = gguf_files.write_model(
        tmp_path / "m.gguf", tiny.BASE | {"rope_scaling": YARN}, None, keys
    )
    for path in folder, file:
        caplog.clear()
        assert load(path)[0].config.rope.amplitude == pytest.approx(1 + 0.1 * math.log(4))
        assert "attn_factor" in caplog.text


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
def test_phi3_was_trained_on_4096_tokens_unless_it_says_otherwise(tmp_path, section):
    changes = {"original_max_position_embeddings": None, "max_position_embeddings": 16384}
    changes |= {"rope_scaling": None} | {section: {"rope_type": "su", **families.FACTORS}}
    rope = load(write(tmp_path, "phi3", changes))[0].config.rope
    assert (rope.short_length, rope.amplitude) == (4096, pytest.approx(math.sqrt(1 + 2 / 12)))


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("gptj", {"rope_theta": 50.0}, "rope_theta"),
        ("mixtral", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
    ],
)
def test_a_setting_that_transformers_ignores_is_logged(tmp_path, caplog, name, changes, word):
    expected = load(write(tmp_path, name))[0].config
    assert not caplog.text
    assert load(write(tmp_path, name, changes))[0].config == expected
    assert word in caplog.text


def test_an_end_token_may_be_a_whole_float(tmp_path):
    assert load(write(tmp_path, "llama", {"eos_token_id": [1.0, 7.0]}))[0].eos_ids == (1, 7)
    with pytest.raises(JaxllmError, match=r"eos_token_id is 1\.5"):
        load(write(tmp_path, "llama", {"eos_token_id": 1.5}))


def test_generation_settings_are_config_jsons_only_without_a_file_of_their_own(tmp_path):
    write(tmp_path, "t5", {"do_sample": True, "top_p": 0.5, "top_k": None})
    generation = Settings.read(open_source(str(tmp_path))).generation
    assert generation.items() >= {"do_sample": True, "top_p": 0.5}.items()
    assert not {"top_k", "d_model"} & generation.keys()
    own = {"temperature": 0.3, "decoder_start_token_id": 5}
    tiny.write_json(tmp_path / "generation_config.json", own)
    assert Settings.read(open_source(str(tmp_path))).generation == own
    assert load(tmp_path)[0].config.marker == 5


def test_a_link_to_a_lost_file_is_not_an_absent_file(tmp_path):
    (write(tmp_path, "llama") / "generation_config.json").symlink_to(tmp_path / "blob")
    with pytest.raises(JaxllmError, match=r"generation_config\.json is a link to .*blob"):
        load(tmp_path)


def test_a_file_in_another_encoding_is_named(tmp_path):
    (write(tmp_path, "llama") / "generation_config.json").write_bytes('{"é": 1}'.encode("cp1252"))
    with pytest.raises(JaxllmError, match=r"generation_config\.json .*save it as UTF-8"):
        load(tmp_path)


@pytest.mark.parametrize(
    "key", ["quantization_config", "hidden_act", "model_type", "rope_scaling", "eos_token_id"]
)
def test_an_error_does_not_quote_all_of_a_huge_value(tmp_path, key):
    names = [f"model.layers.{index}.mlp.gate" for index in range(500)]
    value = {"quant_method": "hqq", "skipped": names} if key == "quantization_config" else names
    with pytest.raises(JaxllmError, match=key.removesuffix("ization_config")) as caught:
        load(write(tmp_path, "llama", {key: value}))
    assert len(str(caught.value).partition("supported: bert")[0]) < 450
    assert ("'hqq'" in str(caught.value)) == (key == "quantization_config")


@pytest.mark.parametrize(("name", "expected"), [("llama", "float16"), ("gemma2", "bfloat16")])
def test_auto_is_not_float16_for_a_family_that_overflows_it(tmp_path, name, expected):
    folder = write(tmp_path, name, {"torch_dtype": "float16"})
    assert load(folder)[0].dtype == expected
    assert load(folder, dtype="float16")[0].dtype == "float16"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"), [("llama", "float16"), ("gemma2", "float32"), ("t5", "float32")]
)
def test_auto_on_jax_metal_is_a_type_that_the_family_fits(tmp_path, monkeypatch, name, expected):
    monkeypatch.setenv(discovery.CHOICE, "jax-metal")
    model = jaxllm.load(write(tmp_path, name, {"torch_dtype": "bfloat16"}), backend="metal")[0]
    assert (model.backend.name, model.dtype) == ("metal", expected)


def test_an_untied_save_has_both_matrices(tmp_path):
    jaxllm.save(*load(tiny.write_checkpoint(tmp_path, TIED, TENSORS))[:2], tmp_path)
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), TENSORS)
