"""Adapters' files as people have them, and those that must be refused."""

import json
import os
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import JaxllmError
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend
from tests import adapters, families, gguf_files, tiny
from tests.checkpoint.test_hub import hub  # noqa: F401

LAYER = adapters.WRAPPER + "model.layers.0."
Q = LAYER + "self_attn.q_proj."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jaxllm.load(families.write_checkpoint(tmp_path_factory.mktemp("base"), "llama"))[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora to True, and DoRA is not supported"),
        ({"modules_to_save": ["lm_head"]}, r"modules_to_save to \['lm_head'\]"),
        ({"bias": "all"}, "bias to 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights to 'pissa_niter_4'"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights to 'loftq'"),
        ({"init_lora_weights": "OLoRA"}, "init_lora_weights to 'OLoRA'"),
        ({"r": 8}, r"has shape \(4, 72\), and this model at rank 8.*check the ranks"),
        ({"r": 0}, r">= 1 - at `\$.r`"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha and alpha_pattern must be finite"),
        ({"target_modules": "(q_proj"}, "not a regular expression"),
        ({"target_modules": ["q_proj"]}, "tensors for model.layers.0.self_attn.v_proj, which"),
    ],
)
def test_a_setting_is_refused_by_name(model, tmp_path, changes, message):
    with pytest.raises(JaxllmError, match=f"adapter {tmp_path}: .*{message}"):
        jaxllm.load_adapter(model, adapters.write_adapter(tmp_path, "attention", **changes))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (Q + "lora_magnitude_vector", np.ones(72, "f4"), "lora_magnitude_vector is not part of"),
        (Q + "base_layer.bias", np.ones(72, "f4"), "base_layer.bias is not part of"),
        (LAYER + "input_layernorm.weight", np.ones(72, "f4"), "layernorm.weight is not part of"),
        (LAYER + "mlp.experts.0.w1.lora_A.weight", np.ones((4, 72), "f4"), "experts, routers"),
        (Q + "lora_A.weight", np.ones((4, 72), "i1"), "has type I8"),
        (Q + "lora_A.weight", np.full((4, 72), np.inf, "f4"), "NaN or infinite"),
        (Q + "lora_B.weight", None, "no tensor model.layers.0.self_attn.q_proj.lora_B.weight"),
        (adapters.WRAPPER + "lm_head.weight", np.ones((302, 72), "f4"), "If it adds tokens"),
        (adapters.WRAPPER + "lm_head.weight", np.ones((300, 72), "f4"), "differs from the model's"),
    ],
)
def test_a_tensor_is_refused_by_name(model, tmp_path, name, tensor, message):
    weights = adapters.tensors("attention") | {name: tensor}
    weights = {key: value for key, value in weights.items() if value is not None}
    with pytest.raises(JaxllmError, match=message):
        jaxllm.load_adapter(model, adapters.write_adapter(tmp_path, "attention", weights))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny.BASE | {"hidden_size": 96}, r"has shape \(4, 72\).*takes \(4, 96\)"),
        (tiny.BASE | {"num_key_value_heads": 3}, r"has shape \(24, 4\).*takes \(36, 4\)"),
        (tiny.BASE | {"num_hidden_layers": 1}, "layers.1.*a module that this model does not have"),
        (tiny.BASE | {"num_hidden_layers": 3}, "no tensors for model.layers.2.self_attn"),
        (families.CONFIGS["gpt2"], "a module that this model does not have"),
    ],
)
def test_an_adapter_for_another_model_is_refused(tmp_path, config, message):
    other = build_model(config, XlaBackend())
    with pytest.raises(JaxllmError, match=f"{message}.*was it made for another model"):
        jaxllm.load_adapter(other, adapters.write_adapter(tmp_path, "attention"))


def test_only_a_setting_that_is_unknown_gets_a_warning(model, tmp_path, caplog):
    jaxllm.load_adapter(model, adapters.write_adapter(tmp_path, "attention"))
    assert not caplog.text
    jaxllm.load_adapter(model, adapters.write_adapter(tmp_path, "attention", use_next_idea=True))
    assert "use_next_idea" in caplog.text


def test_a_model_of_another_name_gets_a_warning(model, tmp_path, caplog):
    cached = model.clone(folder=tmp_path / "models--org--Small" / "snapshots" / "abc")
    for stated, warns in (("mirror/small", False), ("org/Small-Instruct", True)):
        adapters.write_adapter(tmp_path, "attention", base_model_name_or_path=stated)
        jaxllm.load_adapter(cached, tmp_path)
        assert (f"made for {stated!r}, and the model is 'org/Small'" in caplog.text) == warns


def test_broken_folders_are_explained_before_the_models_weights_are_looked_for(tmp_path):
    base, folder = tiny.write_checkpoint(tmp_path / "base"), tmp_path / "adapter"
    (base / "model.safetensors").unlink()

    def refused(message, path=folder):
        with pytest.raises(JaxllmError, match=message):
            jaxllm.LLM(base, lora_modules={"mine": path})

    refused("there is no such folder")
    refused("has no adapter_config.json", base)
    weights = adapters.write_adapter(folder, "attention") / "adapter_model.safetensors"
    refused("it is a file", weights)
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("truncated or damaged")
    weights.rename(folder / "adapter_model.bin")
    refused("never unpickles adapter_model.bin")


