"""Whole steps, lowered for platforms that are not here. Each plugin gets the jax that it needs."""

import dataclasses
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import path_aware_map
from jax import lax
from jax._src import xla_bridge

import jaxllm
from jaxllm.metal_plugin.plugins import PLUGINS
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.ops.metal.backend import MetalBackend
from jaxllm.ops.self_check.check import find_fault
from jaxllm.ops.xla import XlaBackend
from jaxllm.quantized import FORMATS, QuantizedWeight
from tests import families
from tests.metal import lowering
from tests.metal.operations import IMPLEMENTED
from tests.ops.conformance import shape

every_plugin = pytest.mark.parametrize(
    "backend",
    [pytest.param(n, marks=() if n == "jax-metal" else pytest.mark.new_jax) for n in PLUGINS],
    indirect=True,
)


@functools.cache
def register_jax_mps():
    """The plugin's own Python half, which make check-metal puts beside the environment."""
    sys.path.append(str(Path(sys.prefix, "plugin")))
    from jax_plugins.mps import ops

    jax.devices()  # or JAX would try to start it
    xla_bridge._nonexperimental_plugins.add("mps")
    ops.register_fused_ops()


@pytest.fixture
def backend(request):
    plugin = PLUGINS[request.param]
    if plugin.fused_ops:
        register_jax_mps()
    return MetalBackend(plugin.platform, plugin=plugin)


def dtype_for(backend):
    return "bfloat16" if backend.plugin.bfloat16 else "float16"


def objections(backend, function, arguments):
    _module, found = lowering.operations(function, arguments, backend.platform)
    rules = backend.plugin, IMPLEMENTED[backend.plugin.package]
    return {text for operation in found for text in lowering.objections(operation, *rules)}


def assert_fine(backend, programs):
    found = {key: objections(backend, *program[:2]) for key, program in programs.items()}
    assert not {key: texts for key, texts in found.items() if texts}


@every_plugin
@pytest.mark.parametrize("name", families.WITHOUT_LOOPS)
def test_a_familys_step_asks_only_for_what_the_plugin_has(backend, name):
    """One decode, a batch of them, a prompt, and a head. The next test has the other programs."""
    programs = lowering.step_programs(lowering.model_of(name, backend, dtype_for(backend)))
    passes = {key[1].tokens: key for key in programs if key[0] == "forward"}
    assert passes.keys() == {1, 4, 32}
    assert_fine(backend, {key: programs[key] for key in [*passes.values(), ("greedy", 4)]})


@every_plugin
@pytest.mark.parametrize("cache", [None, "float8_e4m3fn", "int8"])
def test_so_do_the_samplers_and_the_programs_that_move_blocks(backend, cache):
    model = lowering.model_of("lfm2", backend, dtype_for(backend))
    model = model.clone(config=dataclasses.replace(model.config, vocab_size=50_000))
    programs = lowering.step_programs(model, cache)
    assert {"plain", "detailed", "write_blocks", "set_logits_params"} < {
        name for name, _ in programs
    }
    assert any(program.donated for program in programs.values()) == backend.plugin.in_place
    assert_fine(backend, programs)


@every_plugin
def test_so_does_a_step_with_quantized_weights(backend):
    """At these sizes, int4 takes Q4_K, Q4_0 and Q6_K."""
    model = lowering.model_of("mixtral", backend, dtype_for(backend))
    model = model.clone(config=dataclasses.replace(model.config, hidden_size=768))
    programs = lowering.step_programs(model, specs=choose_weight_specs(model, "int4"))
    assert_fine(backend, {key: programs[key] for key in [next(iter(programs)), ("greedy", 4)]})


