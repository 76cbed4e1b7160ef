"""Llama 70B's step, compiled for eight H100s that are not there, with no weights."""

import functools
import math
import re
from unittest import mock

import jax
import pytest
from jax.sharding import Mesh

from jaxllm import prepare
from jaxllm.models.families import build_model
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.options import EngineOptions
from jaxllm.runner.compiling import Program
from jaxllm.runner.memory import plan_memory
from jaxllm.runner.programs import Programs
from tests import tiny
from tests.gpu.programs import backend_for
from tests.gpu.test_mosaic_code import STEP, check_kernels
from tests.gpu.toolchain import HOPPER, build

LLAMA_70B = tiny.LLAMA_3_8B | {"hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64}
CARD_BYTES, DEVICES = 80 * 10**9, 8
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)


@pytest.fixture(scope="module")
def engine():
    """The plan that a server would make, and its programs."""
    mesh = Mesh(HOPPER.devices(DEVICES), ("model",))
    model = build_model(LLAMA_70B, backend_for(HOPPER, "mosaic"))
    model = model.clone(dtype="bfloat16").with_mesh(mesh)

    def lower(program, options):
        compiled = build(HOPPER, *program, mesh=mesh).compiled
        return mock.Mock(compile=lambda: compiled)

    with mock.patch.object(Program, "lower", lower):
        plan = plan_memory(model, EngineOptions(), int(0.9 * CARD_BYTES))
    params = jax.eval_shape(functools.partial(prepare, model), choose_weight_specs(model))
    return plan, Programs(model, params, plan), mesh


def collectives(program):
    """The kind of each, and the sizes of the arrays that it gives."""
    return [
        (
            kind,
            {math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", shape)},
        )
        for shape, kind in COLLECTIVE.findall(program.compiled.as_text().partition("\nENTRY")[2])
    ]


def held_bytes(program):
    memory = program.compiled.memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes, memory.temp_size_in_bytes + fresh


@pytest.mark.parametrize("tokens", [16, pytest.param(2048, marks=pytest.mark.slow)])
def test_a_step_adds_up_twice_a_layer_gathers_only_logits_and_fits(engine, tokens):
    plan, programs, mesh = engine
    rows, options = min(tokens, plan.max_num_seqs), backend_for(HOPPER).compiler_options()
    forward = build(HOPPER, *programs.forward(tokens), options, mesh)
    head = build(HOPPER, *programs.head("plain", rows), options, mesh)
    check_kernels(forward, STEP)
    check_kernels(head, {"matmul", "sample_row"})
    # The one more is for the embeddings, which lie by vocabulary.
    assert collectives(forward) == [("all-reduce", {tokens * 8192})] * (2 * 80 + 1)
    ((kind, sizes),) = collectives(head)
    assert (kind, max(sizes)) == ("all-gather", rows * 128_256)

    arguments, working = held_bytes(forward)
    pool = plan.cache_bytes
    print(f"{plan.weight_bytes=:,} {pool=:,} {plan.num_blocks=} {arguments=:,} {working=:,}")
    assert plan.weight_bytes == pytest.approx(2 * 70.55e9 / DEVICES, rel=1e-3)
    assert plan.max_model_len == 131_072
    held = arguments + 2 * 128_256 * 8192 // DEVICES  # the forward pass does not take the head
    assert plan.weight_bytes + pool < held
    assert held + working + held_bytes(head)[1] <= 0.9 * CARD_BYTES
    assert working < pool / 80, "a layer's cache was copied"
