import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import softmax
from scipy.stats import chisquare

import jaxllm
from jaxllm.cache.paged import PagedKVCache
from tests import tiny
from tests.fixtures import cases
from tests.helpers import all_logits, padded

# One ends on a block's edge, and together they are more than one chunk of the prefill.
PROMPTS = [tiny.TOKENS[:50], tiny.TOKENS[7:8], tiny.TOKENS[:290], tiny.TOKENS[20:212]]
IDS, LENGTHS = padded(PROMPTS, fill=9999)
SHORT = padded([tiny.TOKENS[:5], tiny.TOKENS[9:27], tiny.TOKENS[40:56]])
KEY = jax.random.key(0)
EXPECTED = cases.recorded("tiny")


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def stack(results):
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


@pytest.fixture(scope="module")
def engine_outputs(checkpoint):
    greedy = jaxllm.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    llm = jaxllm.LLM(checkpoint, max_num_batched_tokens=16)
    return [result.outputs[0] for result in llm.generate(PROMPTS, greedy)]


@pytest.mark.slow_cases("xla")
def test_greedy_tokens_equal_the_engines_and_transformers(loaded, engine_outputs):
    out = jaxllm.generate(*loaded, IDS, LENGTHS, max_tokens=24, stop_ids=())
    assert out.tokens[0].tolist() == EXPECTED["llama"]
    assert out.tokens.tolist() == [output.token_ids for output in engine_outputs]
    totals = [output.cumulative_logprob for output in engine_outputs]
    np.testing.assert_allclose(out.logprobs.sum(axis=1), totals, atol=1e-3)
    for row, prompt in enumerate(PROMPTS):
        whole = prompt + out.tokens[row].tolist()
        assert out.sequences[row].tolist() == whole + [0] * (314 - len(whole))
        assert out.sequence_lengths[row] == len(whole)


@pytest.mark.slow_cases("xla")
def test_logprobs_and_activations_of_samples_equal_those_of_score(loaded):
    """Also shows that each of the samples that share a prompt's blocks sees its own history."""
    vector = jax.random.normal(KEY, (72,))
    hooks = {"steer": lambda layer, x, at: x + vector * (layer == 0) * (at % 2), "layers": [1, 0]}
    options = {"temperature": 1.5, "top_k": 50, "min_p": 0.01, "frequency_penalty": 0.5}
    out = jaxllm.generate(*loaded, *SHORT, max_tokens=20, n=3, key=KEY, **options, **hooks)
    assert len({tuple(row) for row in out.tokens.reshape(9, 20).tolist()}) == 9
    scores, activations = jaxllm.score(*loaded, out.sequences, out.sequence_lengths, **hooks)
    for row, sample in np.ndindex(3, 3):
        start, count, at = SHORT[1][row], out.lengths[row, sample], (row, sample)
        expected = scores[at][start : start + count], activations[at][start - 1 :][:count]
        np.testing.assert_allclose(out.logprobs[at][:count], expected[0], atol=1e-3)
        np.testing.assert_allclose(out.activations[at][:count], expected[1], atol=1e-3)


def test_samples_share_their_prompts_blocks(cpu, monkeypatch):
    sizes, create = [], PagedKVCache.create

    def spy(backend, layout, blocks):
        sizes.extend(blocks)
        return create(backend, layout, blocks)

    monkeypatch.setattr(PagedKVCache, "create", spy)
    jax.eval_shape(lambda: jaxllm.generate(*cpu, np.ones((1, 320), int), [320], n=10))
    assert sizes[-1] == 1 + 20 + 10 * 2


