"""A GGUF file gives the model that it was made from."""

import json
import os
import re
import struct
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from flax import traverse_util

import jaxllm
from jaxllm import JaxllmError
from jaxllm.checkpoint.gguf import tensor
from jaxllm.checkpoint.gguf.header import read_header
from jaxllm.checkpoint.gguf.rearranged import Rearranged
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.quantized import QuantizedWeight
from tests import families, gguf_files, tiny
from tests.gguf_files import dequantized, encode_all, write, write_model
from tests.helpers import all_logits, load
from tests.models.test_families import expected_logits
from tests.ops.test_dense import normal

FLOATS = ["F32", "F16", "BF16"]
QUANTIZED = ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "TQ2_0", "TQ1_0", "MXFP4", *gguf_files.SCALES]
DEQUANTIZE = jax.jit(QuantizedWeight.dequantize)
WIDE = tiny.BASE | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
WIDE |= {"num_attention_heads": 8, "attention_bias": True}
# GGUF has no place for the windows of the recorded Qwen configs, or for T5's largest distance.
UNRECORDED = {
    "qwen2": families.CONFIGS["qwen2"] | {"use_sliding_window": False},
    "qwen3": tiny.BASE | {"model_type": "qwen3", "head_dim": 32},
    "t5": families.T5,
}
SLOW = pytest.mark.slow


def quick(names, but):
    return [pytest.param(name, marks=SLOW if name in but else ()) for name in names]


def weights_of(name):
    shapes = families.recorded(name)["shapes"]
    if name == "t5":
        shapes |= {key: [32, 3] for key in shapes if "relative_attention_bias" in key}
    return families.weights(shapes)


def flat(params):
    return traverse_util.flatten_dict(params, sep=".")


def values(params):
    def widen(weight):
        return DEQUANTIZE(weight) if isinstance(weight, QuantizedWeight) else weight

    return {name: np.asarray(widen(weight), np.float32) for name, weight in flat(params).items()}


def wide_pair(folder, kind):
    """A file of that type, and a float32 checkpoint of the gguf library's values for it."""
    tensors = {n: t / 4 if t.ndim > 1 else t for n, t in tiny.weights(WIDE).items()}
    stored = encode_all(tensors, kind)
    reference = tiny.write_checkpoint(folder / "reference", WIDE, dequantized(stored))
    return write_model(folder / "model.gguf", WIDE, stored), reference


@pytest.mark.parametrize(
    "name", quick([*tiny.CONFIGS, "mistral", "mixtral", "flan-t5"], but=["llama", "mixtral"])
)
def test_logits_equal_transformers(tmp_path, name):
    stored = encode_all(weights_of(name), "F32")
    file = write_model(tmp_path / "model.gguf", families.CONFIGS[name], stored)
    logits = all_logits(*load(file, "auto"), families.tokens(name), step=300)
    np.testing.assert_allclose(logits[families.positions(name)], expected_logits(name), atol=2e-4)


@pytest.mark.parametrize("name", UNRECORDED)
def test_the_model_equals_that_of_the_checkpoint(tmp_path, name):
    config, tensors = UNRECORDED[name], weights_of(name)
    expected, plain, _ = jaxllm.load(tiny.write_checkpoint(tmp_path, config, tensors))
    model, params, _ = jaxllm.load(
        write_model(tmp_path / "m.gguf", config, encode_all(tensors, "F32"))
    )
    np.testing.assert_equal(values(params), values(plain))
    assert type(model) is type(expected)
    for field in ("kinds", "context_length", "rms_norm_eps", "activation", "marker"):
        assert getattr(model.config, field) == getattr(expected.config, field), field
    assert name != "t5" or model.config.scale_decoder_outputs


def test_a_t5_that_stores_its_tied_head_still_scales_its_outputs(tmp_path):
    tensors = weights_of("t5")
    tensors["lm_head.weight"] = tensors["shared.weight"]
    stored = encode_all(tensors, lambda name: "F16" if "lm_head" in name else "F32")
    model, _, _ = jaxllm.load(write_model(tmp_path / "model.gguf", families.T5, stored))
    assert model.config.scale_decoder_outputs


@pytest.mark.parametrize("kind", QUANTIZED)
def test_each_types_values_equal_the_librarys_in_any_part(tmp_path, kind):
    stored = encode_all({"x": normal(3, 5, 512)}, kind)
    own = read_header([write(tmp_path / "x.gguf", {}, stored)]).tensors["x"]
    expected = dequantized(stored)["x"]
    np.testing.assert_array_equal(DEQUANTIZE(own.read()), expected)
    part = own.read_part(2, slice(256, 512))
    jax.tree.map(
        np.testing.assert_array_equal, part.planes[0], np.split(own.read().planes[0], 2, 2)[1]
    )


