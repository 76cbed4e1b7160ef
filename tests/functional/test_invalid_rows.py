"""Under `jit` nothing can be raised, so an invalid row gets NaN, and the others do not notice."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.metal_plugin.plugins import PLUGINS
from jaxllm.ops.metal.backend import MetalBackend
from tests import families, tiny
from tests.helpers import INTERPRETED, padded
from tests.mesh.models import mesh_of

IDS, LENGTHS = padded([tiny.TOKENS[:6], tiny.TOKENS[10:19], tiny.TOKENS[30:33]], fill=-100)
BACKENDS = ["cpu", "xla", pytest.param("metal", marks=pytest.mark.slow), INTERPRETED]


def changed(array, place, value):
    array = np.array(array)
    array[place] = value
    return array


BAD_PROMPTS = [  # in each, row 1 is invalid
    (changed(IDS, (1, 2), -100), LENGTHS),
    (changed(IDS, (1, 8), 300), LENGTHS),
    (IDS, changed(LENGTHS, 1, 10)),
    (IDS, changed(LENGTHS, 1, -1)),
]


def load(folder, backend, **options):
    if backend == "metal":
        model, params = load(folder, "xla")
        return model.clone(backend=MetalBackend("cpu", plugin=PLUGINS["jax-metal"])), params
    with pytest.MonkeyPatch.context() as patch:  # the self-check has tests of its own
        for module in ("jaxllm.ops.select", "jaxllm.ops.gpu.select"):
            patch.setattr(f"{module}.find_fault", lambda *_, **__: None)
        return jaxllm.load(folder, backend=backend, **options)[:2]


def assert_only_row_1_fails(actual, expected):
    assert np.isfinite(expected).all()
    assert np.isnan(actual[1]).all()
    np.testing.assert_allclose(actual[::2], expected[::2], atol=1e-4)


@pytest.mark.parametrize("mesh", [None, pytest.param({"data": 2}, marks=pytest.mark.slow)])
def test_score_and_every_gradient_that_depends_on_the_row(checkpoint, mesh):
    model, params = load(checkpoint, "cpu", mesh=mesh and mesh_of(**mesh))

    @jax.jit
    def run(ids, lengths, counted):
        def loss(table):
            own = params | {"embed_tokens": {"weight": table}}
            scores, stream = jaxllm.score(model, own, ids, lengths, layers=[0])
            return jnp.where(counted[:, None], scores, 0).mean(), (scores[:, 1:], stream)

        return jax.grad(loss, has_aux=True)(params["embed_tokens"]["weight"])

    others = np.array([True, False, True])
    gradient, expected = run(IDS, LENGTHS, others)
    for prompts in BAD_PROMPTS:
        own, results = run(*prompts, others)
        jax.tree.map(assert_only_row_1_fails, results, expected)
        np.testing.assert_allclose(own, gradient, atol=1e-6)
        assert np.isnan(run(*prompts, np.ones(3, bool))[0]).any()


@pytest.mark.parametrize(
    "backend",
    [
        "cpu",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("xla", "metal")),
        INTERPRETED,
    ],
)
def test_generate(checkpoint, backend):
    model, params = load(checkpoint, backend)
    good = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
    good |= {"presence_penalty": 0.1, "frequency_penalty": 0.1, "stop_ids": [-1]}
    good = {name: np.array([value] * 3) for name, value in good.items()}

    @jax.jit
    def run(ids, lengths, settings, bias):
        def logits_fn(logits, tokens, count):
            return logits + jnp.where((count == 2) & (tokens[0] == bias[0]), bias[1], 0)

        options = {"max_tokens": 4, "key": jax.random.key(0), "logits_fn": logits_fn}
        return jaxllm.generate(model, params, ids, lengths, **options, **settings)

    none = -1, np.zeros(300)
    expected = run(IDS, LENGTHS, good, none)
    for prompts in BAD_PROMPTS:
        assert_only_row_1_fails(run(*prompts, good, none).logprobs, expected.logprobs)
    for name, value in [
        *(("temperature", value) for value in (-1, np.nan, np.inf)),
        *[("top_k", -2), ("top_p", 1.5), ("min_p", -0.1), ("repetition_penalty", 0)],
        *[("presence_penalty", np.nan), ("frequency_penalty", np.inf), ("stop_ids", 300)],
    ]:
        out = run(IDS, LENGTHS, good | {name: changed(good[name], 1, value)}, none)
        assert_only_row_1_fails(out.logprobs, expected.logprobs)
        assert out.lengths.tolist() == [4, 1, 4]
    for bias in changed(np.zeros(300), 17, np.nan), np.full(300, -np.inf):
        out = run(IDS, LENGTHS, good, (int(expected.tokens[1, 0]), bias))
        assert_only_row_1_fails(out.logprobs[:, 2:], expected.logprobs[:, 2:])
        np.testing.assert_array_equal(out.logprobs[:, :2], expected.logprobs[:, :2])
        assert out.lengths.tolist() == [4, 3, 4]


def two_steps(model, params, adapters=None):
    """A prefill and a decode over blocks of 8 tokens. Gives the logits of each, [3, 2, vocab]."""
    variables = {"params": params, "adapters": adapters or {}}

    @jax.jit
    def step(batch, cache, ids, lengths):
        batch = batch.extend(ids, lengths)
        hidden, cache = model.apply(variables, batch, cache)
        logits = model.apply(variables, hidden[batch.last], None, batch.adapters, method="logits")
        return logits, dataclasses.replace(batch, **empty), cache

    empty = dict.fromkeys(("tokens", "positions", "slots"), np.zeros(0, np.int32))

    def run(ids=IDS, lengths=LENGTHS, table=(3, 4), then=(1, 1, 1), **fields):
        tables = [[1, 2], table, [5, -1]]
        batch = dataclasses.replace(jaxllm.Batch.over(tables, 8), **fields)
        first, batch, cache = step(batch, model.new_cache(6, 8), ids, lengths)
        second, _, _ = step(batch, cache, np.full_like(IDS, 7), np.int32(then))
        return np.stack([first, second], axis=1)

    return run


@pytest.mark.slow_cases("xla")
@pytest.mark.parametrize("backend", BACKENDS)
def test_own_loop(checkpoint, backend):
    run = two_steps(*load(checkpoint, backend))
    expected = run()
    for prompts in BAD_PROMPTS:
        assert_only_row_1_fails(run(*prompts), expected)
    for table in (3, 0), (3, 6), (-1, 4):
        assert_only_row_1_fails(run(table=table), expected)
    outgrown = run(then=(1, 8, 1))
    assert_only_row_1_fails(outgrown[:, 1], expected[:, 1])
    assert np.isfinite(run(then=(1, 7, 1))).all()

    idle = run(then=(1, 0, 1))
    np.testing.assert_allclose(idle[::2], expected[::2], atol=1e-4)
    assert not idle[1, 1].any(), "the logits of a state of zeros"
    assert not run(then=(0, 1, 1))[0, 1].any()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text", "t5", "mixtral"])
def test_own_loop_with_other_kinds_of_state(tmp_path, name, backend):
    run = two_steps(*load(families.write_checkpoint(tmp_path, name), backend))
    expected = run()
    assert_only_row_1_fails(run(*BAD_PROMPTS[0]), expected)
    assert_only_row_1_fails(run(table=(3, 0)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_an_adapter_that_is_not_in_the_stack(checkpoint, backend):
    model, params = load(checkpoint, backend)
    adapter = jaxllm.new_adapter(model, jax.random.key(0), target_modules=["q_proj", "lm_head"])
    stack = jaxllm.stack_adapters(model, [adapter] * 2)
    run = two_steps(model, params, stack)
    expected = run(adapters=np.int32([-1, 1, 0]))
    for index in 2, -2:
        chosen, hidden = np.int32([-1, index, 0]), np.ones((3, 72), np.float32)
        assert_only_row_1_fails(run(adapters=chosen), expected)
        variables = {"params": params, "adapters": stack}
        logits = model.apply(variables, hidden, adapters=chosen, method="logits")
        assert np.isnan(logits).all(axis=1).tolist() == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "xla", "metal"])
def test_a_prompt_that_is_longer_than_its_table_or_the_context(tmp_path, backend):
    model, params = load(families.write_checkpoint(tmp_path, "gpt2"), backend)

    @jax.jit(static_argnums=0)
    def run(blocks, lengths):
        cache = model.new_cache(1 + 3 * blocks)
        batch = jaxllm.Batch.start(cache, 3).extend(np.ones((3, 513), np.int32), lengths)
        return model.apply({"params": params}, batch, cache)[0][batch.last]

    for blocks, most in (2, 32), (33, 512):
        assert_only_row_1_fails(*(run(blocks, np.int32([5, n, 20])) for n in (most + 1, most)))


@pytest.mark.slow
def test_what_is_not_traced_is_refused(cpu):
    model, params = cpu
    cache = model.new_cache(4)
    start = jaxllm.Batch.start(cache, 3)
    with pytest.raises(jaxllm.JaxllmError, match=r"lengths\[1\] is 10; it must be from 0 to 9"):
        start.extend(*BAD_PROMPTS[2])
    with pytest.raises(jaxllm.JaxllmError, match="sources has block 4; the cache has 0 to 3"):
        cache.copy_blocks([4], [1])
    for fields, message in [
        ({"block_size": 32}, "blocks of 32 tokens, and the cache of 16"),
        ({"adapters": np.int32([0])}, r"adapters is int32\[1\]; expected int\[3\]"),
    ]:
        batch = dataclasses.replace(start, **fields).extend(IDS, LENGTHS)
        with pytest.raises(jaxllm.JaxllmError, match=message):
            jax.eval_shape(model.apply, {"params": params}, batch, cache)
