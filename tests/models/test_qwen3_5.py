"""What Qwen3.5 needs beyond the tests of every family."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxllm
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend
from jaxllm.quantized import QuantizedWeight
from tests import families
from tests.mesh.models import mesh_of

PUBLISHED = {  # Qwen3.5-27B
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": {"vocab_size": 248_320, "hidden_size": 5120, "intermediate_size": 17_408}
    | {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48},
}


def test_the_published_shapes_have_the_parameters_that_transformers_counts():
    model = build_model(PUBLISHED, XlaBackend())
    assert sum(leaf.size for leaf in jax.tree.leaves(model.param_shapes())) == 26_895_998_464


def test_the_decay_keeps_its_precision_in_a_quantized_16_bit_model(tmp_path):
    folder = families.write_checkpoint(tmp_path, "qwen3_5_text")
    _, params, _ = jaxllm.load(folder, dtype="bfloat16", quantization="int4")
    own = flatten_dict(params["layers_0"]["linear_attn"])
    stored = families.weights(families.recorded("qwen3_5_text")["shapes"])
    for name in ("A_log", "dt_bias"):
        np.testing.assert_array_equal(own[name,], stored[f"model.layers.0.linear_attn.{name}"])
    quantized = {path[0] for path, weight in own.items() if isinstance(weight, QuantizedWeight)}
    assert quantized == {"q_proj", "k_proj", "v_proj", "z_proj", "out_proj"}


def test_a_mesh_that_would_cut_a_key_head_is_refused():
    model = build_model(families.CONFIGS["qwen3_5_text"] | {"num_attention_heads": 8}, XlaBackend())
    with pytest.raises(jaxllm.JaxllmError, match=r"2 key heads of linear .* that work: 1, 2$"):
        model.with_mesh(mesh_of(model=4))
