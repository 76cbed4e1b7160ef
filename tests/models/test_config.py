import pytest

from jaxllm import JaxllmError
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend
from tests import tiny


def config(**changes):
    return build_model(tiny.BASE | changes, XlaBackend()).config


def test_both_spellings_of_rope_mean_the_same():
    old = config(rope_theta=500, rope_scaling=tiny.LLAMA3_ROPE)
    assert config(rope_parameters=tiny.LLAMA3_ROPE | {"rope_theta": 500}, rope_scaling=None) == old
    assert old != config(rope_scaling=tiny.LLAMA3_ROPE)


def test_a_null_window_is_none_and_an_absent_one_is_the_familys():
    long = {"model_type": "mistral", "max_position_embeddings": 32768}
    assert config(**long).kind(0).attention.window == 4096
    assert config(**long, sliding_window=None).kind(0).attention.window is None


def test_only_some_scalings_stretch_the_stated_context():
    assert config(rope_scaling={"type": "yarn", "factor": 4}).context_length == 2048
    assert config(rope_scaling={"type": "linear", "factor": 4}).context_length == 2048
    assert config(rope_scaling=tiny.LLAMA3_ROPE).context_length == 512


def test_null_means_absent():
    read = config(head_dim=None, num_key_value_heads=None, rope_theta=None)
    assert (read.head_size, read.kv_heads, read.rope.rope_theta) == (12, 6, 10_000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*supported: bert, bloom, deepseek_v3"),
        ({"model_type": "own", "auto_map": {}}, "never runs a checkpoint's own code"),
        ({"model_type": None}, "model_type None"),
        ({"rope_scaling": {"type": "spiral"}}, "RoPE type 'spiral'"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"rope_scaling": 2}, "rope_scaling must be an object"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ({"rope_parameters": {"mrope_section": [1]}}, "rope_parameters.mrope_section"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "have 6"),
        ({"model_type": "gpt2", "activation_function": "mish"}, "activation_function to 'mish'"),
        ({"model_type": "gpt2", "n_embd": -1}, "n_embd"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "hunyuan_v1_dense", "use_cla": True}, "use_cla"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "lfm2", "layer_types": ["conv"]}, "layer_types has 1 of 2"),
        ({"model_type": "qwen3_5_text"}, "leaves no attention layer"),
        ({"model_type": "qwen3_5_text", "linear_num_value_heads": 24}, "linear_num_key_heads"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "only 8 experts"),
        ({"model_type": "t5", "num_layers": 1, "feed_forward_proj": "x"}, "feed_forward_proj"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps` is nan"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "not a multiple"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(changes, message):
    with pytest.raises(JaxllmError, match=message):
        config(**changes)
