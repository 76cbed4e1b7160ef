import json
import threading
from concurrent.futures import ThreadPoolExecutor

import chex
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM, JaxllmError
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.checkpoint.settings import Settings
from jaxllm.checkpoint.source import open_source
from jaxllm.checkpoint.weights import loading_params
from tests import families, tiny
from tests.helpers import load

TENSORS = tiny.weights(tiny.BASE)


def params(folder):
    return load(folder, "xla")[1]


def test_shards_load_like_one_file_and_other_weight_files_are_ignored(tmp_path, checkpoint):
    tiny.write_checkpoint(tmp_path, shards=3)
    (tmp_path / "consolidated.safetensors").write_text("not read")
    chex.assert_trees_all_equal(params(tmp_path), params(checkpoint))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("gpt2", "transformer.", ""),
        ("opt", "model.", ""),
        ("gemma3", "language_model.model.", "model.language_model."),
        ("t5", "shared.", "encoder.embed_tokens."),
    ],
)
def test_tensors_may_have_other_prefixes(tmp_path, name, old, new):
    tensors = families.weights(families.recorded(name)["shapes"])
    renamed = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    other = tiny.write_checkpoint(tmp_path / "other", families.CONFIGS[name], renamed)
    chex.assert_trees_all_equal(params(other), params(families.write_checkpoint(tmp_path, name)))


def test_pickled_weights_are_not_read(tmp_path):
    (tiny.write_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(JaxllmError, match=r"never unpickles.*save_pretrained"):
        params(tmp_path)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [({"dtype": "float16"}, "float16"), ({"torch_dtype": "float32"}, "float32"), ({}, "bfloat16")],
)
def test_the_type_is_the_configs_or_else_the_tensors(tmp_path, stated, expected):
    tensors = {name: tensor.astype(jnp.bfloat16) for name, tensor in TENSORS.items()}
    tiny.write_checkpoint(tmp_path, tiny.BASE | {"torch_dtype": None} | stated, tensors)
    assert LLM(tmp_path, max_num_batched_tokens=1)._engine.runner.state.cache.dtype == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = json.dumps(tiny.BASE, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert Settings.read(open_source(str(tmp_path))).config == tiny.BASE


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "no tensor lm_head.weight"),
        (np.zeros((3, 72), np.float32), r"lm_head.weight has shape \(3, 72\).*\(300, 72\)"),
        (np.zeros((300, 72), np.int8), "lm_head.weight has type I8"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, tensor, message):
    tensors = {n: t for n, t in (TENSORS | {"lm_head.weight": tensor}).items() if t is not None}
    with pytest.raises(JaxllmError, match=message):
        params(tiny.write_checkpoint(tmp_path, tensors=tensors))


SHARD, INDEX = "model-2-of-2.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, None, f"missing the shard {SHARD}"),
        (SHARD, lambda data: data[:-10], f"{SHARD} is truncated"),
        (SHARD, lambda data: b"", f"{SHARD} is truncated"),
        (INDEX, None, "neither model.safetensors nor"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        (INDEX, lambda data: data.replace(b'"model-2', b'"../model-2'), "outside the checkpoint"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON.*line"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", lambda data: data[:99], "tokenizer.json is not valid JSON"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, file, damage, message):
    path = tiny.write_checkpoint(tmp_path, shards=2) / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(JaxllmError, match=message):
        LLM(tmp_path)


def test_an_error_on_the_loading_thread_reaches_the_caller(checkpoint):
    def prepare(_):
        raise JaxllmError("no room")

    found = Checkpoint.open(str(checkpoint), "auto", None, None)
    specs, groups = found.weight_specs(found.model, None), found.model.weight_groups()
    loading = loading_params(found.parameters(), specs, groups, prepare)
    with loading as loaded, pytest.raises(JaxllmError, match="no room"):
        loaded()


def test_an_interrupted_start_does_not_wait_for_the_other_weights(checkpoint, monkeypatch):
    prepared, leaving = [], threading.Event()

    class Pool(ThreadPoolExecutor):
        def shutdown(self, **options):
            super().shutdown(wait=False, **options)
            leaving.set()
            super().shutdown()

    monkeypatch.setattr("jaxllm.checkpoint.weights.ThreadPoolExecutor", Pool)
    found = Checkpoint.open(str(checkpoint), "auto", None, None)
    arguments = (
        found.parameters(),
        found.weight_specs(found.model, None),
        found.model.weight_groups(),
    )
    loading = loading_params(*arguments, lambda _: prepared.append(leaving.wait()))
    with pytest.raises(KeyboardInterrupt), loading:
        raise KeyboardInterrupt
    assert len(prepared) <= 1
