"""`score(on_policy=True)` has the bits that sampling had, and the plain path's gradient."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import jaxllm
from jaxllm import JaxllmError, SamplingParams
from tests import families, tiny, vision
from tests.functional.rollouts import (
    IDS,
    LENGTHS,
    PROMPTS,
    VARIED,
    distance,
    new_part,
    random_adapter,
    sample,
)
from tests.helpers import all_logits, padded

DIFFERENTIATED = ["gemma4_text", "deepseek_v3", "gpt_oss", "qwen3_5_text", "nemotron_h", "t5"]
PROCESSED = {"logprobs_mode": "processed_logprobs"}
TYPES = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    **{name: {"dtype": "bfloat16", "quantization": name} for name in ("int8", "int4", "fp8")},
    **{
        f"{name} cache": {"dtype": "bfloat16", "kv_cache_dtype": name}
        for name in ("float32", "int8", "fp8_e4m3", "fp8_e5m2")
    },
}


def from_engine(results):
    """The samples' ids, lengths and logprobs, as [prompts, n, ...]."""
    outputs = [output for result in results for output in result.outputs]
    ids, lengths = padded([output.token_ids for output in outputs])
    logprobs = np.zeros(ids.shape, np.float32)
    for row, output in zip(logprobs, outputs, strict=True):
        row[: len(output.token_ids)] = output.token_logprobs
        if output.logprobs:
            pairs = zip(output.logprobs, output.token_ids, strict=True)
            assert [entry[token].logprob for entry, token in pairs] == output.token_logprobs
    return [x.reshape(len(results), -1, *x.shape[1:]) for x in (ids, lengths, logprobs)]


@pytest.mark.slow_cases("*", but=["int4"])
@pytest.mark.parametrize("types", TYPES)
def test_the_engines_rollouts_have_the_scores_bits(checkpoint, types):
    """Under load, after a prefix hit and after an update, beside an adapter of a higher rank."""
    model, params, _ = jaxllm.load(checkpoint, **TYPES[types])
    modules = {"other": random_adapter(model, 0, rank=19), "policy": random_adapter(model, 1)}
    options = {"max_num_seqs": 7, "max_num_batched_tokens": 16, "num_blocks": 14, "block_size": 8}
    llm = jaxllm.LLM(model, params, lora_modules=modules, **options, **PROCESSED)
    settings = SamplingParams(temperature=0.7, n=3, max_tokens=20, seed=0, ignore_eos=True)
    names = ["policy"] * 3 + [None, "other", None]
    each = [replace(settings, logprobs=2), *[settings] * 5]  # so steps take both kinds of head

    def roll_out(adapter):
        results = llm.generate(PROMPTS * 2, each, adapter=names)[:3]
        ids, lengths, logprobs = from_engine(results)
        given = {"prompts": (IDS, LENGTHS), "adapter": adapter, "temperature": 0.7}
        assert_array_equal(
            jaxllm.score(model, params, ids, lengths, on_policy=True, **given), logprobs
        )
        return llm.generate(PROMPTS[0], settings, adapter="policy")

    first = roll_out(modules["policy"])
    (hit,) = llm.generate(PROMPTS[0], settings, adapter="policy")
    assert (hit.num_cached_tokens, hit.outputs) == (16, first[0].outputs)
    assert llm._engine.scheduler.num_preemptions
    llm.update_adapter("policy", new := random_adapter(model, 2))
    assert roll_out(new)[0].outputs != hit.outputs


@pytest.mark.slow_cases("*", but=["bfloat16"])
@pytest.mark.parametrize("types", TYPES)
def test_generates_rollouts_have_the_scores_bits_with_the_plain_gradient(checkpoint, types):
    model, params, _ = jaxllm.load(checkpoint, **TYPES[types])
    adapter = random_adapter(model, 1, target_modules=".*")
    out = sample(model, params, adapter=adapter, **PROCESSED)
    assert len(set(out.lengths.ravel().tolist())) > 2
    is_plain = "quantization" not in TYPES[types]
    weights = np.random.default_rng(0).standard_normal(out.tokens.shape)

    def gradient(**how):
        def loss(adapter, params):
            given = {"prompts": (IDS, LENGTHS), "adapter": adapter, "temperature": 0.7}
            scores = jaxllm.score(model, params, out.tokens, out.lengths, **given, **how)
            return (weights * scores).sum(), scores

        return jax.jit(jax.grad(loss, (0, 1) if is_plain else 0, has_aux=True))(adapter, params)

    (ours, scores), (plain, _) = gradient(on_policy=True), gradient()
    assert_array_equal(scores, out.logprobs)
    # Where the kernels' own activations serve the backward pass, the cache has rounded them.
    assert distance(ours, plain) < (
        0.02 if types in ("bfloat16", "float16", "float32 cache") else 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*families.CONFIGS])
