from functools import partial

import jax

from jaxllm import prepare
from jaxllm.models.families import build_model
from jaxllm.ops.cpu.backend import CpuBackend
from jaxllm.runner.programs import Programs
from tests import tiny
from tests.helpers import sizes_of


def test_a_small_models_decode_is_too_costly_for_xla_to_run_on_the_callers_thread():
    smollm2 = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = build_model(tiny.BASE | smollm2, CpuBackend.load())
    params = jax.eval_shape(partial(prepare, model), model.param_shapes())
    programs = Programs(model, params, sizes_of(model.cache_layout(16, "float32"), 32, 512, 4, 16))
    assert programs.forward(1).lower().compile().cost_analysis()["flops"] > 1000
