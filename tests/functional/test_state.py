"""Going on from a kept state gives the bits that prefilling the whole sequence gives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxllm
from jaxllm import JaxllmError
from tests import families, tiny, vision
from tests.functional.rollouts import IDS, LENGTHS, VARIED
from tests.helpers import padded

SETTINGS = {"max_tokens": 12, "temperature": 1.0, "key": jax.random.key(0), "presence_penalty": 0}
SETTINGS |= {"repetition_penalty": 1.3, "stop_ids": np.arange(2, 300, 13)}
REPLY = np.array([tiny.TOKENS[100:133]] * 3), np.array([33, 0, 5])


def followed_by(state, ids, lengths):
    rows = zip(state.sequences.tolist(), state.sequence_lengths, ids.tolist(), lengths, strict=True)
    return padded([old[:held] + new[:count] for old, held, new, count in rows])


def assert_same(ours, expected):
    for name in ("tokens", "lengths", "logprobs", "sequence_lengths"):
        assert_array_equal(getattr(ours, name), getattr(expected, name))
    width = expected.sequence_lengths.max()
    assert_array_equal(ours.sequences[..., :width], expected.sequences[..., :width])


@pytest.mark.slow_cases("*", but=["lfm2"])
@pytest.mark.parametrize("name", [*VARIED, "t5"])
def test_a_search_goes_on_from_chosen_samples(tmp_path, name):
    """The first row passes the length at which some RoPEs change."""
    model, params, _ = jaxllm.load(families.write_checkpoint(tmp_path, name), dtype="bfloat16")
    out, state = jaxllm.generate(model, params, IDS, LENGTHS, n=2, keep=80, **SETTINGS)
    chosen = state[[0, 2, 0], [1, 0, 0]]
    assert_array_equal(chosen.sequences[1], out.sequences[2, 0])
    second, _ = jaxllm.generate(model, params, *REPLY, state=chosen, **SETTINGS)
    assert_same(second, jaxllm.generate(model, params, *followed_by(chosen, *REPLY), **SETTINGS))


@pytest.mark.slow
def test_turns_run_in_a_scan_and_under_vmap_and_the_room_can_grow(loaded):
    model, params = loaded
    settings = {"max_tokens": 5, "stop_ids": ()}
    first, start = jaxllm.generate(model, params, IDS, LENGTHS, keep=50, **settings)
    assert_array_equal(
        first.tokens, jaxllm.generate(model, params, IDS, LENGTHS, **settings).tokens
    )

    def turn(state, reply, **more):
        return jaxllm.generate(model, params, reply, [2, 2, 1], state=state, **settings, **more)[
            ::-1
        ]

    replies = np.reshape(tiny.TOKENS[:18], (3, 3, 2))
    end, outs = jax.jit(lambda state: jax.lax.scan(turn, state, replies))(start)
    scores = jaxllm.score(model, params, end.sequences, end.sequence_lengths)
    assert_allclose(outs.logprobs[2, 0], scores[0, 42:47], atol=1e-3)
    _, branches = jax.vmap(turn, (None, 0))(start, replies)
    assert_array_equal(branches.tokens[0], outs.tokens[0])

    # The first row is out of room now. If that is traced, it fails alone, and stays failed.
    with pytest.raises(JaxllmError, match="may reach 54 tokens, and has room for 50; raise keep"):
        turn(end, replies[0])
    failed, out = jax.jit(turn)(end, replies[0])
    grown, expected = turn(end, replies[0], keep=70)
    assert np.isnan(out.logprobs[0]).all()
    assert failed.sequence_lengths.tolist() == [-1, *grown.sequence_lengths[1:].tolist()]
    assert_allclose(out.logprobs[1:], expected.logprobs[1:], atol=1e-4)
    assert np.isnan(turn(failed, replies[0], keep=70)[1].logprobs[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_images_may_come_in_any_turn(tmp_path, name):
    """A picture's place in M-RoPE depends on the pictures before it."""
    model, params, tokenizer = jaxllm.load(vision.write_checkpoint(tmp_path, name))
    ids, lengths, images = tokenizer.batch_with_images(vision.CHATS[:1])
    settings, width = {"max_tokens": 3, "stop_ids": ()}, ids.shape[1]
    _, state = jaxllm.generate(
        model, params, ids, lengths, images=images, keep=2 * width + 20, **settings
    )
    _, state = jaxllm.generate(model, params, ids, lengths, images=images, state=state, **settings)
    out, _ = jaxllm.generate(model, params, [[7]], [1], state=state, **settings)

    gap = np.full((1, 3), -1)
    offsets = np.pad(images.rope_offsets, ((0, 0), (0, 3), (0, 0)), "edge")
    both = images._replace(
        rows=np.hstack([images.rows, gap, images.rows]),
        rope_offsets=np.hstack([offsets, offsets[:, -1:] + images.rope_offsets]),
        spans=np.hstack([images.spans, images.spans + width + 3]),
    )
    scores = jaxllm.score(model, params, out.sequences, out.sequence_lengths, images=both)
    assert_allclose(out.logprobs[0], scores[0, 2 * width + 7 : 2 * width + 10], atol=3e-4)


def test_wrong_arguments_are_named(checkpoint, cpu):
    _, state = jax.eval_shape(lambda: jaxllm.generate(*cpu, IDS, LENGTHS, keep=64))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)
    other = jaxllm.load(checkpoint, kv_cache_dtype="int8")[:2]
    for loaded, settings, message in [
        (cpu, {"keep": 30}, "may reach 37 tokens, and has room for 30"),
        (cpu, {"keep": 513}, "keep is 513; it must be from 21 to 512"),
        (cpu, {"keep": True}, "keep is 1; it must be from 21"),
        (cpu, {"keep": 50, "state": state}, "keep is 50; it must be from 64"),
        (cpu, {"state": state[:2]}, r"state has sequences of shape \(2,\), and lengths \(3,\)"),
        (cpu, {"state": (1, state)}, "state is a tuple"),
        (other, {"state": state}, "state is from another model, or from another type of cache"),
    ]:
        with pytest.raises(JaxllmError, match=message):
            jaxllm.generate(*loaded, IDS, LENGTHS, **settings)
