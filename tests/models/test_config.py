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


def test_only_linear_scaling_stretches_the_stated_context():
    assert config(rope_scaling={"type": "linear", "factor": 4}).context_length == 2048
    assert config(rope_scaling=tiny.LLAMA3_ROPE).context_length == 512


def test_null_means_absent():
    read = config(head_dim=None, num_key_value_heads=None, rope_theta=None)
    assert (read.head_size, read.kv_heads, read.rope.rope_theta) == (12, 6, 10_000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*supported: llama, olmo2"),
        ({"model_type": None}, "model_type None"),
        ({"rope_scaling": {"type": "spiral"}}, "RoPE type 'spiral'"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": 2}, "rope_scaling must be an object"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "not a multiple"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(changes, message):
    with pytest.raises(JaxllmError, match=message):
        config(**changes)
