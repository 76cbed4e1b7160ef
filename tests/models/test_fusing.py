"""A backend can fuse the projections that share an input, with no change to layers or users."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import jaxllm
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend
from tests import families
from tests.mesh.models import mesh_of, write_wide

IDS, LENGTHS = np.int32([[5, 9, 2, 77]]), np.int32([4])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fused:
    matrix: jax.Array | None  # the whole group's, in its first member
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})
    format = None


@dataclass(frozen=True)
class FusingBackend(XlaBackend):
    def prepare_group(self, weights):
        if len(weights) == 1 or isinstance(weights[0], Fused):
            return super().prepare_group(weights)
        whole = jnp.concatenate(weights)
        return [Fused(None if i else whole, w.shape, w.dtype) for i, w in enumerate(weights)]

    def can_read(self, weight):
        return isinstance(weight, Fused) or super().can_read(weight)

    def linear(self, x, weights, live, biases=None):
        if not isinstance(weights[0], Fused):
            return super().linear(x, weights, live, biases)
        (whole,) = super().linear(x, [weights[0].matrix], live)
        parts = jnp.split(whole, np.cumsum([w.shape[0] for w in weights[:-1]]), axis=1)
        return [y if bias is None else y + bias for y, bias in zip(parts, biases, strict=True)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", {"self_attn q_proj k_proj v_proj", "mlp gate_proj up_proj"}),
        # Cross-attention's queries have another input than its keys and values.
        ("t5", {"self_attn q_proj k_proj v_proj", "cross_attn k_proj v_proj"}),
    ],
)
def test_projections_that_share_an_input_are_a_group(name, expected):
    model = build_model(families.CONFIGS[name], XlaBackend())
    groups = model.weight_groups()
    assert sorted(sum(groups, ())) == sorted(traverse_util.flatten_dict(model.param_shapes()))
    assert {" ".join([g[0][-3], *(p[-2] for p in g)]) for g in groups if len(g) > 1} == expected


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fused_weights_give_the_same_results_from_the_same_tree(tmp_path, devices):
    mesh = mesh_of(model=devices) if devices > 1 else None
    model, params, _ = jaxllm.load(write_wide(tmp_path, "qwen2"), backend="xla", mesh=mesh)
    fusing = model.clone(backend=FusingBackend())
    fused = jaxllm.prepare(fusing, params)
    assert traverse_util.flatten_dict(fused).keys() == traverse_util.flatten_dict(params).keys()
    saved = len(jax.tree.leaves(params)) - len(jax.tree.leaves(fused))
    assert saved == 3 * model.config.num_hidden_layers  # k, v and up have no array of their own
    result, expected = (
        jaxllm.generate(*pair, IDS, LENGTHS, max_tokens=3, stop_ids=())
        for pair in ((fusing, fused), (model, params))
    )
    np.testing.assert_array_equal(result.tokens, expected.tokens)
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-5)


@pytest.mark.slow
def test_the_engine_fuses_what_it_loads_and_what_it_is_given(checkpoint, monkeypatch):
    model, params, tokenizer = jaxllm.load(checkpoint, backend="xla")
    expected = jaxllm.generate(model, params, IDS, LENGTHS, max_tokens=3, stop_ids=()).tokens
    chosen = FusingBackend(), "float32"
    monkeypatch.setattr("jaxllm.checkpoint.opening.select_with_dtype", lambda *_: chosen)
    monkeypatch.setattr("jaxllm.checkpoint.opening.select_backend", lambda *_: chosen[0])
    fused_matmuls, linear = [], FusingBackend.linear

    def counting(self, x, weights, *others):
        if len(weights) > 1:
            fused_matmuls.append(isinstance(weights[0], Fused))
        return linear(self, x, weights, *others)

    monkeypatch.setattr(FusingBackend, "linear", counting)
    settings = jaxllm.SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    for given in ((checkpoint,), (model, params, tokenizer)):
        llm = jaxllm.LLM(*given, max_num_seqs=1, max_num_batched_tokens=2)
        (result,) = llm.generate(IDS.tolist(), settings)
        assert result.outputs[0].token_ids == expected[0].tolist()
    assert fused_matmuls
    assert all(fused_matmuls)