def test_rows_stop_at_their_own_ids_and_the_loop_when_all_have(cpu):
    free = jaxllm.generate(*cpu, *SHORT, max_tokens=12, stop_ids=())
    tokens, steps = free.tokens.tolist(), []
    stops = [[tokens[0][4], -1], [-1, tokens[1][0]], [tokens[2][6], tokens[2][9]]]
    ends = 1 + np.array([np.isin(*pair).argmax() for pair in zip(tokens, stops, strict=True)])

    def count_steps(logits, tokens, count):
        jax.debug.callback(steps.append, count)
        return logits

    out = jaxllm.generate(*cpu, *SHORT, max_tokens=12, stop_ids=stops, logits_fn=count_steps)
    assert_same(out.lengths, ends)
    kept = np.arange(12) < ends[:, None]
    assert_same([out.tokens, out.logprobs], [free.tokens * kept, free.logprobs * kept])
    jax.effects_barrier()
    assert max(steps) == max(ends) - 1 < 11


def test_the_models_end_tokens_stop_a_row_and_a_logits_function_sees_its_output(cpu):
    def count_up(logits, tokens, count):
        wanted = jnp.where(count == 0, 7, jnp.where(count == 3, 1, tokens[count - 1] + 2))
        return jnp.where(jnp.arange(300) == wanted, logits, -jnp.inf)

    out = jaxllm.generate(*cpu, *SHORT, max_tokens=5, logits_fn=count_up)
    assert out.tokens.tolist() == [[7, 9, 11, 1, 0]] * 3
    assert (out.logprobs[:, :4] < -0.01).all(), "logprobs are the model's own"


def test_penalties_equal_transformers_and_their_definition(cpu):
    penalties = {"presence_penalty": [0, 2, 0], "frequency_penalty": [0, 0, -1.5]}
    ids, lengths = padded([PROMPTS[0]] * 3)
    ids = np.pad(ids, ((0, 0), (0, 2)), constant_values=EXPECTED["penalized"][0])  # unpenalized
    out = jaxllm.generate(
        *cpu, ids, lengths, max_tokens=24, stop_ids=(), repetition_penalty=[1.7, 1, 1], **penalties
    )
    assert out.tokens[0].tolist() == EXPECTED["penalized"] != EXPECTED["llama"]
    for row in (1, 2):
        tokens = out.tokens[row].tolist()
        logits = all_logits(*cpu, PROMPTS[0] + tokens)[49:-1]
        counts = np.cumsum(np.eye(300)[tokens], axis=0) - np.eye(300)[tokens]
        logits -= penalties["presence_penalty"][row] * (counts > 0)
        logits -= penalties["frequency_penalty"][row] * counts
        assert tokens == logits.argmax(axis=1).tolist() != EXPECTED["llama"]


def test_each_row_draws_from_the_distribution_of_its_own_settings(cpu):
    settings = {"temperature": [0.7, 2, 1], "top_k": [5, 0, 0], "top_p": [1, 1, 0.3]}
    ids, lengths = padded([PROMPTS[1]] * 3)
    out = jaxllm.generate(
        *cpu, ids, lengths, max_tokens=1, n=1000, key=KEY, min_p=[0, 0.4, 0], **settings
    )
    logits = all_logits(*cpu, PROMPTS[1])[0].astype(float)
    order = np.argsort(-logits)
    chances = [softmax(logits[order] / temperature) for temperature in settings["temperature"]]
    kept = 5, (chances[1] >= 0.4 * chances[1][0]).sum(), (chances[2].cumsum() < 0.3).sum() + 1
    for tokens, chance, count in zip(out.tokens, chances, kept, strict=True):
        seen = np.bincount(tokens[:, 0], minlength=300)[order[:count]]
        assert 1 < count < 100
        assert seen.sum() == 1000
        assert chisquare(seen, 1000 * chance[:count] / chance[:count].sum()).pvalue > 1e-3


