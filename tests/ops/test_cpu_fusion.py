"""The `cpu` backend's fused kernels: float64's results, and the bits of the unfused kernels."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import prepare
from jaxllm.cpu_kernels import calls, library
from jaxllm.models.families import build_model
from jaxllm.ops.backend import BlockSpec
from jaxllm.ops.select import select_backend
from jaxllm.runner.programs import Programs
from tests import families, tiny
from tests.helpers import sizes_of
from tests.ops.test_dense import ACTIVATIONS, assert_rows, normal
from tests.quantized_weights import quantized

every_kind = pytest.mark.parametrize("kinds", ["bfloat16", "float16", "Q4_0", "Q8_0 bfloat16"])
# The longest rows take AMX several passes.
every_size = pytest.mark.parametrize(("live", "features"), [(1, 64), (13, 96), (35, 2080)])


@pytest.fixture(params=library.load().isas)
def backend(request, kernels):
    kernels.configure(request.param, 3)
    return select_backend("cpu")


def two_weights(backend, kinds, features):
    def make(kind, sign):
        if kind.startswith("Q"):
            return quantized(kind, 70, features)[0]
        return (sign * normal(70, features) / features**0.5).astype(jnp.dtype(kind))

    first, second = (kinds.split() * 2)[:2]
    return backend.prepare(make(first, 1)), backend.prepare(make(second, -0.5))


@every_kind
@every_size
def test_fused_linear_layers_have_the_bits_of_their_parts(backend, kinds, live, features):
    x, residual, bias = normal(live + 2, features), normal(live + 2, 70), normal(70)
    weights, biases, live = two_weights(backend, kinds, features), [None, bias], np.int32(live)
    gain, shift = normal(2, features)
    for norm in (calls.Norm(gain, None, 1e-5), calls.Norm(gain, shift, 1e-5)):
        normed = calls.norm(x, *norm, live)
        gate, up = calls.linear(normed, weights, biases, live)
        np.testing.assert_array_equal(calls.linear(x, weights, biases, live, norm), [gate, up])
        np.testing.assert_array_equal(
            calls.gated_linear(x, weights, biases, live, "silu", norm),
            calls.activate("silu", gate, up, live),
        )
        np.testing.assert_array_equal(
            calls.gated_linear(x, weights[1:], biases[1:], live, "gelu", norm),
            calls.activate("gelu", up, None, live),
        )
    for weight, own, y in zip(weights, biases, (gate, up), strict=True):
        np.testing.assert_array_equal(
            calls.add_linear(residual, normed, weight, own, live), calls.add(residual, y, live)
        )


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_a_whole_branch_equals_float64(backend, kind):
    x, gain, live = normal(15, 40), normal(40), np.int32(14)
    (gate, up), down = normal(2, 70, 40) / 6, normal(40, 70) / 8

    @jax.jit
    def branch(x, live):
        y = backend.branch_norm(x, [x], gain, None, 1e-5, live, "float32")
        y = backend.gated_linear(y, [gate, up], live, None, kind)
        y = backend.output_linear(y, down, live, gain)
        return backend.add(x, y, live), y, x

    wide = x.astype(float)
    normed = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + 1e-5) * gain
    change = ACTIVATIONS[kind](normed @ gate.T) * (normed @ up.T) @ down.T + gain
    # What was fused away is still there for another reader, and the residual is not overwritten.
    for result, expected in zip(branch(x, live), (wide + change, change, wide), strict=True):
        assert_rows(result, expected, live)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(("head_dim", "half"), [(64, 32), (72, 19)])
def test_rope_on_the_way_to_the_cache_has_the_bits_of_its_parts(backend, dtype, head_dim, half):
    layout = backend.block_layout(BlockSpec(16, 2, head_dim, jnp.dtype(dtype)))
    blocks, slots = np.zeros((3, *layout.shape), layout.dtype), np.int32([16, 17, 40, 3, 0])
    queries, (keys, values) = normal(5, 6, head_dim), normal(2, 5, 2, head_dim)
    angles, live = (np.cos(normal(5, half)), np.sin(normal(5, half))), np.int32(4)
    fused = backend.rope_and_cache(blocks, dtype, (queries, keys, values), angles, slots, live)
    queries, keys = backend.apply_rope(queries, keys, *angles, live)
    np.testing.assert_array_equal(fused[0], queries)
    written = backend.reshape_and_cache(blocks.copy(), dtype, keys, values, slots, live)
    np.testing.assert_array_equal(fused[1], written)


@pytest.mark.parametrize("config", [tiny.BASE, families.OPT], ids=["gated", "plain"])
def test_a_layer_is_six_calls_and_copies_nothing(config):
    def operations(layers):
        model = build_model(config | {"num_hidden_layers": layers}, select_backend("cpu"))
        params = jax.eval_shape(partial(prepare, model), model.param_shapes())
        sizes = sizes_of(model.cache_layout(16, "float32"), 32, 512, 4, 16)
        text = Programs(model, params, sizes).forward(16).lower().compile().as_text()
        return len(re.findall(r" (?:custom-call|copy|fusion)\(", text.partition("\nENTRY")[2]))

    assert operations(3) - operations(2) == 6