def test_every_family_in_every_layout(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="float32")
    adapter = random_adapter(model, 1)
    out = sample(model, params, adapter=adapter)

    def both(*rows, **layout):
        def loss(params, adapter, on_policy):
            how = {"adapter": adapter, "on_policy": on_policy} | layout
            scores = jaxllm.score(model, params, *rows, **how)
            return (scores * np.cos(np.arange(scores.shape[-1]))).sum(), scores

        if name not in DIFFERENTIATED:
            return loss(params, adapter, on_policy=True)[1]
        gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
        (ours, scores), (plain, close) = (gradient(params, adapter, own) for own in (True, False))
        assert distance(ours, plain) < 1e-4
        assert_allclose(close, scores, atol=3e-4)
        return scores

    if "t5" in name:
        assert_array_equal(new_part(both(out.sequences, out.sequence_lengths), out), out.logprobs)
        return
    assert_array_equal(both(out.tokens, out.lengths, prompts=(IDS, LENGTHS)), out.logprobs)
    sequences, counts = np.array(out.sequences[:, 0]), np.array(out.sequence_lengths[:, 0])
    is_real = np.arange(sequences.shape[1]) < counts[:, None]
    rows = sequences[is_real][None], [counts.sum()]
    packed = both(*rows, segment_ids=np.arange(3).repeat(counts)[None])
    unpacked = np.zeros((3, 1, sequences.shape[1]), np.float32)
    unpacked[:, 0][is_real] = packed[0]
    first = jax.tree.map(lambda x: x[:, :1], out)
    assert_array_equal(new_part(unpacked, first), first.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*VARIED, "t5"])
def test_the_engine_has_those_bits_in_other_families(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="bfloat16")
    adapter = random_adapter(model, 1)
    modules = {"other": random_adapter(model, 0, rank=11), "policy": adapter}
    llm = jaxllm.LLM(model, params, lora_modules=modules, max_num_seqs=4, max_num_batched_tokens=32)
    settings = SamplingParams(max_tokens=20, logprobs=0, seed=0, ignore_eos=True)
    results = llm.generate(PROMPTS, settings, adapter="policy")
    ids, lengths = padded([own.prompt_token_ids + own.outputs[0].token_ids for own in results])
    scores = jaxllm.score(model, params, ids, lengths, adapter=adapter, on_policy=True)
    for row, length, logprobs in zip(scores, lengths, from_engine(results)[2], strict=True):
        assert_array_equal(row[length - 20 : length], logprobs[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", vision.MODELS)
def test_with_images(tmp_path, name):
    model, params, tokenizer = jaxllm.load(vision.write_checkpoint(tmp_path, name))
    ids, lengths, images = tokenizer.batch_with_images(vision.CHATS)
    settings = {"max_tokens": 6, "n": 2, "temperature": 1, "key": jax.random.key(0)}
    out = jaxllm.generate(model, params, ids, lengths, images=images, **settings)

    def gradient(on_policy):
        def loss(params):
            how = {"prompts": (ids, lengths), "images": images, "on_policy": on_policy}
            scores = jaxllm.score(model, params, out.tokens, out.lengths, **how)
            return scores.sum(), scores

        return jax.jit(jax.grad(loss, has_aux=True))(params)

    (ours, scores), (plain, close) = gradient(True), gradient(False)
    assert_array_equal(scores, out.logprobs)
    assert_allclose(close, scores, atol=3e-4)
    assert distance(ours["vision"], plain["vision"]) < 1e-3
    rows = out.sequences, out.sequence_lengths
    whole = jaxllm.score(model, params, *rows, images=images, on_policy=True)
    assert_array_equal(new_part(whole, out), out.logprobs)


@pytest.mark.slow
def test_with_remat_steering_and_a_row_that_is_invalid(cpu):
    model, params = cpu
    steer = {"steer": lambda layer, x, position: x + 0.5 * (position % 2)}
    out = sample(model, params, **steer)

    def loss(params, ids, **how):
        scores = jaxllm.score(
            model, params, ids, out.lengths, prompts=(IDS, LENGTHS), **steer, **how
        )
        return scores[1:].sum(), scores

    ids = out.tokens.at[0, 1, 0].set(-100)
    ours, scores = jax.jit(jax.grad(lambda *x: loss(*x, on_policy=True, remat=True), has_aux=True))(
        params, ids
    )
    assert np.isnan(scores[0, 1, 0])
    assert_array_equal(np.delete(scores, 1, axis=1), np.delete(out.logprobs, 1, axis=1))
    assert distance(ours, jax.grad(lambda own: loss(own, out.tokens)[0])(params)) < 1e-4


def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(checkpoint, cpu):
    model, params = cpu
    settings = {"temperature": 0.6, "top_k": 40, "top_p": 0.8, "presence_penalty": 0.5}

    def expected(tokens):
        logits = all_logits(model, params, PROMPTS[0] + tokens)[20:-1].astype(float)
        for step, row in enumerate(logits):
            row[list(set(tokens[:step]))] -= 0.5
            row /= 0.6
            order = np.argsort(-row)
            shares = np.exp(log_softmax(row[order[:40]]))
            row[order[np.searchsorted(shares.cumsum(), 0.8) + 1 :]] = -np.inf
        return log_softmax(logits, axis=1)[np.arange(len(tokens)), tokens]

    out = sample(model, params, n=None, stop_ids=(), **settings, **PROCESSED)
    assert_allclose(out.logprobs[0], expected(out.tokens[0].tolist()), atol=1e-4)
    llm = jaxllm.LLM(checkpoint, max_num_seqs=2, max_num_batched_tokens=32, **PROCESSED)
    own = SamplingParams(max_tokens=20, logprobs=0, prompt_logprobs=0, ignore_eos=True, **settings)
    (result,) = llm.generate(PROMPTS[0], own)
    ids, _, logprobs = from_engine([result])
    assert_allclose(logprobs[0, 0], expected(ids[0, 0].tolist()), atol=1e-4)
    raw = log_softmax(all_logits(model, params, PROMPTS[0]), axis=1)[0, PROMPTS[0][1]]
    assert result.prompt_logprobs[1][PROMPTS[0][1]].logprob == pytest.approx(raw, abs=1e-4)


def test_an_update_compiles_nothing_and_no_request_sees_two_versions(cpu, compilations):
    model, params = cpu
    versions = [random_adapter(model, seed, target_modules=".*") for seed in range(2)]
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_loras": 1}
    llm = jaxllm.LLM(model, params, lora_modules={"a": versions[0]}, **options)
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)

    def complete(name="a"):
        return llm.generate(tiny.TOKENS[:40], greedy, adapter=name)[0]

    before, expected = len(compilations), []
    for version in versions:
        llm.update_adapter("a", version)
        result = complete()
        assert (result.num_cached_tokens, complete().num_cached_tokens) == (0, 32)
        expected.append(result.outputs)
    assert expected[0] != expected[1]
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(complete) for _ in range(30)]
        while not calls[-1].done():
            versions.reverse()
            llm.update_adapter("a", versions[0])
    assert all(call.result().outputs in expected for call in calls)
    llm.update_adapter("a", versions[0])
    llm.update_adapter("b", versions[0])
    for lora in versions[0].values():
        lora.b[:] = np.nan  # the engine has a copy
    llm.update_adapter("a", versions[1])
    assert [complete("b").outputs, complete().outputs] in (expected, expected[::-1])
    assert len(compilations) == before

    for name, adapter, message in [
        ("c", versions[1], "places for adapters are taken"),
        ("a", versions[0], "NaN or infinite"),
        ("a", random_adapter(model, 0, rank=17), "rank 17, and there is room for 16"),
        ("a", params, "adapter is a dict with no Lora"),
        (None, versions[1], "name is None"),
    ]:
        with pytest.raises(JaxllmError, match=message):
            llm.update_adapter(name, adapter)
    assert complete().outputs in expected