@pytest.mark.slow_cases("1", "2")
@pytest.mark.parametrize("axis", range(3))
def test_vmap_over_prompts_keys_or_settings_equals_a_loop(cpu, axis):
    def generate(prompts, key, temperature):
        return jaxllm.generate(*cpu, *prompts, key=key, temperature=temperature, stop_ids=[5, 60])

    many = (
        stack([SHORT, tuple(x[::-1] for x in SHORT)]),
        jax.random.split(KEY),
        np.float32([0.9, 0]),
    )
    first, second = (jax.tree.map(operator.itemgetter(index), many) for index in (0, 1))
    varied, mapped = ([*first[:axis], x[axis], *first[axis + 1 :]] for x in (second, many))
    looped = stack([generate(*first), generate(*varied)])
    assert not np.array_equal(*looped.tokens)
    axes = tuple(0 if index == axis else None for index in range(3))
    assert_same(jax.vmap(generate, axes)(*mapped), looped)


def test_nested_vmaps_are_one_batch(cpu):
    def generate(ids, length, key):
        return jaxllm.generate(*cpu, ids, length, key=key, temperature=1, max_tokens=3)

    keys, mapped = (
        jax.random.split(KEY),
        jax.jit(jax.vmap(jax.vmap(generate, (0, 0, None)), (None, None, 0))),
    )
    assert mapped.lower(*SHORT, keys).as_text().count("@jaxllm_sample") == 1
    assert "tensor<6x300xf32>" in mapped.lower(*SHORT, keys).as_text()
    looped = stack(
        [stack([generate(*row, key) for row in zip(*SHORT, strict=True)]) for key in keys]
    )
    assert_same(mapped(*SHORT, keys), looped)


def test_vmap_over_params_and_over_what_a_steering_function_closes_over(cpu):
    model, params = cpu

    def generate(scale, shift):
        scaled = jax.tree.map(lambda x: x * scale, params)
        return jaxllm.generate(
            model, scaled, *SHORT, max_tokens=4, steer=lambda _, x, at: x + shift
        )

    scales, shifts = np.float32([1, 0.5]), np.int32([0, 3])
    looped = stack(list(map(jax.jit(generate), scales, shifts)))
    assert_same(jax.jit(jax.vmap(generate))(scales, shifts), looped)


def test_it_runs_in_a_scan_and_beside_a_gradient(cpu):
    model, params = cpu

    def loss(params):
        def turn(prompts, _):
            out = jaxllm.generate(model, params, *prompts, max_tokens=2, stop_ids=())
            return (out.sequences[:, :-2], out.sequence_lengths), out.tokens

        prompts, tokens = jax.lax.scan(turn, (IDS[:1, :56], LENGTHS[:1]), length=3)
        return jaxllm.score(model, params, *prompts).sum(), tokens

    gradient, tokens = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert tokens.ravel().tolist() == EXPECTED["llama"][:6]
    assert gradient["lm_head"]["weight"].any()


def test_with_xla_it_exports_with_no_callback(checkpoint):
    model, params, _ = jaxllm.load(checkpoint, backend="xla")
    arguments = params, *padded(PROMPTS[:1])
    generate = jax.jit(functools.partial(jaxllm.generate, model, max_tokens=6))
    exported = jax.export.export(generate)(*arguments)
    assert "custom_call" not in exported.mlir_module()
    out = jax.export.deserialize(exported.serialize()).call(*arguments)
    assert out.tokens[0].tolist() == EXPECTED["llama"][:6]


def add(vector, layer, x, position):
    return x + vector


@pytest.mark.slow_cases("True")
@pytest.mark.parametrize("jit", [False, True])
def test_new_values_of_the_same_shapes_compile_nothing(cpu, compilations, jit):
    model, params = cpu

    def generate(params, ids, lengths, vector, **settings):
        steer = Partial(add, vector)
        return jaxllm.generate(model, params, ids, lengths, max_tokens=7, steer=steer, **settings)

    generate = jax.jit(generate) if jit else generate
    others = jax.tree.map(lambda x: x * 0.9, params), jax.random.key(1)
    settings = {"temperature": 1.0, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 0.1}
    ones = np.ones(72, np.float32)
    first = generate(params, *SHORT, ones, key=KEY, stop_ids=[3], **settings)
    assert compilations, "the listener must be able to see one"
    compilations.clear()
    settings = {name: type(value)(value * 0.5) for name, value in settings.items()}
    prompts = (x[::-1] for x in SHORT)
    second = generate(others[0], *prompts, -ones, key=others[1], stop_ids=[4], **settings)
    assert not compilations
    assert not np.array_equal(first.tokens, np.asarray(second.tokens)[::-1])


