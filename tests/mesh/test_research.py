"""On-policy scores, kept states, chunked logits, `init` and `merge` on virtual devices."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxllm
from tests import tiny
from tests.functional.rollouts import IDS, LENGTHS, PROMPTS, distance, random_adapter, sample
from tests.functional.test_logits import kl
from tests.functional.test_on_policy import from_engine

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["Explicit", "Auto"])
def both(request, checkpoint):
    """A model on a mesh, and the same on one device."""
    types = (getattr(jax.sharding.AxisType, request.param),) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=types)
    return jaxllm.load(checkpoint, mesh=mesh)[:2], jaxllm.load(checkpoint)[:2]


def test_rollouts_have_the_scores_bits_and_one_devices_gradient(both):
    sharded, alone = both
    adapter = random_adapter(alone[0], 0, target_modules=".*")
    out = jax.device_get(sample(*sharded, adapter=adapter))

    def loss(adapter, loaded, ids, lengths):
        how = {"prompts": (IDS, LENGTHS), "adapter": adapter, "on_policy": True}
        scores = jaxllm.score(*loaded, ids, lengths, **how)
        return scores.sum(), scores

    gradient = jax.grad(loss, has_aux=True)
    with jax.set_mesh(sharded[0].mesh):
        ours, scores = gradient(adapter, sharded, out.tokens, out.lengths)
    assert_array_equal(scores, out.logprobs)
    assert (
        distance(jax.device_get(ours), gradient(adapter, alone, out.tokens, out.lengths)[0]) < 1e-4
    )

    modules = {"a": random_adapter(alone[0], 1, target_modules=".*")}
    llm = jaxllm.LLM(*sharded, lora_modules=modules, max_num_seqs=4, max_num_batched_tokens=32)
    llm.update_adapter("a", adapter)
    ids, lengths, logprobs = from_engine(llm.generate(PROMPTS, adapter="a"))
    assert_array_equal(loss(adapter, sharded, ids, lengths)[1], logprobs)


def test_a_kept_state_and_a_chunked_kl_equal_one_devices(both):
    def run(model, params):
        _, state = jaxllm.generate(model, params, IDS, LENGTHS, max_tokens=4, keep=64)
        out, _ = jaxllm.generate(model, params, IDS[:2], LENGTHS[:2], state=state[[2, 0]])
        rows = np.resize(tiny.TOKENS, (4, 50)), [50, 9, 50, 1]
        merged = jaxllm.merge(model, params, random_adapter(model, 0))
        one, other = (jaxllm.logits(model, own, *rows, chunked=True) for own in (params, merged))
        return out.logprobs, one.map(kl, other), jaxllm.logits(model, params, *rows)

    for ours, expected in zip(*(run(*own) for own in both), strict=True):
        assert_allclose(ours, expected, atol=2e-4)


def test_init_shards_the_values_that_one_device_gets(both):
    key, (sharded, _) = jax.random.key(0), both
    _, params = jaxllm.init(tiny.BASE, key, mesh=sharded[0].mesh)
    jax.tree.map(assert_array_equal, params, jaxllm.init(tiny.BASE, key)[1])
    assert jax.tree.map(lambda x: x.sharding, params) == jax.tree.map(
        lambda x: x.sharding, sharded[1]
    )