@pytest.mark.parametrize(("number", "bits", "values"), [(41, 1, [-1, 1]), (42, 2, [-1, 0, 1, 2])])
def test_the_types_that_are_newer_than_the_library(tmp_path, number, bits, values):
    """Q1_0 and Q2_0 have a scale, and then 16 bytes of codes in order, as Q4_0 has 18 bytes."""
    data = encode_all({"x": normal(3, 64)}, "Q4_0")["x"][0]
    file = write(tmp_path / "x.gguf", {}, {"x": (data, gguf.GGMLQuantizationType.Q4_0)})
    old, new = struct.pack("<QQI", 64, 3, 2), struct.pack("<QQI", 256 // bits, 3, number)
    file.write_bytes(file.read_bytes().replace(old, new))
    blocks = data.reshape(6, 18)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    expected = np.float32(values)[codes].reshape(6, -1) * blocks[:, :2].view(np.float16)
    own = read_header([file]).tensors["x"]
    for result in DEQUANTIZE(own.read()), own.dequantize():
        np.testing.assert_array_equal(result, expected.reshape(3, -1))


@pytest.mark.parametrize("kind", ["Q4_K", "F32"])
def test_columns_that_move_by_less_than_a_block_keep_their_values(tmp_path, kind):
    stored = encode_all({"x": normal(6, 512)}, kind)
    source = read_header([write(tmp_path / "x.gguf", {}, stored)]).tensors["x"]
    columns = np.arange(512).reshape(2, 2, 128).swapaxes(0, 1).ravel()
    own = Rearranged.of(source, (3, 512), rows=np.array([4, 2, 3]), columns=columns)
    expected = dequantized(stored)["x"][[4, 2, 3]][:, columns]
    np.testing.assert_array_equal(values({"x": own.read()})["x"], expected)
    np.testing.assert_array_equal(values({"x": own.read_part(0, slice(1, 3))})["x"], expected[1:])
    halves = [jax.tree.leaves(own.read_part(1, slice(i, i + 256))) for i in (0, 256)]
    for whole, *parts in zip(jax.tree.leaves(own.read()), *halves, strict=True):
        np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole)


@pytest.mark.slow_cases("*", but=[*FLOATS, "Q8_0", "Q4_K", "IQ2_XS"])
@pytest.mark.parametrize("kind", FLOATS + QUANTIZED)
def test_values_and_types_stay_as_stored(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tensor, "CHUNK_BYTES", 20_000)  # most take several, the last one short
    file, reference = wide_pair(tmp_path, kind)
    model, params, _ = jaxllm.load(file)
    np.testing.assert_equal(values(params), values(jaxllm.load(reference)[1]))
    assert model.dtype == {"F32": "float32", "F16": "float16"}.get(kind, "bfloat16")
    for weight in flat(params).values():
        if weight.ndim > 1 and kind in QUANTIZED:
            assert weight.format.name == kind
        else:
            assert weight.dtype == (model.dtype if weight.ndim > 1 else "float32")
    if Path("/proc/self/maps").exists():
        assert str(file) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("kind", FLOATS + QUANTIZED)
@pytest.mark.slow_cases("*", but=["auto-Q4_K"])
@pytest.mark.parametrize("backend", quick(["auto", "xla"], but=["xla"]))
def test_logits_equal_those_of_the_dequantized_values(tmp_path, kind, backend):
    file, reference = wide_pair(tmp_path, kind)
    expected = all_logits(*load(reference, "auto"), tiny.TOKENS[:32], step=32)
    logits = all_logits(*load(file, backend, "auto"), tiny.TOKENS[:32], step=32)
    # Activations are rounded to 8 bits or more, each time by up to 0.4% of their largest.
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)


