"""load, its tokenizer, save, and an engine over what was loaded."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxllm
from jaxllm.functional import saving
from tests import tiny
from tests.fixtures import cases
from tests.helpers import all_logits, padded

GREEDY = jaxllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def test_the_tokenizer_pads_texts_and_chats_and_decodes_arrays(checkpoint):
    tokenizer, expected = jaxllm.load(checkpoint)[2], cases.recorded("tiny")["byte-level"]
    ids, lengths = tokenizer.batch([*cases.TEXTS[:3], cases.CHATS[3]], length=200)
    assert (ids.dtype, ids.shape, lengths.dtype) == (np.int32, (4, 200), np.int32)
    rows = [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]
    assert rows == [*expected["texts"][:3], expected["chat"]]
    noisy = np.where(np.arange(200) < lengths[:, None], ids, 70)[:3]
    assert tokenizer.decode(noisy[None], lengths[None, :3]) == [cases.TEXTS[:3]]
    assert tokenizer.decode(rows[2]) == cases.TEXTS[2]
    with pytest.raises(jaxllm.JaxllmError, match="prompt 1 has 4 tokens, and length is 3"):
        tokenizer.batch(["a", "abc"], length=3)
    with pytest.raises(jaxllm.JaxllmError, match=r"pass one chat as \[messages\]"):
        tokenizer.batch(cases.CHATS[0])


@pytest.mark.parametrize("option", [{"dtype": "int8"}, {"backend": "gpu"}])
def test_a_bad_option_is_named(checkpoint, option):
    with pytest.raises(jaxllm.JaxllmError, match=f"is '{next(iter(option.values()))}'; it must be"):
        jaxllm.load(checkpoint, **option)


@pytest.mark.parametrize("name", ["llama-tied-linear-rope", "olmo2"])
def test_saved_tensors_are_the_ones_that_transformers_read(tmp_path, name):
    model, params, _ = jaxllm.load(tiny.write_checkpoint(tmp_path / "in", tiny.CONFIGS[name]))
    jaxllm.save(model, params, tmp_path / "out")
    np.testing.assert_equal(
        load_file(tmp_path / "out/model.safetensors"), tiny.weights(tiny.CONFIGS[name])
    )
    assert json.loads((tmp_path / "out/config.json").read_text()) == tiny.CONFIGS[name]


def test_a_save_replaces_an_earlier_one_and_loads_to_the_same_logits(tmp_path, monkeypatch):
    model, params, _ = jaxllm.load(tiny.write_checkpoint(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    changed = jax.tree.map(lambda x: (x * 0.5).astype(jnp.bfloat16), params)
    monkeypatch.setattr(saving, "SHARD_BYTES", 100_000)
    jaxllm.save(model, changed, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    assert (tmp_path / "notes.txt").exists()
    again, restored, tokenizer = jaxllm.load(tmp_path)
    assert again.dtype == "bfloat16"
    assert tokenizer.encode(cases.TEXTS[0]) == cases.recorded("tiny")["byte-level"]["texts"][0]
    logits = (all_logits(model, p, tiny.TOKENS[:20]) for p in (changed, restored))
    np.testing.assert_array_equal(*logits)


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    model, params, _ = jaxllm.load(tiny.write_checkpoint(tmp_path))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "save_file", full)
    with pytest.raises(jaxllm.JaxllmError, match="No space left"):
        jaxllm.save(model, params, tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.fixture(scope="module")
def llm(cpu):
    return jaxllm.LLM(*cpu, max_num_batched_tokens=16)


@pytest.mark.parametrize("prepared", [False, True])
def test_updated_params_are_served_with_no_compilation_and_no_stale_prefix(
    cpu, llm, compilations, prepared
):
    (model, params), prompt = cpu, tiny.TOKENS[:50]
    changed = jax.tree.map(lambda x: x[::-1], params)
    expected = jaxllm.generate(model, changed, *padded([prompt]), max_tokens=8, stop_ids=()).tokens
    changed = jaxllm.prepare(model, changed) if prepared else changed
    llm.update_params(params)
    assert (
        llm.generate(prompt, GREEDY)[0].outputs[0].token_ids == cases.recorded("tiny")["llama"][:8]
    )
    assert llm.generate(prompt, GREEDY)[0].num_cached_tokens == 48
    compilations.clear()
    llm.update_params(changed)
    (result,) = llm.generate(prompt, GREEDY)
    assert not compilations
    assert (result.outputs[0].token_ids, result.num_cached_tokens) == (expected.tolist()[0], 0)


@pytest.mark.parametrize(
    ("mlp", "message"),
    [
        (lambda m: m | {"extra": 1}, r"\['mlp'\]\['extra'\] is not a parameter"),
        (lambda m: m | {"up_proj": {}}, r"\['up_proj'\]\['weight'\] is missing"),
        (
            lambda m: m | {"up_proj": m["down_proj"]},
            r"has shape \(72, 100\); the model's is \(100, 72\)",
        ),
        (lambda m: jax.tree.map(lambda x: x.astype(int), m), "has type int32"),
    ],
)
def test_a_mismatched_tree_is_refused_by_its_path(cpu, llm, mlp, message):
    params, layer = cpu[1], cpu[1]["layers_1"]
    llm.update_params(params)
    with pytest.raises(jaxllm.JaxllmError, match=rf"params\['layers_1'\].*{message}"):
        llm.update_params(params | {"layers_1": layer | {"mlp": mlp(layer["mlp"])}})
    (result,) = llm.generate(tiny.TOKENS[:50], GREEDY)
    assert result.outputs[0].token_ids == cases.recorded("tiny")["llama"][:8]
