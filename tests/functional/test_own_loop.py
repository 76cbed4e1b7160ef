"""Batch, PagedKVCache and model.apply, used by hand."""

import jax
import numpy as np
import pytest

import jaxllm
from tests import tiny
from tests.fixtures import cases
from tests.helpers import all_logits, padded

IDS, LENGTHS = padded([tiny.TOKENS[:50], tiny.TOKENS[60:63]])


@pytest.fixture(scope="module")
def forward(cpu):
    model, params = cpu

    @jax.jit
    def forward(batch, cache):
        hidden, cache = model.apply({"params": params}, batch, cache)
        return model.apply({"params": params}, hidden[batch.last], method="logits"), cache

    return forward


def test_a_decode_loop_gives_the_tokens_of_transformers(cpu, forward):
    cache = cpu[0].new_cache(num_blocks=11)
    batch, tokens = jaxllm.Batch.start(cache, seqs=2).extend(IDS, LENGTHS), []
    for _ in range(24):
        logits, cache = forward(batch, cache)
        batch = batch.extend(logits.argmax(axis=-1))
        tokens.append(int(batch.tokens[0]))
    assert tokens == cases.recorded("tiny")["llama"]
    with pytest.raises(jaxllm.JaxllmError, match="81 tokens, and its blocks hold 80"):
        batch.extend(np.ones((2, 7), int))


def test_branches_of_one_cache_leave_it_unchanged(cpu, forward):
    cache = cpu[0].new_cache(num_blocks=9)
    prompt = jaxllm.Batch.start(cache, seqs=2).extend(IDS, LENGTHS)
    _, cache = forward(prompt, cache)
    snapshot = [np.array(layer) for layer in cache.layers]
    endings = np.array([[[5, 6, 7], [8, 9, 0]], [[10, 11, 12], [13, 14, 0]]])

    def branch(ending):
        return forward(prompt.extend(ending, [3, 2]), cache)[0]

    results = np.stack(list(map(branch, endings)))
    for logits, ending in zip(results, endings, strict=True):
        expected = all_logits(*cpu, tiny.TOKENS[60:63] + ending[1, :2].tolist())[-1]
        np.testing.assert_array_equal(logits[1], expected)
    np.testing.assert_array_equal(jax.vmap(branch)(endings), results)
    np.testing.assert_array_equal(cache.layers, snapshot)
