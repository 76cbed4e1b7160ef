"""Every vision-language family against transformers, on a tiny checkpoint with random weights."""

import json

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxllm
from jaxllm import JaxllmError, SamplingParams
from tests import tiny, vision
from tests.fixtures import cases
from tests.helpers import assert_empty, reschedule

GREEDY = SamplingParams(temperature=0, max_tokens=vision.NEW_TOKENS, ignore_eos=True, logprobs=0)


def recorded(name, key):
    return [reply[key] for reply in vision.recorded(name)["replies"]]


def logprobs_of(result):
    (output,) = result.outputs
    pairs = zip(output.logprobs, output.token_ids, strict=True)
    return [entry[token].logprob for entry, token in pairs]


def assert_right(results, name):
    assert [result.prompt_token_ids for result in results] == recorded(name, "prompt")
    assert [result.outputs[0].token_ids for result in results] == recorded(name, "tokens")
    own = list(map(logprobs_of, results))
    np.testing.assert_allclose(own, recorded(name, "logprobs"), atol=3e-4)


@pytest.mark.parametrize("name", vision.MODELS)
def test_prompts_equal_those_of_transformers(tmp_path, name):
    tokenizer = jaxllm.load(vision.write_checkpoint(tmp_path, name), backend="xla")[2]
    ids, lengths, _ = tokenizer.batch_with_images(vision.CHATS)
    prompts = [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]
    assert prompts == recorded(name, "prompt")
    chats = [[vision.user(vision.picture(*size))] for size in vision.SIZES]
    assert tokenizer.batch_with_images(chats)[1].tolist() == vision.recorded(name)["lengths"]
    with pytest.raises(JaxllmError, match="use batch_with_images"):
        tokenizer.batch(vision.CHATS)


@pytest.mark.slow_cases("*", but=["qwen3_vl-auto"])
@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("name", vision.MODELS)
def test_the_engine_equals_transformers(tmp_path, name, backend):
    """Chunks end inside pictures, unless a picture's tokens see each other."""
    budget = 75 if name in ("gemma3", "gemma4") else 13
    options = {"max_num_seqs": 4, "max_num_batched_tokens": budget, "swap_space": 0.01}
    llm = jaxllm.LLM(vision.write_checkpoint(tmp_path, name), backend=backend, **options)
    first = llm.chat(vision.CHATS, GREEDY)
    assert_right(first, name)
    again = llm.chat(vision.CHATS, GREEDY)
    assert_right(again, name)
    assert again[1].num_cached_tokens > len(again[1].prompt_token_ids) - 32
    if not llm._engine.runner.model.backend.batch_invariant:
        return

    settings = [{"n": 3}, {"use_beam_search": True, "n": 2}]
    work = [
        (chat, SamplingParams(seed=1, max_tokens=30, ignore_eos=True, **own))
        for chat in vision.CHATS
        for own in settings
    ]
    reschedule(llm, caching=False)
    alone = [llm.chat(*request)[0].outputs for request in work]
    sizes = llm._engine.runner.sizes
    least = sizes.pools.one_sequence(len(first[1].prompt_token_ids) + 30)[0]
    for swap in (0, 40):
        blocks = -(-least // sizes.layout.groups_by_pool[0])
        scheduler = reschedule(llm, blocks=blocks, swap=swap, caching=bool(swap), patches=1)
        assert [result.outputs for result in llm.chat(*zip(*work, strict=True))] == alone
        assert scheduler.num_preemptions
        assert_empty(scheduler)


@pytest.mark.slow
@pytest.mark.parametrize("name", vision.MODELS)
def test_the_interpreted_gpu_kernels_equal_transformers(tmp_path, name):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 80, "backend": "pallas-interpret"}
    llm = jaxllm.LLM(vision.write_checkpoint(tmp_path, name), **options)
    assert_right(llm.chat(vision.CHATS, GREEDY), name)


@pytest.mark.slow_cases("*", but=["gemma4"])
@pytest.mark.parametrize("name", vision.MODELS)
def test_generate_and_score_equal_transformers(tmp_path, name):
    model, params, tokenizer = jaxllm.load(vision.write_checkpoint(tmp_path, name))
    ids, lengths, images = tokenizer.batch_with_images(vision.CHATS)
    settings = {"max_tokens": vision.NEW_TOKENS, "stop_ids": (), "n": 2}

    @jax.jit
    def run(params, ids, lengths, images):
        out = jaxllm.generate(model, params, ids, lengths, images=images, **settings)
        return out, jaxllm.score(model, params, out.sequences, out.sequence_lengths, images=images)

    out, scores = jax.tree.map(np.asarray, run(params, ids, lengths, images))
    assert out.tokens.tolist() == [[row, row] for row in recorded(name, "tokens")]
    scored = [row[1, n : n + vision.NEW_TOKENS] for row, n in zip(scores, lengths, strict=True)]
    for own in (out.logprobs[:, 0], scored):
        np.testing.assert_allclose(own, recorded(name, "logprobs"), atol=3e-4)


