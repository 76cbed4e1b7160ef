"""Quantized safetensors checkpoints, against the libraries that made them."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import jaxllm
from jaxllm import JaxllmError
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.checkpoint.quantized import tensor
from jaxllm.checkpoint.quantized.integers import Gptq
from jaxllm.checkpoint.quantized.scheme import Scheme, read_scheme
from jaxllm.checkpoint.source import FolderSource
from jaxllm.checkpoint.tensors import DTYPES, Tensor
from jaxllm.models.weight_specs import num_bytes
from tests import quantized_files, tiny
from tests.fixtures import cases
from tests.functional.test_quantization import widened
from tests.helpers import all_logits, load
from tests.mesh.models import mesh_of
from tests.ops.test_dense import normal
from tests.quantized_files import TOKENS, digest, write

every_file = pytest.mark.parametrize("name", quantized_files.names())


def logprobs_of(model, params, cache="float32"):
    return log_softmax(all_logits(model, params, TOKENS, cache, step=24), axis=1)[:, TOKENS]


def expected(folder, key):
    with np.load(folder / "expected.npz") as recorded:
        return recorded[key]


def edit_tensors(folder, change):
    file, tensors = folder / "model.safetensors", {}
    for name, own in deserialize(file.read_bytes()):
        tensors[name] = np.frombuffer(own["data"], jnp.dtype(DTYPES[own["dtype"]])).reshape(
            own["shape"]
        )
    change(tensors)
    save_file({name: array.copy() for name, array in tensors.items()}, file)
    return folder


def edit_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    tiny.write_json(folder / "config.json", config)
    return folder


# Between them, these have every way of packing.
PACKINGS = ["fp8-block", "modelopt-NVFP4", "mxfp4-*", "*W4A16_ASYM", "*W8A8", "awq", "gptq-3"]


@pytest.mark.slow_cases("*", but=[*PACKINGS, "gptq-act-order"])
@every_file
def test_weights_equal_the_librarys_and_take_the_room_of_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tensor, "PIECE", 96 * 128)  # several pieces, of which the last is short
    folder = write(tmp_path / "quantized", name)
    model, params, _ = jaxllm.load(folder, dtype="float32")
    jaxllm.save(model, params, tmp_path / "plain")
    ours = load_file(tmp_path / "plain" / "model.safetensors")
    digests = json.loads(expected(folder, "digests").item())
    assert len(digests) > 1
    for key, (dtype, theirs) in digests.items():
        assert digest(ours[key].astype(jnp.dtype(dtype))) == theirs, key
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    Checkpoint.open(str(tmp_path / "plain"), "auto", None, None).parameters()

    found = Checkpoint.open(str(folder), "auto", None, None)
    size = num_bytes(found.weight_specs(found.model, None))
    assert size < 1.1 * (folder / "model.safetensors").stat().st_size


@pytest.mark.slow_cases("*", but=["fp8-deepseek-cpu", "gptq-act-order-mixture-cpu"])
@pytest.mark.parametrize("backend", ["xla", "cpu"])
@every_file
def test_logprobs_match_the_librarys_model(tmp_path, name, backend):
    """Most libraries round their weights to 16 bits, and `cpu` its activations to 8."""
    folder = write(tmp_path, name)
    errors = abs(logprobs_of(*load(folder, backend)) - expected(folder, "logprobs"))
    is_exact = name.startswith(("fp8", "modelopt", "mxfp4"))
    assert errors.mean() < (0.03 if backend == "cpu" else 1e-4 if is_exact else 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(
            "fp8-deepseek",
            "fp8-hybrid",
            "mxfp4-gpt-oss",
            "compressed-NVFP4",
            "compressed-W4A16_ASYM",
        ),
        *("awq-mixture", "gptq-3", "gptq-act-order", "gptq-act-order-mixture"),
    ],
)
def test_two_devices_with_an_adapter_compute_what_plain_weights_do(tmp_path, name):
    """Once with shards that are read from the file, and once with those of loaded weights."""
    folder, mesh = write(tmp_path / "model", name), mesh_of(model=2)
    options = {"dtype": "float32", "backend": "xla"}
    model, params, _ = jaxllm.load(folder, **options)
    adapter = jaxllm.new_adapter(model, jax.random.key(0), rank=2)
    adapter = jax.tree.map(lambda x: normal(*x.shape) / 16, adapter)
    jaxllm.save(model, adapter, tmp_path / "adapter")
    score = jax.jit(
        lambda m, p: jaxllm.score(m, p, [TOKENS], [24], adapter=adapter), static_argnums=0
    )
    scores = np.asarray(score(model, jax.jit(widened)(params)))

    options["enable_expert_parallel"] = name == "gptq-act-order-mixture"
    np.testing.assert_allclose(
        score(*jaxllm.load(folder, mesh=mesh, **options)[:2]), scores, atol=1e-4
    )
    options |= {"tensor_parallel_size": 2, "lora_modules": [f"own={tmp_path / 'adapter'}"]}
    llm = jaxllm.LLM(folder, max_num_seqs=1, max_model_len=32, **options)
    wanted = jaxllm.SamplingParams(max_tokens=0, prompt_logprobs=0)
    (result,) = llm.generate(TOKENS, wanted, adapter="own")
    served = [own[t].logprob for t, own in zip(TOKENS[1:], result.prompt_logprobs[1:], strict=True)]
    np.testing.assert_allclose(served, scores[0, 1:], atol=1e-4)


@pytest.mark.slow_cases("*", but=["gptq-act-order-mixture"])
@every_file
def test_the_cpu_engine_serves_it_from_its_folder(tmp_path, name):
    llm = jaxllm.LLM(write(tmp_path, name), max_num_seqs=1, max_model_len=32, dtype="float32")
    (result,) = llm.generate(TOKENS, jaxllm.SamplingParams(max_tokens=0, prompt_logprobs=0))
    served = [own[t].logprob for t, own in zip(TOKENS[1:], result.prompt_logprobs[1:], strict=True)]
    assert abs(served - np.diag(expected(tmp_path, "logprobs"), 1)).mean() < 0.03


def test_experts_with_an_activation_order_are_not_cut_in_parts(tmp_path):
    with pytest.raises(JaxllmError, match=r"activation order.*add --enable-expert-parallel"):
        jaxllm.LLM(write(tmp_path, "gptq-act-order-mixture"), tensor_parallel_size=2)


def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path):
    """Unscaled, these values would all round to zero."""

    def shrink_values(tensors):
        factors = {"v_proj.weight_scale": 2**-14, "v_scale": 2**-11, "o_proj.weight": 2**14}
        factors["k_scale"] = 8  # both scales must leave room for the largest of theirs
        for ending, factor in factors.items():
            name = f"model.layers.0.self_attn.{ending}"
            tensors[name] = (tensors[name] * factor).astype(tensors[name].dtype)

    def error():
        logprobs = logprobs_of(*load(folder), cache="float8_e4m3fn")
        return abs(logprobs - expected(folder, "logprobs")).mean()

    folder = edit_tensors(write(tmp_path, "compressed-FP8-cache"), shrink_values)
    scaled = error()
    edit_settings(folder, kv_cache_scheme=None)
    assert scaled < 0.05 < 4 * scaled < error()


def test_gptqs_zero_points_are_read_as_gptqmodel_lowers_them():
    zero_points = np.uint32([[8, 0, 3, 15, 0, 0, 1, 7]])
    word = (zero_points << np.arange(0, 32, 4, dtype=np.uint32)).sum(1, np.uint32, keepdims=True)
    for lowers, stored in (False, word), (True, word - np.uint32(0x11111111)):
        scheme, parts = (
            Scheme("gptq", lowers_zero_points=lowers),
            {"codes": Tensor(None, "", (1,), "I32", 0)},
        )
        gptq = Gptq(None, "", (8, 8), "I32", 0, parts=parts, scheme=scheme)
        np.testing.assert_array_equal(
            gptq.zero_points(stored.view(np.int32), slice(0, 8)), zero_points
        )


def test_a_quantized_checkpoint_is_not_rounded_again(tmp_path):
    folder = write(tmp_path / "fp8", "fp8-block")
    asked, plain = (jaxllm.load(folder, quantization=option)[1] for option in ("fp8", None))
    jax.tree.map(np.testing.assert_array_equal, asked, plain)
    for name, option in ("fp8-block", "int8"), ("awq", "fp8"):
        with pytest.raises(JaxllmError, match=f"already, and {option} would round it twice"):
            jaxllm.load(write(tmp_path / name, name), quantization=option)


def weights(**fields):
    return {"config_groups": {"group_0": {"weights": fields}}}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "the quant_method 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "AWQ's version 'gemv'"),
        ("awq", {"group_size": 16}, "the group size 16"),
        ("awq", {"bits": "four"}, "Expected `int`, got `str` - at `$.bits`"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ's checkpoint_format 'marlin'"),
        ("fp8-block", {"fmt": "e5m2"}, "the FP8 type 'e5m2'"),
        ("modelopt-NVFP4", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's quant_algo 'W4A8_AWQ'"),
        ("compressed-W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            "compressed-W4A16",
            {"transform_config": {"config_groups": {"R4": {}}}},
            "transforms {'R4'",
        ),
        ("compressed-W4A16", weights(type="float", num_bits=6), "the type 'float6'"),
        ("compressed-W4A16", weights(num_bits=4) | {"format": "marlin-24"}, "format 'marlin-24'"),
    ],
)
def test_another_format_is_refused_by_name_in_one_line_without_its_weights(
    tmp_path, name, changes, words
):
    folder = edit_settings(write(tmp_path, name), **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(JaxllmError, match=re.escape(words)) as caught:
        jaxllm.load(folder)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 300


def spoiled(value):
    def change(array):
        array = array.copy()
        array.ravel()[-1] = value
        return array

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("fp8-block", "weight_scale_inv", None, "weight has type F8_E4M3"),
        (
            "fp8-block",
            "weight_scale_inv",
            spoiled(np.inf),
            "weight_scale_inv holds a value that is",
        ),
        (
            "fp8-block",
            "weight_scale_inv",
            lambda x: x.repeat(3, 0),
            "weight_scale_inv has shape (6, 1)",
        ),
        ("fp8-block", "weight", spoiled(np.nan), "weight holds NaN"),
        ("fp8-block", "weight", lambda x: x.astype("float32"), "weight_scale_inv', for which"),
        ("modelopt-NVFP4", "weight_scale_2", None, "weight lacks its tensor scale"),
        ("modelopt-NVFP4", "weight_scale", spoiled(np.nan), "weight_scale holds NaN"),
        ("compressed-NVFP4", "weight_global_scale", spoiled(0), "weight_global_scale is 0.0"),
        ("compressed-W4A16", "weight_packed", lambda x: x[1:], "weight_packed has shape (255, 16)"),
        ("compressed-W4A16_ASYM", "weight_zero_point", None, "weight_packed lacks its zero points"),
        ("awq", "qzeros", None, "qweight lacks its zero points"),
        ("awq", "scales", lambda x: x.view("int8"), "scales has type I8"),
        ("gptq-act-order", "g_idx", spoiled(9), "g_idx does not make groups of 32"),
        ("gptq-act-order", "g_idx", None, "qweight lacks its groups"),
        ("gptq-3", "g_idx", lambda x: x[::-1], "g_idx has an activation order"),
        ("gptq-8", "bias", spoiled(1), "bias', for which"),
    ],
)
def test_a_damaged_file_names_the_tensor(tmp_path, name, part, change, words):
    def damage(tensors):
        array = tensors.pop(key := f"model.layers.0.mlp.up_proj.{part}")
        tensors.update({key: change(array)} if change else {})

    with pytest.raises(JaxllmError, match=re.escape(f"layers.0.mlp.up_proj.{words}")):
        jaxllm.load(edit_tensors(write(tmp_path, name), damage))


@pytest.mark.parametrize("name", cases.recorded("quantization_configs"))
def test_published_settings_are_accepted(tmp_path, name):
    """Long lists of layers are cut to two."""
    settings = cases.recorded("quantization_configs")[name]
    scheme = read_scheme(FolderSource(name, tmp_path), {"quantization_config": settings})
    assert scheme.has_cache_scales == ("kv_cache_scheme" in settings)
    assert (128 in scheme.column_steps) == ("gpt-oss" not in name)
