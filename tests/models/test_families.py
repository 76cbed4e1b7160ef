"""Every family against transformers, on a tiny checkpoint with random weights."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from safetensors.numpy import load_file
from scipy.special import log_softmax

import jaxllm
from jaxllm.batch import Batch
from jaxllm.cache.specs import Recurrent
from tests import families, tiny
from tests.fixtures import cases
from tests.helpers import ON_CARD, all_logits, assert_empty, chunk, load, padded, reschedule

# Between them, these take every path through the engine.
DISTINCT = ["phi3", "opt-350m", "qwen3_moe", "lfm2", "qwen3_5_text", "t5"]
GREEDY = jaxllm.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def expected_logits(name):
    with np.load(cases.FOLDER / "families.npz") as recorded:
        return recorded[name]


def every_family(quick, names=families.CONFIGS):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]


def every_backend():
    for name in families.CONFIGS:
        yield from ((name, backend) for backend in ("pallas" if ON_CARD else "cpu", "xla"))
        mark = pytest.mark.interpreted if name in ("bloom", "mixtral") else pytest.mark.slow
        yield pytest.param(name, "pallas-interpret", marks=mark)


@pytest.mark.slow_cases("*-xla", but=["gemma2-*", "qwen3_moe-*", "qwen3_5-*"])
@pytest.mark.parametrize(("name", "backend"), list(every_backend()))
def test_logits_equal_transformers(tmp_path, name, backend):
    """In chunks that end inside blocks, and far past every window and original RoPE range."""
    model, params = load(families.write_checkpoint(tmp_path, name), backend)
    assert model.backend.name == backend
    logits = all_logits(model, params, families.tokens(name), step=142 if "t5" in name else 90)
    np.testing.assert_allclose(logits[families.positions(name)], expected_logits(name), atol=2e-4)


@pytest.mark.slow_cases("*-opt-350m", "*-qwen3_moe", "*-lfm2", "*-phi3")
@pytest.mark.parametrize("name", every_family(DISTINCT))
@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_the_engine_generate_and_score_equal_transformers(tmp_path, name, backend):
    folder = families.write_checkpoint(tmp_path, name)
    model, params, _ = jaxllm.load(folder, dtype="float32", backend=backend)
    expected = families.recorded(name)["greedy"]
    budget = 131 if "t5" in name else 16
    llm = jaxllm.LLM(model, params, max_num_seqs=4, max_num_batched_tokens=budget, swap_space=0.01)
    assert [r.outputs[0].token_ids for r in llm.generate(families.PROMPTS, GREEDY)] == expected
    if "t5" not in name and not any(rope.short_length for rope in model.config.ropes):
        assert_right_after_a_prefix_hit(llm, name)
    if model.backend.name == "cpu":
        assert_same_bits_under_load(llm)

    out = jaxllm.generate(model, params, *padded(families.PROMPTS), max_tokens=24, stop_ids=(), n=2)
    assert out.tokens.tolist() == [[row, row] for row in expected]

    tokens, places = np.array(families.tokens(name)), np.array(families.positions(name)[:-1])
    scores = jaxllm.score(model, params, tokens[None], [len(tokens)])[0]
    logprobs = log_softmax(expected_logits(name), axis=1)[range(len(places)), tokens[places + 1]]
    np.testing.assert_allclose(scores[places + 1], logprobs, atol=3e-4)


@pytest.mark.slow_cases(
    "*", but=["llama", "gemma2", "gemma4_text", "mixtral", "lfm2", "qwen3_5_text"]
)
@pytest.mark.parametrize("name", [name for name in families.CONFIGS if "t5" not in name])
def test_unread_tokens_change_neither_the_others_nor_the_cache(tmp_path, name):
    model, params = load(families.write_checkpoint(tmp_path, name))
    chunks = [chunk(tiny.TOKENS[:n], 0, blocks) for n, blocks in [(30, [1, 2]), (1, [3]), (9, [4])]]
    batch = Batch.from_chunks(chunks, block_size=16, tokens=48, seqs=4, max_blocks=2)
    forward = jax.jit(lambda batch: model.apply({"params": params}, batch, model.new_cache(5)))
    whole, expected = forward(batch)
    part, cache = forward(replace(batch, unread=np.int32([29, 0, 5, 0])))
    read = np.r_[29:31, 36:40]
    np.testing.assert_array_equal(part[read], whole[read])
    jax.tree.map(np.testing.assert_array_equal, cache, expected)
    skips = not isinstance(model.cache_specs()[-1], Recurrent)
    assert np.array_equal(part[:29], whole[:29]) != skips


def assert_right_after_a_prefix_hit(llm, name):
    settings = jaxllm.SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    llm.generate(tiny.TOKENS[:250], settings)
    (result,) = llm.generate(tiny.TOKENS[:257], settings)
    assert result.num_cached_tokens == 240
    expected = log_softmax(expected_logits(name)[tiny.POSITIONS.index(256)])
    for token, entry in result.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(expected[token], abs=3e-4)


def assert_same_bits_under_load(llm):
    """Through prefix hits, forks, preemption and swapping."""
    settings = [{"n": 3, "logprobs": 1}, {"use_beam_search": True, "n": 3}, {"temperature": 0}]
    work = [
        (tiny.TOKENS[:length], jaxllm.SamplingParams(seed=1, max_tokens=20, ignore_eos=True, **own))
        for length in (53, 60, 131, 2)
        for own in settings
    ]
    reschedule(llm, caching=False)
    alone = [llm.generate(*request)[0].outputs for request in work]
    small = None if llm._engine.requests.marker is not None else 7
    sizes = llm._engine.runner.sizes
    for options in ({}, {"swap": 40, "budget": small}):
        # The pool holds the longest sequence and no more, which with a window is fewer blocks.
        budget = options.get("budget") or sizes.max_num_batched_tokens
        least = replace(sizes.pools, token_budget=budget).one_sequence(131 + 20)[0]
        blocks = -(-least // sizes.layout.groups_by_pool[0])
        scheduler = reschedule(llm, blocks=blocks, **options)
        assert [result.outputs for result in llm.generate(*zip(*work, strict=True))] == alone
        assert scheduler.num_swap_outs if "swap" in options else scheduler.num_preemptions
        assert_empty(scheduler)


@pytest.mark.parametrize("name", families.CONFIGS)
def test_saving_gives_back_the_checkpoints_tensors(tmp_path, name):
    folder = families.write_checkpoint(tmp_path / "first", name)
    jaxllm.save(*jaxllm.load(folder, backend="xla")[:2], tmp_path / "second")
    first, second = (load_file(tmp_path / f / "model.safetensors") for f in ("first", "second"))
    if "text_config" in families.CONFIGS[name]:  # of which the text model is kept
        first = {
            re.sub(r"(model\.)?language_model\.(model\.)?(?!lm_head)", "model.", key).removeprefix(
                "language_model."
            ): tensor
            for key, tensor in first.items()
            if "language" in key or "lm_head" in key
        }
    np.testing.assert_equal(second, first)
    jaxllm.load(tmp_path / "second", backend="xla")


@pytest.mark.slow_cases("*", but=["lfm2"])
@pytest.mark.parametrize("name", families.DIFFERENTIATED)
def test_gradients_equal_those_of_torch(tmp_path, name):
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name))
    ids = np.array([families.tokens(name)])
    gradient = jax.grad(lambda p: jaxllm.score(model, p, ids, [300], remat=True).sum())(params)
    g, p = (np.float64(ravel_pytree(tree)[0]) for tree in (gradient, params))
    np.testing.assert_allclose([g @ g, g @ p], families.recorded(name)["gradient"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "name"), [("kimi_k25", "kimi_k2"), ("mistral3", "mistral")])
def test_a_multimodal_checkpoint_gives_the_logits_of_its_text_model(tmp_path, wrapper, name):
    tensors = families.weights(families.recorded(name)["shapes"])
    tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
    tensors["vision_tower.patch.weight"] = np.ones(3, np.float32)
    config = {"model_type": wrapper, "text_config": families.CONFIGS[name]}
    model, params = load(tiny.write_checkpoint(tmp_path, config, tensors))
    logits = all_logits(model, params, tiny.TOKENS)[tiny.POSITIONS]
    np.testing.assert_allclose(logits, expected_logits(name), atol=1e-3)
