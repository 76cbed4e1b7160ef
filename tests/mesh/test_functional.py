"""`load(mesh=...)` on virtual devices, against transformers and against one device."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import jaxllm
from jaxllm.checkpoint.tensors import Tensor
from jaxllm.errors import ArgumentError
from tests import adapters, families, gguf_files, tiny
from tests.helpers import padded
from tests.mesh.models import mesh_of, write_wide
from tests.models.test_adapters import batch_logits
from tests.models.test_families import every_family, expected_logits

IDS, LENGTHS = padded([tiny.TOKENS[:20], tiny.TOKENS[30:33], tiny.TOKENS[40:57]])


def assert_alike(ours, theirs, atol=2e-4):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol), ours, theirs)


@pytest.mark.slow_cases("*-llama3-rope-biases", "*-gpt2")
@pytest.mark.parametrize("name", every_family(["llama3-rope-biases", "olmo2", "bloom", "gpt2"]))
@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_sharded_logits_equal_those_of_transformers_and_peft(tmp_path, name, backend):
    folder, size = families.write_checkpoint(tmp_path / "model", name), 3 if name == "olmo2" else 2
    mesh = mesh_of(model=3 if "t5" in name else size)
    model, params, _ = jaxllm.load(folder, dtype="float32", backend=backend, mesh=mesh)
    adapter = jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / "adapter", name))
    plain, adapted = batch_logits(model, jaxllm.prepare(model, params), [adapter], [-1, 0], name)
    np.testing.assert_allclose(plain, expected_logits(name)[1::3], atol=2e-4)
    np.testing.assert_allclose(adapted, adapters.logits(name), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", ["gpt_oss", "mixtral", "gemma4", "deepseek_v3", "nemotron_h"])
def test_devices_may_have_whole_experts(tmp_path, name, quantization):
    """Two devices do not divide gpt-oss's five experts."""
    folder, options = families.write_checkpoint(tmp_path, name), {"quantization": quantization}
    expected = jaxllm.score(*jaxllm.load(folder, **options)[:2], IDS, LENGTHS)
    options |= {"mesh": mesh_of(model=2), "enable_expert_parallel": True}
    model, params, _ = jaxllm.load(folder, **options)
    assert_alike(jaxllm.score(model, params, IDS, LENGTHS), expected)
    prepared = flatten_dict(jaxllm.prepare(model, params))
    for path in model.with_role("expert"):
        (panels,) = jax.tree.leaves(prepared[path])
        assert len(panels.addressable_shards[0].data) == -(-model.config.num_experts // 2)


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["bloom", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_the_gpu_kernels_run_on_each_device(tmp_path, name):
    folder = families.write_checkpoint(tmp_path, name)
    model, params, _ = jaxllm.load(folder, backend="pallas-interpret", mesh=mesh_of(model=2))
    assert model.backend.name == "pallas-interpret"
    out = jaxllm.generate(model, params, *padded(families.PROMPTS[2:]), max_tokens=6, stop_ids=())
    assert out.tokens[0].tolist() == families.recorded(name)["greedy"][2][:6]


@pytest.mark.parametrize("in_context", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["Explicit", pytest.param("Auto", marks=pytest.mark.slow)])
def test_generate_and_score_inside_a_callers_jit_on_their_mesh(checkpoint, kind, in_context):
    """Three rows do not divide over the data axis, and four do."""
    types = (getattr(jax.sharding.AxisType, kind),) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=types)

    def run(model, params, ids, lengths, push):
        def steer(layer, residual, position):
            return residual + push

        def loss(params, push):
            scores = jaxllm.score(model, params, ids, lengths, steer=lambda *x: x[1] + push)
            return scores.sum(), scores

        options = {"key": jax.random.key(1), "temperature": 0.7, "n": 2, "layers": [1]}
        out = jaxllm.generate(model, params, IDS, LENGTHS, steer=steer, **options)
        greedy = jaxllm.generate(model, params, ids, lengths, max_tokens=2) if in_context else None
        return (out, greedy), jax.grad(loss, (0, 1), has_aux=True)(params, push)

    rows, push = (IDS[[0, 1, 2, 0]], LENGTHS[[0, 1, 2, 1]]), np.linspace(-1, 1, 72, dtype="float32")
    expected = jax.jit(run, static_argnums=0)(*jaxllm.load(checkpoint)[:2], *rows, push)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        model, params, _ = jaxllm.load(checkpoint, mesh=mesh)
        weight = params["layers_0"]["mlp"]["down_proj"]["weight"]
        assert (weight.shape, weight.addressable_shards[0].data.shape) == ((72, 100), (72, 50))
        rows = jax.device_put(rows, NamedSharding(mesh, PartitionSpec("data")))
        out, (gradients, scores) = jax.jit(run, static_argnums=0)(model, params, *rows, push)
    assert_alike((out, scores), (expected[0], expected[1][1]))
    assert_alike(gradients, expected[1][0], atol=2e-3)
    assert scores.addressable_shards[0].data.shape == (2, 20)
    of_weight = gradients[0]["layers_0"]["mlp"]["down_proj"]["weight"]
    assert of_weight.sharding.is_equivalent_to(weight.sharding, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["olmo2", *families.DIFFERENTIATED])
def test_gradients_where_parts_are_repeated_and_padded(tmp_path, name):
    def gradient(mesh):
        model, params, _ = jaxllm.load(folder, mesh=mesh)
        ids = IDS * (np.arange(20) != 2)  # an encoder-decoder's marker
        grads = jax.grad(lambda p: jaxllm.score(model, p, ids, LENGTHS, remat=True).sum())(params)
        return ravel_pytree(jax.device_get(grads))[0]

    folder = write_wide(tmp_path, name)
    expected = gradient(None)
    assert jnp.abs(gradient(mesh_of(model=4)) - expected).max() < 1e-5 * jnp.abs(expected).max()


@pytest.mark.slow
def test_vmap_over_a_mesh_with_only_a_data_axis(checkpoint):
    def tokens(mesh):
        model, params, _ = jaxllm.load(checkpoint, mesh=mesh)
        return jax.vmap(lambda ids, n: jaxllm.generate(model, params, ids, n).tokens)(IDS, LENGTHS)

    np.testing.assert_array_equal(tokens(mesh_of(data=4)), tokens(None))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_K", pytest.param("Q5_0", marks=pytest.mark.slow)])
def test_a_gguf_file_whose_blocks_straddle_devices(tmp_path, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    config = tiny.BASE | sizes | {"num_hidden_layers": 1}
    stored = gguf_files.encode_all(tiny.weights(config), kind)
    file = gguf_files.write_model(tmp_path / "model.gguf", config, stored)
    one, two = (jaxllm.load(file, dtype="float32", mesh=m)[:2] for m in (None, mesh_of(model=2)))
    np.testing.assert_equal(*(jax.tree.leaves(jax.device_get(p)) for _, p in (one, two)))
    assert_alike(jaxllm.score(*two, IDS, LENGTHS), jaxllm.score(*one, IDS, LENGTHS), atol=1e-3)


@pytest.mark.parametrize("name", ["bloom", "gpt2", "phi3", "mixtral", "lfm2", "qwen3_5_text"])
def test_parts_of_fused_stacked_and_transposed_tensors_make_up_the_whole(tmp_path, name):
    folder = families.write_checkpoint(tmp_path / "first", name)
    jaxllm.save(*jaxllm.load(folder, backend="xla", mesh=mesh_of(model=2))[:2], tmp_path / "second")
    first, second = (load_file(tmp_path / f / "model.safetensors") for f in ("first", "second"))
    np.testing.assert_equal(second, first)


def test_no_matrix_is_read_whole(checkpoint, monkeypatch):
    def spy(method):
        def read(tensor, *part):
            array = method(tensor, *part)
            shares.setdefault(tensor, []).append(array.size / np.prod(tensor.shape))
            return array

        return read

    shares = {}
    for name in ("read", "read_part"):
        monkeypatch.setattr(Tensor, name, spy(getattr(Tensor, name)))
    jaxllm.load(checkpoint, mesh=mesh_of(data=2, model=2))
    assert len(shares) == len(tiny.weights(tiny.BASE))
    for tensor, read in shares.items():
        assert read == ([0.5, 0.5] if len(tensor.shape) == 2 else [1]), tensor.name


def test_a_mesh_that_cannot_work_is_refused(checkpoint):
    for mesh, message in (
        (mesh_of(model=4), "model axis is 4, .* 6 heads and 2 KV heads; sizes that work: 1, 2, 6"),
        (mesh_of(x=2), "name one 'model'"),
        (jax.devices(), "mesh is a list"),
    ):
        with pytest.raises(ArgumentError, match=message):
            jaxllm.load(checkpoint, mesh=mesh)
    one, two = (jaxllm.load(checkpoint, mesh=mesh)[:2] for mesh in (None, mesh_of(model=2)))
    for model, other in ((one[0], two), (two[0], one)):
        with pytest.raises(ArgumentError, match="prepared for other devices"):
            jaxllm.generate(model, jaxllm.prepare(*other), IDS, LENGTHS)