@pytest.mark.slow_cases("*", but=["mistral3"])
@pytest.mark.parametrize("name", vision.MODELS)
def test_the_towers_gradient_equals_that_of_torch(tmp_path, name):
    model, params, tokenizer = jaxllm.load(vision.write_checkpoint(tmp_path, name))
    ids, lengths, images = tokenizer.batch_with_images(vision.CHATS[1:2])

    def last(tower):
        own = params | {"vision": tower}
        return jaxllm.score(model, own, ids, lengths, images=images, remat=True)[0, -1]

    flat = np.float64(ravel_pytree(jax.grad(last)(params["vision"]))[0])
    assert flat @ flat == pytest.approx(vision.recorded(name)["gradient"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_two_devices_see_what_one_does(tmp_path, name):
    folder = vision.write_checkpoint(tmp_path, name)
    assert_right(jaxllm.LLM(folder, tensor_parallel_size=2).chat(vision.CHATS, GREEDY), name)
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    model, params, tokenizer = jaxllm.load(folder, mesh=mesh)
    ids, lengths, images = tokenizer.batch_with_images(vision.CHATS)
    out = jaxllm.generate(model, params, ids, lengths, images=images, max_tokens=12, stop_ids=())
    assert out.tokens.tolist() == recorded(name, "tokens")
    ids, lengths, images = tokenizer.batch_with_images(vision.CHATS[1:2])

    def last(params):
        return jaxllm.score(model, params, ids, lengths, images=images)[:, -1].sum()

    with jax.set_mesh(mesh):
        gradient = jax.grad(last)(params)
    total = sum(np.square(np.float64(x)).sum() for x in jax.tree.leaves(gradient["vision"]))
    assert total == pytest.approx(vision.recorded(name)["gradient"], rel=1e-3)


@pytest.mark.slow
def test_a_draft_changes_no_token(tmp_path):
    folder = vision.write_checkpoint(tmp_path, "qwen3_vl")
    llm = jaxllm.LLM(folder, max_num_seqs=4, speculative_config={"model": str(folder)})
    assert_right([llm.chat(chat, GREEDY)[0] for chat in vision.CHATS], "qwen3_vl")
    assert llm._engine.scheduler.speculation.num_accepted


@pytest.mark.slow_cases("*", but=["idefics3"])
@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4-small", "mistral3"])
def test_a_saved_model_loads_as_it_was(tmp_path, name):
    model, params, _ = jaxllm.load(vision.write_checkpoint(tmp_path, name), backend="xla")
    jaxllm.save(model, params, tmp_path)
    again, loaded, _ = jaxllm.load(tmp_path, backend="xla")
    assert again.config == model.config
    np.testing.assert_equal(*(jax.tree.map(np.asarray, tree) for tree in (loaded, params)))


def test_a_tower_that_cannot_be_served_leaves_the_text_model(tmp_path, caplog):
    folder = vision.write_checkpoint(tmp_path, "gemma3")
    assert "vision" not in jaxllm.load(folder, language_model_only=True)[1]
    with pytest.raises(JaxllmError, match="'max_pixel'; this model's settings are do_resize"):
        jaxllm.load(folder, mm_processor_kwargs={"max_pixel": 5})
    with pytest.raises(JaxllmError, match="reads an image's 49 tokens in one step"):
        jaxllm.LLM(folder, max_num_batched_tokens=48)
    assert not caplog.records
    tiny.write_json(folder / "preprocessor_config.json", {"do_pan_and_scan": True})
    assert "vision" not in jaxllm.load(folder)[1]
    assert "Only text is served" in caplog.text
    assert "do_pan_and_scan" in caplog.text


@pytest.mark.checkpoints
@pytest.mark.parametrize("index", range(len(vision.QUESTIONS)), ids="photos-{}".format)
def test_smolvlm_equals_transformers(index):
    names, question, changes = vision.QUESTIONS[index]
    file = cases.FOLDER / f"{vision.REAL.split('/')[1]}.json"
    expected = json.loads(file.read_text())["replies"][index]
    llm = jaxllm.LLM(vision.REAL, dtype="float32", mm_processor_kwargs=changes, max_num_seqs=1)
    photos = [cases.FOLDER / "photos" / name for name in names]
    settings = SamplingParams(temperature=0, max_tokens=32, logprobs=0)
    (result,) = llm.chat([vision.user(*photos, question)], settings)
    assert result.prompt_token_ids == expected["prompt"]
    assert result.outputs[0].token_ids == expected["tokens"]
    print("largest error:", abs(np.subtract(logprobs_of(result), expected["logprobs"])).max())
    np.testing.assert_allclose(logprobs_of(result), expected["logprobs"], atol=2e-3)
