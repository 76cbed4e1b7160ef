"""`logits`, whole and in chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jaxllm
from jaxllm import JaxllmError
from tests import adapters, families, tiny
from tests.functional.rollouts import distance, random_adapter
from tests.helpers import padded
from tests.models.test_families import expected_logits

IDS, LENGTHS = padded([tiny.TOKENS[:140], tiny.TOKENS[150:159]])


def kl(student, teacher):
    ours, theirs = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
    return (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)


@pytest.mark.slow_cases("*", but=["gemma2"])
@pytest.mark.parametrize("name", ["gemma2", "gptj", "granite", "t5", "llama"])
def test_logits_equal_those_of_transformers_and_peft(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="float32")
    rows = padded([families.tokens(name), [5]])
    logits = jaxllm.logits(model, params, *rows)
    assert_allclose(logits[0, np.array(families.positions(name))], expected_logits(name), atol=2e-4)
    assert not logits[1, 1:].any()
    adapter = jaxllm.load_adapter(model, adapters.write_adapter(tmp_path / "adapter", name))
    adapted = jaxllm.logits(model, params, *rows, adapter=adapter)
    assert_allclose(
        adapted[0, np.array(adapters.positions(name))], adapters.logits(name), atol=2e-4
    )


def test_a_chunked_kl_has_the_whole_ones_value_and_gradient(cpu):
    model, params = cpu
    adapter, weights = random_adapter(model, 0, target_modules=".*"), np.cos(IDS)

    def loss(params, adapter, chunked):
        teacher = jaxllm.logits(model, cpu[1], IDS, LENGTHS, chunked=chunked)
        student = jaxllm.logits(model, params, IDS, LENGTHS, adapter=adapter, chunked=chunked)
        if not chunked:
            return (kl(student, teacher) * weights).sum(), (student, teacher)
        each = student.map(lambda ours, theirs, weight: weight * kl(ours, theirs), teacher, weights)
        return each.sum(), each

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
    (ours, each), (expected, both) = (gradient(params, adapter, own) for own in (True, False))
    student, teacher = (log_softmax(np.float64(x), axis=-1) for x in both)
    assert_allclose(each, weights * (np.exp(teacher) * (teacher - student)).sum(axis=-1), atol=1e-5)
    assert distance(ours, expected) < 1e-5


def test_a_chunked_kl_holds_no_array_of_all_tokens_by_the_vocabulary():
    model, params = jaxllm.init(tiny.BASE | {"vocab_size": 1001}, jax.random.key(0))
    rows = np.ones((4, 256), np.int32), np.full(4, 256)

    def loss(params):
        student = jaxllm.logits(model, params, *rows, chunked=True)
        return student.map(kl, jax.lax.stop_gradient(student)).sum()

    program = jax.jit(jax.grad(loss)).lower(params).as_text()
    assert "128x1001x" in program
    assert not any(f"{tokens}x1001x" in program for tokens in ("1024", "4x256", "8x128"))


def test_an_invalid_row_is_nan_and_wrong_arguments_are_named(cpu):
    @jax.jit
    def entropy(ids):
        return jaxllm.logits(*cpu, ids, LENGTHS, chunked=True).map(jax.nn.logsumexp)

    right, wrong = entropy(IDS), entropy(np.where(np.arange(2)[:, None], -100, IDS))
    assert np.isnan(wrong[1, :9]).all()
    assert_allclose(wrong[0], right[0], atol=1e-5)
    assert not right[1, 9:].any()
    logits = jaxllm.logits(*cpu, IDS, LENGTHS, chunked=True)
    assert logits.shape == (2, 140, 300)
    with pytest.raises(JaxllmError, match=r"others\[0\] has shape \(2,\)"):
        logits.map(kl, LENGTHS)
    with pytest.raises(JaxllmError, match="function returned a tuple"):
        logits.map(lambda x: (x, x))
