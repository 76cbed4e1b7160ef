"""Gradients of 16-bit weights over many tokens, against those of the same weights in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxllm
from jaxllm.metal_plugin.plugins import PLUGINS
from jaxllm.models.families import build_model
from jaxllm.ops.metal.backend import MetalBackend
from jaxllm.ops.xla import XlaBackend
from tests import families
from tests.mesh.models import mesh_of

SMALL = {"vocab_size": 32, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
GPU = XlaBackend("gpu")  # the programs that a GPU gets, with 16-bit activations, run on the CPU
METAL = MetalBackend("METAL", plugin=PLUGINS["jax-metal"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "backend", "dtype", "tokens"),
    [
        ("llama", GPU, "bfloat16", 65_536),
        slow("llama", GPU, "float16", 65_536),
        slow("llama", XlaBackend(), "bfloat16", 262_144),
        slow("llama-tied-linear-rope", GPU, "bfloat16", 262_144),
        slow("mixtral", XlaBackend(), "float16", 262_144),
    ],
)
def test_the_gradient_of_a_mean_over_many_tokens_is_within_one_percent(
    name, backend, dtype, tokens
):
    """The batch repeats a few rows, so they alone have the same gradient."""
    model, rng = build_model(families.CONFIGS[name] | SMALL, backend), np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: (0.1 * rng.standard_normal(x.shape) + (x.ndim == 1)).astype(jnp.dtype(dtype)),
        model.param_shapes(),
    )
    rows = rng.zipf(1.5, (16, 8)).clip(0, 31)

    def gradient(model, params, ids):
        def loss(params, ids):
            return jaxllm.score(model, params, ids, np.full(len(ids), 8)).mean()

        return flatten_dict(jax.jit(jax.grad(loss))(params, ids))

    exact = gradient(model, jax.tree.map(np.float32, params), rows)
    narrow = gradient(model.clone(dtype=dtype), params, np.tile(rows, (tokens // rows.size, 1)))
    for path, expected in exact.items():
        error = np.linalg.norm(np.float32(narrow[path]) - expected)
        assert error < 0.01 * np.linalg.norm(expected), path


@pytest.mark.slow
def test_a_16_bit_score_is_the_same_with_and_without_its_gradient(cpu):
    model, params = cpu[0], jax.tree.map(lambda x: np.asarray(x, jnp.bfloat16), cpu[1])

    def total(params):
        return jaxllm.score(model, params, [[5, 6, 7, 8]], [4]).sum()

    assert jax.jit(lambda p: jax.value_and_grad(total)(p)[0])(params) == total(params)


def narrow_sums(jaxpr):
    """Its operations that add up any number of 16-bit terms."""
    for eqn in jaxpr.eqns:
        name, sums = eqn.primitive.name, []
        if name in ("scatter-add", "reduce_sum", "psum"):
            sums = eqn.outvars
        if name == "psum" and "data" not in eqn.params["axes"]:  # as in the forward pass
            sums = []
        if name == "scan" and eqn.params["reverse"]:
            (body,) = (x for x in eqn.params.values() if hasattr(x, "eqns"))
            pairs = zip(eqn.outvars, body.out_avals, strict=True)
            sums = [x for x, each in pairs if x.aval.shape == each.shape]  # what it carries
        yield from (f"{name} {x.aval}" for x in sums if x.aval.dtype.itemsize == 2)
        for value in jax.tree.leaves(eqn.params):
            if hasattr(value, "eqns"):
                yield from narrow_sums(value)


@pytest.mark.parametrize(
    ("name", "backend", "mesh"),
    [
        slow("gpt2", GPU, {"data": 2, "model": 2}),
        *(slow(name, GPU, None) for name in ["opt-350m", "gptj", "bloom", "lfm2", "gemma2", "t5"]),
        slow("qwen3_5_text", GPU, None),
        slow("mixtral", METAL, None),
    ],
)
def test_no_long_sum_of_a_gradient_is_in_bfloat16(name, backend, mesh):
    model = build_model(families.CONFIGS[name], backend).clone(dtype="bfloat16")
    model = model.with_mesh(mesh and mesh_of(**mesh))
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "bfloat16"), model.param_shapes())
    adapter = jax.eval_shape(
        lambda: jaxllm.new_adapter(model, jax.random.key(0), target_modules=".*")
    )
    ids = np.ones((2, 300), np.int32)  # more than one chunk of attention, and of logits

    def loss(params, adapter):
        return jaxllm.score(model, params, ids, [300, 9], adapter=adapter).sum()

    assert not list(narrow_sums(jax.make_jaxpr(jax.grad(loss, (0, 1)))(params, adapter)))
