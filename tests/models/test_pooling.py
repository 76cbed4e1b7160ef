"""Embedding models and classifiers against sentence-transformers and transformers."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import expit, softmax

import jaxllm
from jaxllm import JaxllmError
from jaxllm.arrays import reduce_runs
from tests import pooling, tiny
from tests.fixtures import cases
from tests.helpers import assert_empty, reschedule

TEXTS = [*pooling.TEXTS, pooling.LONG]


def expected(name, key=None):
    with np.load(cases.FOLDER / "pooling.npz") as recorded:
        return recorded[f"{name} {key}" if key else name.split("/")[1]]


def vectors(llm, texts, **options):
    results = llm.embed(texts, truncate_prompt_tokens=-1, **options)
    return np.float32([result.outputs.embedding for result in results])


def scores(llm, pairs):
    results = llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=-1)
    return [result.outputs.score for result in results]


def start(folder, name, **options):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 200} | options
    return jaxllm.LLM(pooling.write_checkpoint(folder, name), **options)


@pytest.mark.slow_cases("*-xla", "bert-*", "mpnet-*", "roberta-*")
@pytest.mark.parametrize(
    "backend", ["auto", "xla", pytest.param("pallas-interpret", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", pooling.EMBEDDERS)
def test_the_engine_embeds_as_sentence_transformers_does(tmp_path, name, backend):
    llm = start(tmp_path, name, backend=backend)
    for key in ("query", "document", "plain"):
        together = vectors(llm, TEXTS, prompt_name=None if key == "plain" else key)
        np.testing.assert_allclose(together, expected(name, key), atol=2e-5, rtol=2e-5)
    if llm._engine.runner.model.backend.batch_invariant:
        alone = [vectors(llm, text)[0] for text in TEXTS]
        np.testing.assert_array_equal(alone, together)
        scheduler = reschedule(llm, blocks=11, budget=16 if name == "qwen3" else None)
        np.testing.assert_array_equal(vectors(llm, TEXTS[::-1] * 2), [*alone[::-1]] * 2)
        assert_empty(scheduler)
    assert bool(llm._engine.runner.state.cache.layers) == (name in ("qwen3", "llama"))


@pytest.mark.slow_cases("qwen3", "llama", "xlm-roberta", "bert")
@pytest.mark.parametrize("name", pooling.EMBEDDERS)
def test_embed_has_their_values_and_gradients(tmp_path, name):
    model, params, tokenizer = jaxllm.load(pooling.write_checkpoint(tmp_path, name))
    prompt = "A text: " if name == "xlm-roberta" else ""
    ids, lengths = tokenizer.batch([prompt + text for text in pooling.TEXTS[::4]])
    firsts = [len(tokenizer.encode(prompt)) - 1] * 2

    def similarity(params):
        both = jaxllm.embed(model, params, ids, lengths, first_lengths=firsts, remat=True)
        return both[0] @ both[1], both

    gradient, both = jax.grad(similarity, has_aux=True)(params)
    np.testing.assert_allclose(both, expected(name, "plain")[:5:4], atol=2e-5, rtol=2e-5)
    flat = np.float64(ravel_pytree(gradient)[0])
    assert flat @ flat == pytest.approx(expected(name, "gradient"), rel=2e-4)


@pytest.mark.slow_cases("*", but=["llama-reward", "bert-reranker"])
@pytest.mark.parametrize("name", pooling.CLASSIFIERS)
def test_the_engine_classifies_as_transformers_does(tmp_path, name):
    llm = start(tmp_path, name)
    inputs = pooling.TEXTS + [pooling.CHAT] * (name == "llama-reward")
    logits = expected(name, "logits")
    raw = [result.outputs.probs for result in llm.classify(inputs, use_activation=False)]
    np.testing.assert_allclose(raw, logits, atol=5e-5)
    is_exclusive = logits.shape[1] > 1 and name != "mpnet-classifier"
    results = [result.outputs for result in llm.classify(inputs)]
    probs = softmax(logits, axis=1) if is_exclusive else expit(logits)
    np.testing.assert_allclose([result.probs for result in results], probs, atol=2e-5)
    names = pooling.CLASSIFIERS[name]["id2label"]
    assert [result.label for result in results] == [names[i] for i in logits.argmax(axis=1)]
    if "reranker" in name:
        own = scores(llm, pooling.PAIRS + pooling.LONG_PAIRS)
        np.testing.assert_allclose(own, expected(name, "scores"), atol=1e-5)


@pytest.mark.slow_cases("llama-reward", "bert-reranker", "gpt2-*")
@pytest.mark.parametrize("name", pooling.CLASSIFIERS)
def test_embed_gives_a_classifiers_logits(tmp_path, name):
    model, params, tokenizer = jaxllm.load(pooling.write_checkpoint(tmp_path, name))
    if "reranker" in name:
        ids, lengths, firsts = tokenizer.batch_pairs(pooling.PAIRS)
        logits = jaxllm.embed(model, params, ids, lengths, first_lengths=firsts)
        np.testing.assert_allclose(expit(logits[:, 0]), expected(name, "scores")[:4], atol=1e-5)
    else:
        logits = jaxllm.embed(model, params, *tokenizer.batch(pooling.TEXTS))
        np.testing.assert_allclose(logits, expected(name, "logits")[:5], atol=5e-5)


@pytest.mark.slow_cases("bert", "llama-reward")
@pytest.mark.parametrize("name", ["roberta", "bert", "bert-reranker", "llama-reward"])
def test_a_saved_model_loads_as_it_was(tmp_path, name):
    model, params, _ = jaxllm.load(pooling.write_checkpoint(tmp_path / "first", name))
    for factor in (2, 3):  # the second save replaces the first
        trained = jax.tree.map(lambda x, factor=factor: np.asarray(x) * factor, params)
        jaxllm.save(model, trained, tmp_path / "second")
    again, loaded, _ = jaxllm.load(tmp_path / "second")
    assert again.config == model.config
    np.testing.assert_equal(jax.tree.map(np.asarray, loaded), trained)
    assert not list(tmp_path.glob("second/**/*.bak"))


@pytest.mark.slow
def test_an_adapter_changes_the_engines_vectors_as_it_does_embeds(tmp_path):
    model, params, tokenizer = jaxllm.load(pooling.write_checkpoint(tmp_path / "model", "bert"))
    adapter = jaxllm.new_adapter(model, jax.random.key(0), rank=4)
    adapter = {name: replace(lora, b=lora.b + 0.05) for name, lora in adapter.items()}
    jaxllm.save(model, adapter, tmp_path / "adapter")
    wanted = jaxllm.embed(model, params, *tokenizer.batch(pooling.TEXTS), adapter=adapter)
    llm = jaxllm.LLM(model, params, lora_modules={"own": tmp_path / "adapter"})
    np.testing.assert_allclose(vectors(llm, pooling.TEXTS, adapter="own"), wanted, atol=2e-5)
    np.testing.assert_allclose(vectors(llm, TEXTS), expected("bert", "plain"), atol=2e-5)
    assert abs(wanted - expected("bert", "plain")[:5]).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mpnet", "roberta", "qwen3"])
def test_two_devices_embed_as_one_does(tmp_path, name):
    llm = start(tmp_path, name, tensor_parallel_size=2)
    np.testing.assert_allclose(vectors(llm, TEXTS), expected(name, "plain"), atol=2e-5)
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    model, params, tokenizer = jaxllm.load(tmp_path, mesh=mesh)
    own = jaxllm.embed(model, params, *tokenizer.batch(pooling.TEXTS))
    np.testing.assert_allclose(own, expected(name, "plain")[:5], atol=2e-5)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda x: [*x, {"type": "a.Router"}], "'a.Router', which is not"),
        ("modules.json", lambda x: [x[0], x[1] | {"path": "../up"}], "which is no subfolder"),
        ("modules.json", lambda x: {}, "modules.json: Expected `array`"),
        ("1_Pooling/config.json", lambda x: {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", lambda x: x | {"activation_function": "os.system"}, "os.system"),
        ("2_Dense/config.json", lambda x: x | {"out_features": 7}, r"has shape \(40,"),
        ("2_Dense/model.safetensors", None, "never unpickles"),
        ("config_sentence_transformers.json", lambda x: {"default_prompt_name": "q"}, "'q'"),
    ],
)
def test_files_that_cannot_be_honoured_are_refused_by_name(tmp_path, file, change, message):
    path = pooling.write_checkpoint(tmp_path, "roberta") / file
    if change:
        path.write_text("\ufeff" + json.dumps(change(json.loads(path.read_text()))))
    else:
        path.unlink()
    with pytest.raises(JaxllmError, match=message):
        jaxllm.load(tmp_path)


def test_each_function_says_what_kind_of_model_it_needs(tmp_path, checkpoint, llm):
    model, params, _ = jaxllm.load(pooling.write_checkpoint(tmp_path, "bert"))
    for function in (jaxllm.generate, jaxllm.score):
        with pytest.raises(JaxllmError, match="generates text, and this is an embedding model"):
            function(model, params, [[5]], [1])
    with pytest.raises(JaxllmError, match="embed needs an embedding model"):
        jaxllm.embed(*jaxllm.load(checkpoint)[:2], [tiny.TOKENS], [1])
    with pytest.raises(JaxllmError, match="needs a reranker with one label"):
        llm.score("a", "b")
    with pytest.raises(JaxllmError, match="raise --max-num-batched-tokens from 64"):
        jaxllm.LLM(tmp_path, max_model_len=100, max_num_batched_tokens=64)


def test_a_runs_sum_has_the_same_bits_wherever_it_lies():
    x, counts = np.random.RandomState(0).randn(70, 3).astype(np.float32), np.arange(1, 71)
    add = jax.jit(lambda *inputs: reduce_runs(jax.numpy.add, *inputs))
    sums = add(x, counts - 1, counts)
    np.testing.assert_allclose(sums, x.astype(float).cumsum(axis=0), atol=1e-5)
    beside = np.concatenate([np.full((61, 3), np.nan, np.float32), x])
    np.testing.assert_array_equal(add(beside, counts + 60, counts), sums)


@pytest.mark.checkpoints
@pytest.mark.parametrize("name", pooling.REAL_EMBEDDERS)
def test_real_vectors_equal_those_of_sentence_transformers(name):
    llm = jaxllm.LLM(name)
    together = vectors(llm, pooling.REAL_TEXTS)
    print("largest error:", abs(together - expected(name)).max())
    np.testing.assert_allclose(together, expected(name), atol=1e-5)
    np.testing.assert_array_equal([vectors(llm, text)[0] for text in pooling.REAL_TEXTS], together)


@pytest.mark.checkpoints
def test_real_scores_equal_those_of_sentence_transformers():
    pairs = [(pooling.TEXTS[0], text) for text in pooling.REAL_TEXTS]
    own = scores(jaxllm.LLM(pooling.REAL_RERANKER), pairs)
    print("largest error:", abs(own - expected(pooling.REAL_RERANKER)).max())
    np.testing.assert_allclose(own, expected(pooling.REAL_RERANKER), atol=1e-4)