def test_old_and_new_configs_and_narrow_tensors_are_read(model, tmp_path):
    clean = jaxllm.load_adapter(model, adapters.write_adapter(tmp_path, "llama"))
    assert any("base_layer" in name for name in adapters.tensors("llama"))
    narrow = {k: v.astype(jnp.bfloat16) for k, v in adapters.tensors("llama").items()}
    fields = adapters.recorded("llama")["config"]
    old = {key: fields[key] for key in ("r", "lora_alpha", "target_modules", "peft_type")}
    adapters.write_adapter(tmp_path, "llama", narrow)
    text = json.dumps(old | {"rank_pattern": None, "a_later_setting": {"x": 1}}, indent=1)
    (tmp_path / "adapter_config.json").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16).astype("f4"), clean)
    jax.tree.map(np.testing.assert_array_equal, jaxllm.load_adapter(model, tmp_path), rounded)


WIDE = tiny.BASE | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def head_adapter(folder, head):
    """An adapter on the head, with `head` as the copy that peft saves."""
    shapes = {"lora_A": (2, head.shape[1]), "lora_B": (len(head), 2)}
    tensors = {name: np.ones(shape, "f4") for name, shape in shapes.items()} | {"base_layer": head}
    tensors = {f"{adapters.WRAPPER}lm_head.{name}.weight": x for name, x in tensors.items()}
    return adapters.write_adapter(folder, "attention", tensors, r=2, target_modules=["lm_head"])


@pytest.mark.parametrize(
    ("kind", "change"), [("F16", 0.02), ("Q8_0", 0.02), ("Q4_0", 0.3), ("Q5_0", 0.15)]
)
def test_a_copy_is_compared_with_a_gguf_file_row_by_row(tmp_path, kind, change):
    tensors = tiny.weights(WIDE)
    head = tensors["lm_head.weight"]
    head[7] *= 1e-6  # an untrained token, whose scales underflow
    file = gguf_files.write_model(tmp_path / "m.gguf", WIDE, gguf_files.encode_all(tensors, kind))
    model = Checkpoint.open(str(file), "auto", None, None).model
    for copy in head, head.astype(jnp.bfloat16):
        assert "lm_head" in jaxllm.load_adapter(model, head_adapter(tmp_path / "same", copy))
    head[-1] += change * head[0]  # one retrained token
    with pytest.raises(JaxllmError, match=r"differs from the model's output\.weight"):
        jaxllm.load_adapter(model, head_adapter(tmp_path / "retrained", head))


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
def test_a_copy_may_be_less_than_half_a_step_from_a_k_format(tmp_path, kind):
    stored = gguf_files.encode_all(tiny.weights(WIDE), kind)
    file = gguf_files.write_model(tmp_path / "m.gguf", WIDE, stored)
    model = Checkpoint.open(str(file), "auto", None, None).model
    head = gguf_files.dequantized(stored)["lm_head.weight"]
    # The codes are random, so the least gap within a run of one scale is nearly always one step.
    gaps = np.diff(np.sort(head.reshape(len(head), -1, 16 if kind == "Q6_K" else 32)))
    steps = np.where(gaps > 1e-6, gaps, np.inf).min(axis=2, keepdims=True)
    steps = np.nan_to_num(steps, posinf=0).repeat(gaps.shape[2] + 1, axis=2).reshape(head.shape)
    assert jaxllm.load_adapter(model, head_adapter(tmp_path / "near", head + 0.25 * steps))
    head[5] += 0.6 * steps[5]
    with pytest.raises(JaxllmError, match="differs from the model's"):
        jaxllm.load_adapter(model, head_adapter(tmp_path / "far", head))


@pytest.mark.parametrize("lost", ["base", "base/model.safetensors", "m.gguf"])
def test_a_copy_that_cannot_be_compared_is_refused(tmp_path, lost):
    gguf_files.write_model(tmp_path / "m.gguf")
    tiny.write_checkpoint(tmp_path / "base")
    model = Checkpoint.open(str(tmp_path / lost.partition("/")[0]), "auto", None, None).model
    with_copy = head_adapter(tmp_path / "head", tiny.weights(tiny.BASE)["lm_head.weight"])
    assert jaxllm.load_adapter(model, with_copy)
    (shutil.rmtree if lost == "base" else os.remove)(tmp_path / lost)
    with pytest.raises(JaxllmError, match=r"base_layer\.weight .* cannot be compared"):
        jaxllm.load_adapter(model, with_copy)
    assert jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / "plain", "attention"))


def test_an_adapter_in_a_models_folder_gets_a_warning(tmp_path, caplog):
    adapters.write_adapter(tiny.write_checkpoint(tmp_path), "attention")
    Checkpoint.open(str(tmp_path), "auto", None, None)
    assert "transformers would apply the adapter" in caplog.text


FETCH = """
from jaxllm import JaxllmError
from jaxllm.checkpoint.peft.adapter_file import _find_folder
for name in ("org/open", "org/gated", "org/missing"):
    try:
        print(sorted(path.name for path in _find_folder(name, None).iterdir()))
    except JaxllmError as error:
        print(error)
"""


@pytest.mark.slow
def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(hub, tmp_path):  # noqa: F811
    adapters.write_adapter(hub.folder, "attention")
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
    for offline in "01":
        command, own = [sys.executable, "-c", FETCH], env | {"HF_HUB_OFFLINE": offline}
        found, *refused = subprocess.check_output(command, env=own, text=True).splitlines()
        assert found == "['adapter_config.json', 'adapter_model.safetensors']"
        assert [bool(re.search("downloaded|is gated|no such model", x)) for x in refused] == [
            True,
            True,
        ]
