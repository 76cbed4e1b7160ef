from functools import partial

import jax
import numpy as np

from jaxllm import SamplingParams, prepare
from jaxllm.models.families import build_model
from jaxllm.ops.cpu.backend import CpuBackend
from jaxllm.runner.programs import Programs
from tests import tiny
from tests.helpers import reschedule, sizes_of


def test_a_small_models_decode_is_too_costly_for_xla_to_run_on_the_callers_thread():
    smollm2 = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = build_model(tiny.BASE | smollm2, CpuBackend.load())
    params = jax.eval_shape(partial(prepare, model), model.param_shapes())
    programs = Programs(model, params, sizes_of(model.cache_layout(16, "float32"), 32, 512, 4, 16))
    assert programs.forward(1).lower().compile().cost_analysis()["flops"] > 1000


def test_a_decode_step_sends_one_array_and_reads_one(llm, monkeypatch):
    reschedule(llm, run_ahead=False)
    engine, sent, read = llm._engine, [], []
    params = SamplingParams(seed=0, max_tokens=64, ignore_eos=True)
    engine.add(request := engine.requests.create(tiny.TOKENS[:5], params))
    for _ in range(3):
        engine.launch()
        engine.collect()

    def watched(program):
        def run(*arguments):
            sent.extend(x for x in jax.tree.leaves(arguments) if not isinstance(x, jax.Array))
            *kept, result = program(*arguments)
            return *kept, Watched(result)

        return run

    class Watched:
        def __init__(self, array):
            self.array = array

        def copy_to_host_async(self):
            read.append(self)

        def __array__(self, *_, **__):
            read.append(self)
            return np.asarray(self.array)

    for key, program in engine.runner.compiled.items():
        monkeypatch.setitem(engine.runner.compiled, key, watched(program))
    engine.launch()
    engine.collect()
    engine.abort(request)
    assert (len(sent), len(set(read))) == (1, 1)
