"""The engine on a real NVIDIA card. tests/ops has the kernels, and tests/models the families."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.ops.select import select_backend
from tests import tiny
from tests.fixtures import cases
from tests.helpers import assert_beams, beam_searches, load, padded
from tests.ops.test_gpu_quantized import assertion_for, inputs
from tests.quantized_weights import KINDS, quantized

both_backends = pytest.mark.parametrize("backend", ["pallas", "xla"])
PROMPTS = [tiny.TOKENS[a:b] for a, b in [(0, 50), (0, 64), (0, 290), (7, 8), (9, 42), (100, 220)]]
WIDE = tiny.BASE | {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}


@pytest.fixture(autouse=True, params=["mosaic", "triton"])
def dialect(request, monkeypatch):
    monkeypatch.setenv("JAXLLM_GPU_KERNEL", request.param)
    return request.param


def test_jax_runs_on_a_card():
    assert select_backend().name == "pallas"


@both_backends
def test_a_crowded_engine_and_generate_give_the_tokens_of_transformers(checkpoint, backend):
    model, params = load(checkpoint, backend)
    out = jaxllm.generate(model, params, *padded(PROMPTS), max_tokens=24, stop_ids=())
    assert out.tokens[0].tolist() == cases.recorded("tiny")["llama"]
    llm = jaxllm.LLM(
        model, params, num_blocks=21, max_num_batched_tokens=8, max_num_seqs=4, swap_space=0.001
    )
    greedy = jaxllm.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    assert [r.outputs[0].token_ids for r in llm.generate(PROMPTS, greedy)] == out.tokens.tolist()
    assert llm._engine.scheduler.num_swap_outs > 0

    prompts, searches = beam_searches(cases.BEAM_PROMPTS, stop_token_ids=cases.BEAM_STOPS)
    assert_beams(llm.generate(prompts, searches), cases.recorded("tiny")["beams"], searches)
    (penalized,) = llm.generate(PROMPTS[0], dataclasses.replace(greedy, repetition_penalty=1.7))
    assert penalized.outputs[0].token_ids == cases.recorded("tiny")["penalized"]


def test_bfloat16_decoding_stays_close_to_float32(tmp_path, dialect):
    tensors = {name: x / 8 if x.ndim == 2 else x for name, x in tiny.weights(WIDE).items()}
    model, params = load(tiny.write_checkpoint(tmp_path, WIDE, tensors), "pallas", "bfloat16")
    assert model.backend.kernels.attention == dialect
    options = {"max_tokens": 40, "temperature": 1, "key": jax.random.key(0), "stop_ids": ()}
    out = jaxllm.generate(model, params, *padded(PROMPTS), **options)
    exact = jax.tree.map(lambda x: x.astype("float32"), params)
    scores = np.asarray(jaxllm.score(model, exact, out.sequences, out.sequence_lengths))
    expected = [row[len(prompt) :][:40] for row, prompt in zip(scores, PROMPTS, strict=True)]
    assert np.abs(out.logprobs - np.stack(expected)).mean() < 0.02


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("rows", [1, 32, 64, 300])
def test_quantized_products_at_every_choice_of_tiles(name, rows):
    """With aligned rows, as in real models, whose loads are wide and asynchronous."""
    weight, matrix = quantized(name, 1024, 2048, dtype="bfloat16")
    x, backend = inputs(rows, 2048, dtype="bfloat16"), select_backend("pallas")
    assertion_for(backend, weight)(jax.jit(backend.logits)(x, weight, rows), x, matrix)