@every_plugin
def test_and_one_with_fp8_fp4_tables_and_an_activation_order(backend):
    model = lowering.model_of("mixtral", backend, dtype_for(backend))
    ordered = dataclasses.replace(FORMATS["INT4"], is_reordered=True)
    formats = {"q_proj": "FP8", "k_proj": "NVFP4", "v_proj": "IQ2_S", "experts_gate": "MXFP4"}

    def spec(path, plain):
        if path[-2] not in (*formats, "o_proj", "experts_down"):
            return plain
        format = FORMATS.get(formats.get(path[-2]), ordered)
        return QuantizedWeight.abstract(format, plain.shape, model.dtype)

    programs = lowering.step_programs(model, specs=path_aware_map(spec, choose_weight_specs(model)))
    assert_fine(backend, dict([next(iter(programs.items()))]))


@pytest.mark.new_jax
@pytest.mark.parametrize("backend", ["jax-mps"], indirect=True)
@pytest.mark.parametrize(("name", "norm"), [("qwen3", "rms_norm"), ("gpt2", "layer_norm")])
def test_jax_mps_gets_its_fused_operations(backend, name, norm):
    programs = lowering.step_programs(lowering.model_of(name, backend, "bfloat16"))
    _module, found = lowering.operations(*next(iter(programs.values()))[:2], "mps")
    calls = [x for x in found if lowering.name_of(x) == "custom_call"]
    assert {"mps.sdpa", f"mps.{norm}"} <= {x.attributes["call_target_name"].value for x in calls}


@pytest.mark.new_jax
@pytest.mark.parametrize("backend", ["jax-mps"], indirect=True)
def test_its_fused_operations_and_narrow_products_pass_the_self_check(backend, monkeypatch):
    """On the CPU, by way of the plugin's own definitions of them in plain JAX."""
    monkeypatch.setattr(MetalBackend, "_fused", lambda _: sys.modules["jax_plugins.mps.ops"])
    on_cpu = dataclasses.replace(backend, platform="cpu")
    assert find_fault(on_cpu, shape(6, 2, 64, 16, "bfloat16", window=300)) is None


@pytest.mark.parametrize("backend", ["jax-metal"], indirect=True)
def test_the_rules_catch_what_the_portable_backend_does(backend):
    programs = lowering.step_programs(lowering.model_of("mixtral", XlaBackend("METAL"), "bfloat16"))
    found = set().union(*(objections(backend, *programs[k, 4][:2]) for k in ("forward", "plain")))
    assert {"while", "case", "chlo.top_k", "reduce of several arrays", "convert of bf16"} < found
    x = jnp.ones((4, 4))
    assert objections(backend, jnp.tensordot, (x, x)) == {"a product over several axes"}
    assert objections(backend, jnp.sort, (x,)) == {"a sort of f32"}
    assert objections(backend, lambda x: lax.pad(x, 0.0, [(0, 0, 1)] * 2), (x,))
    assert objections(backend, jax.vmap(lambda row, i: row[i]), (x, jnp.arange(4)))


@pytest.mark.parametrize("backend", ["jax-metal"], indirect=True)
@pytest.mark.parametrize("name", ["mixtral", "t5"])
def test_without_loops_generate_says_what_works_instead_and_score_needs_none(backend, name):
    model, ids = lowering.model_of(name, backend, "float16"), np.ones((1, 300), np.int32)
    with pytest.raises(jaxllm.JaxllmError, match=r'jax-metal.*LLM\(model, params\).*"cpu"'):
        jaxllm.generate(model, None, ids, [300])
    score = functools.partial(jaxllm.score, model, ids=ids, lengths=[300])
    assert not objections(backend, score, [choose_weight_specs(model)])


@pytest.mark.new_jax
@pytest.mark.parametrize("platform", ["tpu", "rocm"])
@pytest.mark.parametrize("name", ["gemma3", "bloom", "mixtral", "lfm2", "qwen3_5", "t5"])
def test_the_portable_step_lowers_for_other_accelerators(platform, name):
    programs = lowering.step_programs(lowering.model_of(name, XlaBackend(platform), "bfloat16"))
    for key, program in programs.items():
        if key[1] in (0, 4):
            _module, found = lowering.operations(*program[:2], platform)
            assert "custom_call" not in map(lowering.name_of, found), key
