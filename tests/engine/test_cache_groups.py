"""What is particular to each kind of cache group, in the engine."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.specs import SharedWith
from jaxllm.models import Decoder, Layer, Linear, Norm
from jaxllm.models.families import build_model
from jaxllm.ops.planning import Pass
from jaxllm.ops.select import select_backend
from jaxllm.runner.inputs import cut_chunks, forward_inputs
from jaxllm.runner.programs import Programs
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Chunk
from tests import families, tiny
from tests.helpers import all_logits, padded, reschedule, sizes_of
from tests.scheduler.helpers import FULL, RECURRENT


def greedy(max_tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **settings)


@pytest.mark.slow_cases("False")
@pytest.mark.parametrize("caching", [False, True])
def test_blocks_behind_every_layers_window_are_freed(tmp_path, caching):
    folder = families.write_checkpoint(tmp_path, "mistral")
    llm = LLM(folder, max_num_seqs=4, max_num_batched_tokens=16)
    prompts = [tiny.TOKENS[start : start + 20] for start in range(4)]
    alone = [llm.generate(prompt, greedy(280))[0].outputs for prompt in prompts]
    scheduler = reschedule(llm, blocks=20, caching=caching)  # and each reaches 19
    assert [result.outputs for result in llm.generate(prompts, greedy(280))] == alone
    assert scheduler.num_preemptions == 0

    tokens = prompts[3] + alone[3][0].token_ids
    (again,) = llm.generate(tokens[:290], greedy(10))
    assert again.outputs[0].token_ids == tokens[290:]
    assert again.num_cached_tokens == 288 * caching, "though its first blocks are long gone"


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_groups_that_share_an_array_update_it_in_place(backend):
    config = families.CONFIGS["gemma2"] | {"num_hidden_layers": 4}
    model = build_model(config, select_backend(backend))
    params = jax.eval_shape(partial(jaxllm.prepare, model), model.param_shapes())
    programs = Programs(
        model, params, sizes_of(model.cache_layout(16, "float32"), 4000, 256, 4, 16)
    )
    first, second = programs.state.cache.layers
    temporaries = programs.forward(16).lower().compile().memory_analysis().temp_size_in_bytes
    assert temporaries < (first.size + second.size) * 4 / 10


class Borrower(Layer):
    """It attends over the first layer's keys and values."""

    @nn.compact
    def __call__(self, x, state, step):
        c, y = self.config, Norm(self.config, name="input_layernorm")(x, step)
        q = Linear(c.hidden_size, c.qkv_sizes["q_proj"], name="q_proj")(y, step)
        q = q.reshape(len(x), -1, c.head_size)
        q, _ = step.backend.apply_rope(q, q, *step.angles, step.live)
        y, state = step.context.attend(q, None, None, state, self.kind.attention)
        y = Linear(c.qkv_sizes["q_proj"], c.hidden_size, name="o_proj")(y.reshape(len(x), -1), step)
        x = step.add(x, y)
        y = self.feed_forward()(Norm(c, name="post_attention_layernorm")(x, step), step)
        return step.add(x, y), state

    @nn.nowrap
    def keeps(self):
        return SharedWith(0)


class Borrowing(Decoder):
    @nn.nowrap
    def layers(self):
        return [super().layers()[0], Borrower(self.config, self.config.kind(1), parent=None)]