@SLOW
def test_the_engine_serves_a_file_as_generate_does(tmp_path):
    file, _ = wide_pair(tmp_path, "Q4_K")
    model, params, tokenizer = jaxllm.load(file)
    chats = [[{"role": "user", "content": "the hall"}]]
    out = jaxllm.generate(model, params, *tokenizer.batch(chats), max_tokens=8, stop_ids=())
    llm = jaxllm.LLM(file, max_num_seqs=1, max_num_batched_tokens=8)
    (result,) = llm.chat(chats, jaxllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert [result.outputs[0].token_ids] == out.tokens.tolist()


def test_mixed_types_quantized_vectors_and_experts_stay_as_stored(tmp_path):
    config = tiny.BASE | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": None}
    config |= {"hidden_size": 192, "intermediate_size": 256}
    sizes = {72: 192, 24: 64, 100: 256}
    shapes = families.recorded("mixtral")["shapes"]
    tensors = families.weights({n: [sizes.get(i, i) for i in s] for n, s in shapes.items()})
    kinds = {"w2": "Q6_K", "norm": "Q8_0", "v_proj": "F16", "lm_head": "Q5_0", "": "Q4_0"}
    stored = encode_all(tensors, lambda name: next(kinds[key] for key in kinds if key in name))
    _, params, _ = jaxllm.load(write_model(tmp_path / "model.gguf", config, stored))
    _, plain, _ = jaxllm.load(tiny.write_checkpoint(tmp_path, config, dequantized(stored)))
    np.testing.assert_equal(values(params), values(plain))
    assert params["layers_1"]["mlp"]["experts_down"]["weight"].format.name == "Q6_K"


def test_a_dtype_converts_floats_and_quantization_rounds_only_them(tmp_path):
    file, reference = wide_pair(tmp_path, "F16")
    assert {
        leaf.dtype.name for leaf in jax.tree.leaves(jaxllm.load(file, dtype="bfloat16")[1])
    } == {"bfloat16"}
    rounded = [jaxllm.load(name, quantization="int8")[1] for name in (file, reference)]
    assert rounded[0]["lm_head"]["weight"].format.name == "Q8_0"
    np.testing.assert_equal(*map(values, rounded))
    with pytest.raises(JaxllmError, match="is quantized already, and int4 would round it twice"):
        jaxllm.load(wide_pair(tmp_path, "Q8_0")[0], quantization="int4")


def test_candles_files_take_their_config_and_tokenizer_from_beside(tmp_path):
    config = families.CONFIGS["flan-t5"] | {"d_model": 256}
    shapes = families.recorded("flan-t5")["shapes"]
    tensors = families.weights({n: [256 if i == 72 else i for i in s] for n, s in shapes.items()})
    stored = encode_all(tensors, "Q6_K")
    file = write(tmp_path / "model-flan-t5-xl.gguf", {}, stored)
    with pytest.raises(JaxllmError, match=r"does not describe its model, and no config\.json"):
        jaxllm.load(file)
    for name in ("config", "config-flan-t5", "config-flan-t5-x", "config-flan-t5-xxl"):
        tiny.write_json(tmp_path / f"{name}.json", families.T5)
    tiny.write_json(tmp_path / "config-flan-t5-xl.json", config)
    with pytest.raises(JaxllmError, match=r"has no tokenizer; put .*tokenizer\.json beside it"):
        jaxllm.load(file)
    tiny.write_json(tmp_path / "tokenizer.json", tiny.tokenizer_json())
    model, params, tokenizer = jaxllm.load(file)
    reference = tiny.write_checkpoint(tmp_path / "reference", config, dequantized(stored))
    expected, plain, original = jaxllm.load(reference)
    np.testing.assert_equal(values(params), values(plain))
    assert (model.config, model.eos_ids) == (expected.config, expected.eos_ids)
    assert tokenizer.encode("the hall") == original.encode("the hall")
    tiny.write_json(tmp_path / "config-flan-t5-xl.json", families.CONFIGS["gpt2"])
    with pytest.raises(JaxllmError, match="architecture 'gpt2' is not supported"):
        jaxllm.load(file)


def test_a_split_file_loads_from_any_part(tmp_path, checkpoint):
    write_model(tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    np.testing.assert_equal(values(jaxllm.load(second)[1]), values(jaxllm.load(checkpoint)[1]))
    with pytest.raises(JaxllmError, match=f"choose one as .*FILE, from: {first.name}$"):
        jaxllm.load(tmp_path)
    third.unlink()
    with pytest.raises(JaxllmError, match=f"its part {third.name} is missing"):
        jaxllm.load(first)
    with pytest.raises(JaxllmError, match="is one of 3 parts"):
        jaxllm.load(first.rename(tmp_path / "blob"))


def test_the_file_gives_stop_tokens_sampling_defaults_and_templates(tmp_path):
    keys = {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.eom_token_id": 9}
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    keys |= {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    known = gguf_files.vocabulary()
    keys["tokenizer.ggml.tokens"] = [*known["tokenizer.ggml.tokens"], "<|im_end|>"]
    keys["tokenizer.ggml.token_type"] = [*known["tokenizer.ggml.token_type"], 3]
    (tmp_path / "chat_template.jinja").write_text("of another model")
    model, _, tokenizer = jaxllm.load(write_model(tmp_path / "model.gguf", keys=keys))
    assert model.eos_ids == (1, 7, 9, 264)
    defaults = json.loads((model.origin() / "generation_config.json").read_text())
    assert (defaults["temperature"], defaults["top_k"]) == (0.6, 20)
    (ids,), _ = tokenizer.batch([[{"role": "user", "content": "hi"}]])
    assert tokenizer.decode_all(ids.tolist()) == "<s>[user] hi</s>[assistant]"
    assert tokenizer.chat_template.for_tools.source == "tools"
    file = write_model(tmp_path / "model.gguf", keys={"tokenizer.chat_template": None})
    assert jaxllm.load(file)[2].chat_template.default.source == "of another model"


def test_the_translation_is_kept_mended_and_not_needed(tmp_path, monkeypatch):
    def folder():
        return Checkpoint.open(str(file), "auto", None, None).model.origin()

    file = write_model(tmp_path / "model.gguf")
    kept = folder() / "tokenizer.json"
    assert kept.is_relative_to(os.environ["JAXLLM_CACHE_DIR"])
    written = kept.stat().st_ino
    assert (folder() / kept.name).stat().st_ino == written
    kept.unlink()
    assert folder() == kept.parent
    write_model(file, keys={"tokenizer.ggml.eos_token_id": 5})
    assert folder() != kept.parent
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(file / "not a folder"))
    assert not folder().is_relative_to(tmp_path)


def test_a_float_file_saves_as_a_checkpoint(tmp_path):
    model, params, _ = jaxllm.load(
        write_model(tmp_path / "m.gguf", tiny.CONFIGS["llama3-rope-biases"])
    )
    jaxllm.save(model, params, tmp_path / "saved")
    again, loaded, _ = jaxllm.load(tmp_path / "saved")
    assert again.config == model.config
    np.testing.assert_equal(values(loaded), values(params))


def test_a_file_that_is_cut_anywhere_is_called_truncated(tmp_path):
    file = write_model(tmp_path / "model.gguf")
    whole, start = file.read_bytes(), int(gguf.GGUFReader(file).data_offset)
    for size in (0, 3, 6, *range(20, start, 211), start, start + 1, len(whole) - 1):
        file.write_bytes(whole[:size])
        with pytest.raises(JaxllmError, match=f"model.gguf is truncated: it ends after {size:,} b"):
            jaxllm.load(file)


def test_a_damaged_header_gets_an_error_of_ours_or_none(tmp_path):
    file = write_model(tmp_path / "model.gguf")
    whole, rng = file.read_bytes(), np.random.RandomState(0)
    end = whole.index(b"tokenizer.ggml.tokens") + 50
    tensors = whole.index(b"token_embd.weight")
    errors = []
    for place in (*rng.randint(0, end, 30), *rng.randint(tensors, tensors + 200, 15)):
        file.write_bytes(whole[:place] + b"\xfe" + whole[place + 1 :])
        try:
            Checkpoint.open(str(file), "auto", None, None)
        except JaxllmError as error:
            errors.append(str(error))
    assert len(errors) > 20


ONE = np.ones(72, np.float32), gguf.GGMLQuantizationType.F32
OTHER_TYPE = np.zeros((72, 36), np.uint8), gguf.GGMLQuantizationType.NVFP4


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "gemma2"}, {}, "architecture 'gemma2' is not supported"),
        ({}, {"blk.1.ffn_up.weight": OTHER_TYPE}, "blk.1.ffn_up.weight in the type NVFP4, which"),
        ({}, {"blk.0.attn_q_norm.weight": ONE}, "blk.0.attn_q_norm.weight, which a llama model"),
        (
            {},
            {"blk.1.ffn_up.weight": ONE},
            "blk.1.ffn_up.weight has shape (72,); expected (100, 72)",
        ),
        ({"llama.block_count": 3}, {}, "has no tensor blk.2."),
        ({"llama.context_length": None}, {}, "its metadata has no llama.context_length"),
        ({"llama.attention.head_count_kv": 4}, {}, "its metadata: num_attention_heads (6) is not"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count is 8, which is not"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type is 'longrope', which"),
        ({"general.type": "adapter"}, {}, "it is an adapter"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "its pre-tokenizer 'falcon' is not supported"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "its tokenizer 'rwkv' is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, keys, tensors, message):
    stored = gguf_files.converted(tiny.BASE, encode_all(tiny.weights(tiny.BASE), "F32"))
    file = write(tmp_path / "m.gguf", gguf_files.metadata(tiny.BASE) | keys, stored | tensors)
    with pytest.raises(JaxllmError, match=f"^{file}.*{re.escape(message)}"):
        jaxllm.load(file)


def test_what_is_no_gguf_file_is_told_apart(tmp_path):
    file = tmp_path / "model.gguf"
    with pytest.raises(JaxllmError, match=r"does not exist; one on the hub is owner/name:file"):
        jaxllm.load(file)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(JaxllmError, match=r"is not a GGUF file \(it starts with b'vers'\)"):
        jaxllm.load(file)
    with pytest.raises(JaxllmError, match="is big-endian"):
        jaxllm.load(write_model(file, endianess=gguf.GGUFEndian.BIG))