def test_what_cannot_be_on_policy_is_refused(tmp_path, checkpoint, cpu, llm):
    with pytest.raises(JaxllmError, match="on_policy needs batch invariance, which xla"):
        jaxllm.score(*jaxllm.load(checkpoint, backend="xla")[:2], IDS, LENGTHS, on_policy=True)
    phi = jaxllm.load(families.write_checkpoint(tmp_path, "phi3"))[:2]
    with pytest.raises(JaxllmError, match="on_policy is for up to 60 positions"):
        jaxllm.score(*phi, [tiny.TOKENS[:61]], [61], on_policy=True)
    with pytest.raises(JaxllmError, match="not in lora_modules"):
        llm.update_adapter("new", random_adapter(cpu[0], 0))
    with pytest.raises(JaxllmError, match="kv_cache_dtype is 'int4'"):
        jaxllm.load(checkpoint, kv_cache_dtype="int4")
    with pytest.raises(JaxllmError, match="logprobs_mode is 'raw'"):
        sample(*cpu, logprobs_mode="raw")
    for settings, message in [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": [1, 1]}, r"temperature has shape \(2,\)"),
        ({"prompts": IDS}, "prompts must be a pair"),
        ({"prompts": (IDS[:2], LENGTHS[:2])}, r"ids has shape \(3, 21\), and prompts"),
        ({"prompts": (IDS, LENGTHS + 1)}, r"in prompts, lengths\[0\] is 22"),
        ({"prompts": (IDS, LENGTHS), "segment_ids": IDS}, "segment_ids and prompts cannot"),
        ({"on_policy": True, "probes": "*"}, "probes and on_policy cannot"),
    ]:
        with pytest.raises(JaxllmError, match=message):
            jaxllm.score(*cpu, IDS, LENGTHS, **settings)