def test_a_layer_can_read_anothers_cache(tmp_path):
    """It equals a Llama whose first layer adds nothing, and whose second makes the same keys."""
    llama, params, _ = jaxllm.load(tiny.write_checkpoint(tmp_path), dtype="float32")
    first, second = params["layers_0"], params["layers_1"]
    for silent in (first["self_attn"]["o_proj"], first["mlp"]["down_proj"]):
        silent["weight"] *= 0
    second["input_layernorm"] = first["input_layernorm"]
    second["self_attn"] |= {name: first["self_attn"][name] for name in ("k_proj", "v_proj")}
    ids, lengths = padded([tiny.TOKENS[:40]])
    expected = jaxllm.score(llama, params, ids, lengths)

    attention = second.pop("self_attn")
    second |= {name: attention[name] for name in ("q_proj", "o_proj")}
    model = Borrowing(llama.config, llama.backend, folder=llama.folder)
    assert len(model.new_cache(2).layers) == 1
    np.testing.assert_allclose(jaxllm.score(model, params, ids, lengths), expected, atol=1e-4)
    logprobs = jax.nn.log_softmax(all_logits(model, params, tiny.TOKENS[:40], step=16))
    np.testing.assert_allclose(logprobs[np.arange(39), ids[0, 1:]], expected[0, 1:], atol=1e-4)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = families.write_checkpoint(tmp_path_factory.mktemp("t5"), "flan-t5")
    model, params, _ = jaxllm.load(folder)
    return model, params, LLM(model, params, max_num_seqs=4, max_num_batched_tokens=140)


@pytest.mark.slow
def test_penalties_do_not_see_the_encoders_tokens(t5):
    (model, params, llm), prompt = t5, families.PROMPTS[1]
    expected = families.recorded("flan-t5")["penalized"]
    (result,) = llm.generate(prompt, greedy(24, repetition_penalty=1.7))
    assert result.outputs[0].token_ids == expected
    options = {"max_tokens": 24, "stop_ids": (), "repetition_penalty": 1.7, "n": 2}
    out = jaxllm.generate(model, params, *padded([prompt, [5]]), **options)
    assert out.tokens[0].tolist() == [expected] * 2
    assert out.sequences[1, 0, :26].tolist() == [5, 0, *out.tokens[1, 0].tolist()]
    scores = jaxllm.score(model, params, out.sequences, out.sequence_lengths)
    np.testing.assert_allclose(scores[0, 0], np.pad(out.logprobs[0, 0], (132, 0)), atol=2e-4)


def test_a_prompt_may_go_on_into_the_decoder_which_is_what_is_scored(t5):
    (model, params, llm), tokens = t5, families.tokens("flan-t5")
    (result,) = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
    pairs = zip(tokens, result.prompt_logprobs, strict=True)
    logprobs = [entry[token].logprob if entry else 0 for token, entry in pairs]
    assert np.count_nonzero(logprobs) == 300 - 141
    np.testing.assert_allclose(logprobs, jaxllm.score(model, params, [tokens], [300])[0], atol=2e-4)


def test_a_prompt_that_needs_a_whole_step_does_not_wait_for_others_to_end(t5):
    engine = t5[2]._engine
    requests = [engine.requests.create(tiny.TOKENS[:n], greedy(50)) for n in (3, 140)]
    for request in requests:
        engine.add(request)
    while not requests[1].num_generated:
        engine.launch()
        engine.collect()
    assert requests[0].num_generated == 2
    for request in requests:
        engine.abort(request)


def test_a_prompt_that_the_encoder_cannot_take_in_one_step_is_refused(t5):
    with pytest.raises(JaxllmError, match=r"141 tokens.*--max-num-batched-tokens is 140"):
        t5[2].generate(tiny.TOKENS[:141])


def test_a_pass_that_ends_at_a_checkpoint_hands_its_state_on_through_that_slot():
    layout = CacheLayout.of([FULL, RECURRENT], 16, None, shared=True)
    checkpoints = {(1, 16): 7, (1, 32): 8}
    chunk = Chunk(
        Sequence([], Sampler(), 0, row=0), [0] * 40, 0, [[1, 2, 3], [5]], True, checkpoints
    )
    sizes = {"layout": layout, "tokens": 24, "seqs": 1, "planned": np.zeros(1, np.int32)}
    passes = cut_chunks([chunk], [Pass(0, 16), Pass(0, 20), Pass(0, 4)])
    slots = [forward_inputs(parts, **sizes).batch.groups[1] for _, parts in passes]
    assert [reads[0] for reads, _ in slots] == [0, 7, 5]
    written = [{at: slot for at, slot in enumerate(writes) if slot} for _, writes in slots]
    assert written == [{15: 7}, {15: 8, 19: 5}, {3: 5}]
