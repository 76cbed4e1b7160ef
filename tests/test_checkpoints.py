"""The real models against what transformers computed for them in float32."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest
from scipy.special import log_softmax

import jaxllm
from jaxllm import LLM, SamplingParams
from tests.engine.test_structured import assert_valid_outputs
from tests.fixtures import cases
from tests.functional.rollouts import distance
from tests.functional.test_on_policy import PROCESSED, from_engine
from tests.helpers import all_logits, assert_beams, beam_searches, load, serving

pytestmark = pytest.mark.checkpoints


@functools.lru_cache(1)
def exact_engine(name):
    return LLM(name, dtype="float32")


@pytest.mark.parametrize("name", cases.MODELS[:1])
def test_beams_equal_transformers_in_float32(name):
    chats, searches = beam_searches(cases.BEAM_CHATS)
    assert_beams(exact_engine(name).chat(chats, searches), cases.recorded(name)["beams"], searches)


@pytest.mark.parametrize("name", cases.MODELS[:1])
def test_200_sampled_outputs_with_a_real_vocabulary_all_validate(name):
    assert_valid_outputs(exact_engine(name), "Some JSON:")


@pytest.mark.parametrize("name", cases.MODELS)
def test_greedy_chats_equal_transformers_in_float32(name):
    expected = cases.recorded(name)
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    results = exact_engine(name).chat(cases.CHATS, params)
    assert [result.prompt_token_ids for result in results] == expected["prompts"]
    assert [result.outputs[0].token_ids for result in results] == expected["replies"]
    assert [result.outputs[0].text for result in results] == expected["reply_texts"]


@pytest.mark.parametrize("name", cases.MODELS)
def test_generate_and_score_equal_transformers_in_float32(name):
    exact_engine.cache_clear()
    expected = cases.recorded(name)
    model, params, tokenizer = jaxllm.load(name, dtype="float32")
    ids, lengths = tokenizer.batch(cases.CHATS)
    out = jaxllm.generate(model, params, ids, lengths, max_tokens=24, stop_ids=())
    assert out.tokens.tolist() == expected["replies"]
    assert tokenizer.decode(out.tokens, out.lengths) == expected["reply_texts"]

    scores = jaxllm.score(model, params, out.sequences[:4, :96], out.sequence_lengths[:4])
    replies = np.take_along_axis(np.asarray(scores), lengths[:4, None] + np.arange(24), axis=1)
    print(
        f"largest difference of generate and score: {np.abs(replies - out.logprobs[:4]).max():.1e}"
    )
    np.testing.assert_allclose(replies, out.logprobs[:4], atol=1e-3)
    prose = jaxllm.score(model, params, [expected["prose_ids"]], [601])[0, 1:]
    np.testing.assert_allclose(prose, expected["prose_logprobs"], atol=1e-3)


@pytest.mark.parametrize("name", cases.BASE_MODELS)
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_other_families_equal_transformers_in_generate(name, backend):
    model, params, tokenizer = jaxllm.load(name, backend=backend)
    ids, lengths = tokenizer.batch(cases.QUESTIONS)
    out = jaxllm.generate(model, params, ids, lengths, max_tokens=24, stop_ids=())
    assert out.tokens.tolist() == cases.recorded(name)["replies"]


@pytest.mark.parametrize("name", cases.BASE_MODELS)
def test_other_families_equal_transformers_over_http(name):
    with serving(name) as (_, url, _):
        client = openai.OpenAI(base_url=url, api_key="none")
        reply = client.completions.create(
            model=name, prompt=cases.QUESTIONS, temperature=0, max_tokens=24
        )
        body = {"prompt": cases.QUESTIONS[0], "max_tokens": 24}
        colour = client.completions.create(
            model=name,
            prompt="Question: What colour is grass? Answer: The grass is",
            temperature=0,
            extra_body={"structured_outputs": {"regex": " ?(purple|green)"}},
        )
        assert colour.choices[0].text.strip() == "green"
        answer = client.post(url.replace("/v1", "/generate"), body=body, cast_to=object)
    assert [choice.text for choice in reply.choices] == cases.recorded(name)["texts"]
    assert answer == {"answer": reply.choices[0].text}


@pytest.mark.parametrize("name", cases.MODELS[:1])
def test_the_interpreted_gpu_kernels_serve_the_same_replies(name):
    with serving(name, "--backend", "pallas-interpret", "--dtype", "float32") as (_, url, log):
        assert "triton: attention" in log
        assert replies_over_http(url, name) == cases.recorded(name)["reply_texts"]


@pytest.mark.parametrize("name", cases.MODELS[1:])
def test_two_devices_serve_the_same_replies(name, monkeypatch):
    exact_engine.cache_clear()
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    with serving(name, "--tensor-parallel-size", 2, "--dtype", "float32") as (_, url, log):
        assert "Devices: 2" in log
        assert replies_over_http(url, name) == cases.recorded(name)["reply_texts"]


def replies_over_http(url, name):
    create = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
    options = {"temperature": 0, "max_tokens": 24, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda chat: create(model=name, messages=chat, **options), cases.CHATS)
        return [reply.choices[0].message.content for reply in replies]


@pytest.mark.parametrize("name", cases.MODELS)
@pytest.mark.parametrize("backend", ["cpu", "xla", "pallas-interpret"])
def test_logprobs_stay_close_in_the_checkpoints_own_type(name, backend):
    expected = cases.recorded(name)
    ids = expected["prose_ids"]
    logits = all_logits(*load(name, backend, "bfloat16"), ids[:-1], "bfloat16")
    logprobs = log_softmax(logits, axis=-1)[np.arange(600), ids[1:]]
    error = np.abs(logprobs - expected["prose_logprobs"]).mean()
    print(f"mean absolute logprob error: {error:.4f}")
    assert error < 0.015


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_rollouts_have_the_on_policy_scores_bits(quantization):
    """Unlike `make test`, this has XLA's optimizations, which can change how it rounds."""
    exact_engine.cache_clear()
    model, params, tokenizer = jaxllm.load(cases.MODELS[0], quantization=quantization)
    adapter = jaxllm.new_adapter(model, jax.random.key(0), target_modules=["q_proj", "down_proj"])
    options = {"lora_modules": {"policy": adapter}, "max_num_batched_tokens": 16, **PROCESSED}
    llm, chats = LLM(model, params, **options), cases.CHATS[:2]
    settings = SamplingParams(n=2, max_tokens=8, temperature=0.9, seed=0, ignore_eos=True)
    how = {"prompts": tokenizer.batch(chats), "temperature": 0.9}

    @functools.partial(jax.jit, static_argnames="on_policy")
    @functools.partial(jax.grad, has_aux=True)
    def gradient(adapter, params, ids, lengths, on_policy=True):
        scores = jaxllm.score(
            model, params, ids, lengths, adapter=adapter, on_policy=on_policy, **how
        )
        return scores.sum(), scores

    for _ in range(2):
        llm.chat(chats, settings, adapter="policy")
        results = llm.chat(chats, settings, adapter="policy")
        assert all(result.num_cached_tokens for result in results)
        *rollout, logprobs = from_engine(results)
        slopes, scores = gradient(adapter, params, *rollout)
        np.testing.assert_array_equal(scores, logprobs)
        before, adapter = adapter, jax.tree.map(lambda x, g: x + 1e-3 * np.sign(g), adapter, slopes)
        llm.update_adapter("policy", adapter)
    plain, others = gradient(before, params, *rollout, on_policy=False)
    apart = distance(slopes, plain)
    print(f"plain scores differ by {np.abs(others - logprobs).max():.3f}, gradients by {apart:.2%}")
    assert apart < (1e-4 if quantization else 0.02)
