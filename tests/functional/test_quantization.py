"""int8 and int4 weights, from loading to the engine."""

import gguf
import jax
import numpy as np
import pytest
from flax import traverse_util
from scipy.special import log_softmax

import jaxllm
from jaxllm.checkpoint.preparing import map_weights
from jaxllm.ops import rounding
from jaxllm.quantized import FORMATS, QuantizedWeight
from tests import families, tiny
from tests.helpers import all_logits, padded
from tests.models.test_families import GREEDY, assert_same_bits_under_load, every_family
from tests.ops.test_dense import normal


def widened(params):
    return map_weights(lambda w: w.dequantize() if isinstance(w, QuantizedWeight) else w, params)


def round_trip(matrix, name):
    like = QuantizedWeight.abstract(FORMATS[name], matrix.shape, "float32")
    return np.asarray(jax.jit(QuantizedWeight.dequantize)(rounding.quantize(matrix, like)))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_rounding_loses_less_than_that_of_gguf(name):
    matrix = np.random.default_rng(0).standard_t(5, (200, 256)).astype(np.float32)
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(matrix, kind), kind)
    assert np.mean((round_trip(matrix, name) - matrix) ** 2) < 0.93 * np.mean(
        (theirs - matrix) ** 2
    )


@pytest.mark.parametrize(
    ("name", "bits"), [("Q8_0", 8), ("Q4_0", 4), ("Q5_1", 5), ("Q4_K", 4), ("Q6_K", 6), ("Q2_K", 2)]
)
def test_rounding_takes_any_shape_in_several_pieces(monkeypatch, name, bits):
    monkeypatch.setattr(rounding, "PIECE", 2048)
    stack = normal(3, 5, 300) * np.float32([0, 1e-3, 1, 30, 1])[:, None]
    steps = abs(stack).max(axis=-1, keepdims=True) / 2 ** (bits - 1)
    assert (abs(round_trip(stack, name) - stack) <= 1.5 * steps).all()


def test_fp8_keeps_three_bits_of_every_weight_and_leaves_the_embeddings_alone(checkpoint):
    rounded, plain = (
        traverse_util.flatten_dict(jaxllm.load(checkpoint, quantization=q)[1])
        for q in ("fp8", None)
    )
    quantized = {path: w for path, w in rounded.items() if isinstance(w, QuantizedWeight)}
    assert quantized.keys() == {path for path in plain if path[-2].endswith("_proj")}
    for path, weight in quantized.items():
        result = jax.jit(QuantizedWeight.dequantize)(weight)
        np.testing.assert_allclose(
            result, plain[path], rtol=2**-4, atol=2**-18 * abs(plain[path]).max()
        )


@pytest.mark.parametrize("name", ["IQ4_XS", "NVFP4", "INT4"])
def test_a_format_that_needs_its_own_tool_is_not_rounded_to(name):
    with pytest.raises(jaxllm.JaxllmError, match=f"weights cannot be rounded to {name}"):
        round_trip(normal(2, 256), name)


def test_the_large_matrices_are_quantized_and_the_head_gets_more_bits(tmp_path):
    folder = families.write_checkpoint(tmp_path, "mixtral")
    _, params, _ = jaxllm.load(folder, quantization="int4")
    formats = {
        path[-2]: weight.format.name
        for path, weight in traverse_util.flatten_dict(params).items()
        if isinstance(weight, QuantizedWeight)
    }
    large = "embed_tokens q_proj k_proj v_proj o_proj experts_gate experts_up experts_down"
    assert formats == dict.fromkeys(large.split(), "Q4_0") | {"lm_head": "Q8_0"}
    with pytest.raises(jaxllm.JaxllmError, match="quantization is 'awq'; it must be fp8, int8"):
        jaxllm.load(folder, quantization="awq")


@pytest.mark.slow_cases("*-t5")
@pytest.mark.parametrize("name", every_family(["gpt2", "qwen3_moe", "t5"]))
@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_every_family_computes_what_its_rounded_weights_stand_for(tmp_path, name, backend):
    """`xla` within float32's rounding, and `cpu` within that of its activations."""
    folder, tokens = families.write_checkpoint(tmp_path, name), families.tokens(name)[:142]
    plain, _, _ = jaxllm.load(folder, dtype="float32")
    model, params, _ = jaxllm.load(folder, dtype="float32", backend=backend, quantization="int4")
    expected = all_logits(plain, jax.jit(widened)(params), tokens, step=142)[-60:]
    errors = all_logits(model, params, tokens, step=142)[-60:] - expected
    if backend == "xla":
        assert abs(errors).max() < 2e-4
    assert np.median(errors.std(axis=1)) < 0.05 * expected.std()


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    folder = families.write_checkpoint(tmp_path_factory.mktemp("int8"), "mistral")
    return folder, *jaxllm.load(folder, dtype="float32", quantization="int8")[:2]


def test_score_takes_quantized_weights(int8):
    _, model, params = int8
    tokens = np.array(tiny.TOKENS[:40])
    logits = all_logits(model, jax.jit(widened)(params), tokens.tolist(), step=40)
    expected = log_softmax(logits, axis=1)[range(39), tokens[1:]]
    scores = jaxllm.score(model, params, tokens[None], [40])
    np.testing.assert_allclose(scores[0, 1:], expected, atol=3e-4)


@pytest.mark.slow
def test_the_engine_equals_generate_keeps_its_bits_and_takes_new_weights(int8):
    folder, model, params = int8
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "swap_space": 0.01}
    llm = jaxllm.LLM(folder, dtype="float32", quantization="int8", **sizes)

    def replies():
        return [r.outputs[0].token_ids for r in llm.generate(families.PROMPTS, GREEDY)]

    def generated(params):
        prompts = padded(families.PROMPTS)
        return jaxllm.generate(model, params, *prompts, max_tokens=24, stop_ids=()).tokens.tolist()

    expected = generated(params)
    assert replies() == expected
    assert_same_bits_under_load(llm)

    plain = jaxllm.load(folder, dtype="float32")[1]
    llm.update_params(jax.tree.map(lambda x: x[::-1], plain))
    assert replies() != expected
    for given in (plain, params, jaxllm.prepare(model, params)):
        llm.update_params(given)
        assert replies() == expected
    with pytest.raises(jaxllm.JaxllmError, match="in Q4_0; expected Q8_0"):
        llm.update_params(jaxllm.load(folder, quantization="int4")[1])
