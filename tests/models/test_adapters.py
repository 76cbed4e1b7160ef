"""Adapters' logits against peft's in every family, alone and in a batch with others."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxllm
from tests import adapters, families, gguf_files
from tests.helpers import load
from tests.models.test_families import expected_logits

# Between them: embeddings, tied heads, a fused tensor, and an encoder.
QUICK = {"cpu": ["bloom", "t5"], "xla": []}
CASES = [
    pytest.param(name, backend, marks=() if name in quick else pytest.mark.slow)
    for name in [*families.CONFIGS, "tied"]
    for backend, quick in QUICK.items()
]


def batch_logits(model, params, own, chosen, family):
    """[sequences, recorded positions, vocab], from one step that has the tokens for each."""
    tokens, places = families.tokens(family), np.array(adapters.positions(family))

    @jax.jit
    def run(variables, chosen):
        cache = model.new_cache(1 + 19 * len(chosen))
        batch = jaxllm.Batch.start(cache, len(chosen))
        batch = dataclasses.replace(batch, adapters=chosen).extend([tokens] * len(chosen))
        hidden, _ = model.apply(variables, batch, cache)
        rows = hidden.reshape(len(chosen), len(tokens), -1)[:, places].reshape(-1, hidden.shape[1])
        return model.apply(variables, rows, adapters=chosen.repeat(len(places)), method="logits")

    variables = {"params": params, "adapters": jaxllm.stack_adapters(model, own)}
    return np.reshape(run(variables, np.int32(chosen)), (len(chosen), len(places), -1))


@pytest.mark.slow_cases("t5-*")
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_logits_equal_pefts_beside_the_plain_model(tmp_path, name, backend):
    family = adapters.SETTINGS[name][0]
    model, params = load(families.write_checkpoint(tmp_path / "model", family), backend)
    adapter = jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / "adapter", name))
    halved = jax.tree.map(lambda x: np.asarray(x) / 2, adapter)
    plain, adapted, _ = batch_logits(model, params, [halved, adapter], [-1, 1, 0], family)
    np.testing.assert_allclose(adapted, adapters.logits(name), atol=2e-4)
    np.testing.assert_allclose(plain, expected_logits(family)[1::3], atol=2e-4)
    assert abs(adapted - plain).max() > 0.1


@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_adapters_of_other_ranks_and_modules_equal_pefts_alone_and_mixed(tmp_path, backend):
    model, params = load(families.write_checkpoint(tmp_path / "model", "llama"), backend)
    names = adapters.OF_LLAMA
    own = [jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / n, n)) for n in names]
    mixed = batch_logits(model, params, own, range(len(own)), "llama")
    np.testing.assert_allclose(mixed, list(map(adapters.logits, names)), atol=2e-4)
    (alone,) = batch_logits(model, params, own[:1], [0], "llama")
    np.testing.assert_allclose(alone, adapters.logits(names[0]), atol=2e-4)
    if backend == "cpu":
        np.testing.assert_array_equal(alone, mixed[0])


def test_an_adapter_fits_a_gguf_file_whose_rows_are_in_another_order(tmp_path):
    stored = gguf_files.encode_all(families.weights(families.recorded("llama")["shapes"]), "F32")
    model, params = load(gguf_files.write_model(tmp_path / "model.gguf", stored=stored))
    adapter = jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / "own", "attention"))
    (logits,) = batch_logits(model, params, [adapter], [0], "llama")
    np.testing.assert_allclose(logits, adapters.logits("attention"), atol=2e-4)


def test_only_targeted_modules_have_stacks(tmp_path):
    model, _ = load(families.write_checkpoint(tmp_path / "model", "llama"))
    adapter = jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / "one", "one-layer"))
    stacks = jaxllm.stack_adapters(model, [adapter])
    assert stacks.keys() == {"layers_1", "lm_head"}
    assert stacks["layers_1"]["mlp"].keys() == {"up_proj"}
