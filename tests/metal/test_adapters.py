"""Adapters in Metal's passes: with every index in range, and only operations that plugins have."""

import jax
import pytest

import jaxllm
from jaxllm.models.adapters import stack_shapes
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.runner.programs import Programs
from tests.engine.test_adapters import assert_pefts_tokens, start
from tests.helpers import sizes_of
from tests.metal import lowering
from tests.metal.test_engine import _no_self_check, compiled  # noqa: F401
from tests.metal.test_lowering import assert_fine, backend, dtype_for, every_plugin  # noqa: F401


@pytest.mark.parametrize("name", ["gpt2", pytest.param("t5", marks=pytest.mark.slow)])
def test_passes_give_pefts_tokens(tmp_path, compiled, name):  # noqa: F811
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 132 if name == "t5" else 32}
    assert_pefts_tokens(start(tmp_path, name, [name], backend="metal", **sizes), [name, None], name)


@every_plugin
def test_a_step_with_adapters_asks_only_for_what_the_plugin_has(backend):  # noqa: F811
    model = lowering.model_of("llama", backend, dtype_for(backend))
    adapter = jax.eval_shape(
        lambda: jaxllm.new_adapter(model, jax.random.key(0), target_modules=".*")
    )
    sizes = sizes_of(model.cache_layout(16, jax.numpy.dtype(model.dtype)), 64, 512, 4, 32)
    stacks = stack_shapes(model, [adapter] * 2)
    programs = Programs(model, choose_weight_specs(model), sizes, stacks).all()
    passes = {key[1].tokens: key for key in programs if key[0] == "forward"}
    assert_fine(backend, {key: programs[key] for key in (passes[1], passes[32], ("greedy", 4))})