def test_prepare_is_idempotent_and_changes_no_result(cpu):
    model, params = cpu
    prepared = jaxllm.prepare(model, params)
    assert all(isinstance(leaf, jax.Array) for leaf in params["lm_head"].values())
    assert_same(jaxllm.prepare(model, prepared), prepared)
    assert_same(
        *(jaxllm.generate(model, p, *SHORT, max_tokens=12, stop_ids=()) for p in (params, prepared))
    )


@pytest.mark.parametrize(
    ("change", "message", "when_traced"),
    [
        ({"ids": SHORT[0] * 1.0}, "ids has type float", True),
        ({"ids": ["a", "b", "c"]}, "tokenizer.batch makes them", False),
        ({"ids": [[1], [2, 3], [4]]}, "not a rectangular array", False),
        ({"lengths": np.int32([5, 5])}, r"ids has shape \(3, 18\) and lengths \(2,\)", True),
        ({"lengths": [5, 0, 3]}, r"lengths\[1\] is 0; it must be from 1 to 18", False),
        ({"lengths": [5, 19, 3]}, r"lengths\[1\] is 19", False),
        ({"ids": SHORT[0] + np.eye(3, 18, dtype=int)[::-1] * 300}, r"ids\[0, 2\] is", False),
        ({"temperature": np.float32(0.5)}, "needs a key", True),
        ({"temperature": -1, "key": KEY}, "temperature is -1", False),
        ({"top_p": np.float32([1, 1])}, r"top_p has shape \(2,\)", True),
        ({"top_k": np.float32(2.5)}, "top_k has type float", True),
        ({"key": np.int32(3)}, "expected a JAX key", True),
        ({"stop_ids": [300]}, r"stop_ids\[0\] is 300", False),
        (
            {"max_tokens": 495},
            "18 positions and max_tokens is 495; the model's context is 512",
            False,
        ),
        ({"max_tokens": 0}, "max_tokens is 0", False),
        ({"layers": [2]}, "from -2 to 1", False),
        ({"logits_fn": lambda logits, *_: logits[:5]}, r"logits_fn returned.*\(300,\)", False),
        ({"steer": lambda layer, x, position: None}, "steer returned None", False),
        ({"params": {}}, r"params\['embed_tokens'\] is missing", True),
        ({"model": "a name"}, "expected one from jaxllm.load", False),
    ],
)
def test_bad_arguments_are_named(cpu, change, message, when_traced):
    arguments = dict(zip(("model", "params", "ids", "lengths"), (*cpu, *SHORT), strict=True))
    with pytest.raises(jaxllm.JaxllmError, match=message):
        jaxllm.generate(**arguments | change)
    if when_traced:
        with pytest.raises(jaxllm.JaxllmError, match=message):
            jax.eval_shape(lambda change: jaxllm.generate(**arguments | change), change)


def test_a_traced_size_is_refused_and_a_traced_empty_prompt_gives_nothing(cpu):
    with pytest.raises(jaxllm.JaxllmError, match="make it static"):
        jax.jit(lambda count: jaxllm.generate(*cpu, *SHORT, max_tokens=count))(4)
    generate = functools.partial(jaxllm.generate, *cpu, SHORT[0], max_tokens=12, stop_ids=())
    out = jax.jit(generate)(np.int32([5, 0, 16]))
    assert out.lengths.tolist() == [12, 0, 12]
    assert_same(out.tokens[::2], generate(SHORT[1]).tokens[::2])
