"""An adapter's scale is not trained, and survives every way of storing a pytree."""

import dataclasses

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from scipy.special import log_softmax

import jaxllm
from tests import tiny
from tests.helpers import padded

IDS, LENGTHS = padded([tiny.TOKENS[:12]])
OPTIMIZER = optax.adamw(0.05, weight_decay=1.0)


def new(model, alpha=None):
    key = jax.random.key(0)
    return jaxllm.new_adapter(model, key, rank=3, alpha=alpha, target_modules=["lm_head"])


def update(adapter, state):
    gradient = jax.grad(lambda own: (own["lm_head"].b ** 2 - own["lm_head"].b).sum())(adapter)
    updates, state = OPTIMIZER.update(gradient, state, adapter)
    return optax.apply_updates(adapter, updates), state


@pytest.fixture(scope="module")
def trained(cpu):
    adapter = new(cpu[0], alpha=7)
    state, step = OPTIMIZER.init(adapter), jax.jit(update)
    for _ in range(50):
        adapter, state = step(adapter, state)
    return adapter, state


def assert_same(model, actual, expected):
    stacks = (jaxllm.stack_adapters(model, [own]) for own in (actual, expected))
    jax.tree.map(np.testing.assert_array_equal, *stacks)


def test_neither_weight_decay_nor_a_map_over_the_leaves_changes_it(trained):
    adapter, rng = trained[0], np.random.default_rng(0)
    for change in (
        lambda x: x,
        lambda x: -x / 2,
        lambda x: x.astype("bfloat16"),
        lambda x: rng.standard_normal(x.shape),
        np.zeros_like,
    ):
        assert jax.tree.map(change, adapter)["lm_head"].scale == 7 / 3
    replaced = dataclasses.replace(adapter["lm_head"], scale=5.0)
    assert jax.tree.map(np.asarray, replaced).scale == 5


def test_orbax_restores_it_with_any_target_or_none(cpu, trained, tmp_path):
    model, rng = cpu[0], np.random.default_rng(0)
    redrawn = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), trained[0])
    with ocp.StandardCheckpointer() as checkpointer:
        for name, adapter in {"trained": trained[0], "redrawn": redrawn}.items():
            checkpointer.save(tmp_path / name, adapter)
            checkpointer.wait_until_finished()
            for target in new(model), jax.eval_shape(lambda: new(model)), None:
                restored = checkpointer.restore(tmp_path / name, target)
                assert_same(model, restored, adapter)
    jaxllm.save(model, restored, tmp_path / "peft")
    assert jaxllm.load_adapter(model, tmp_path / "peft")["lm_head"].scale == pytest.approx(7 / 3)


def test_flax_restores_it_and_training_goes_on(cpu, trained):
    model, stored = cpu[0], serialization.to_bytes(trained)
    restored = serialization.from_bytes((new(model), OPTIMIZER.init(new(model))), stored)
    assert restored[0]["lm_head"].scale == 7 / 3
    assert_same(model, jax.jit(update)(*restored)[0], jax.jit(update)(*trained)[0])
    assert_same(model, serialization.msgpack_restore(stored)["0"], trained[0])


def test_the_lens_with_an_adapter_gives_the_logits_behind_its_scores(cpu):
    (model, params), rng = cpu, np.random.default_rng(0)
    adapter = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape), new(model, alpha=7))
    scores, activations = jaxllm.score(model, params, IDS, LENGTHS, adapter=adapter, layers=[-1])

    def lens(**more):
        logits = model.apply({"params": params, **more}, activations, method="lens")
        return log_softmax(logits[0, :, 0], axis=1)[np.arange(11), IDS[0, 1:]]

    adapted = lens(adapters=jaxllm.stack_adapters(model, [adapter]))
    np.testing.assert_allclose(adapted, scores[0, 1:], atol=1e-4)
    assert np.abs(lens() - adapted).max() > 0.1
