"""An int8 cache under whole models, a hybrid and an encoder-decoder among them."""

import jax
import numpy as np
import pytest

import jaxllm
from tests import families
from tests.helpers import all_logits, assert_empty, load, padded, reschedule

GREEDY = jaxllm.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.mark.slow_cases("t5")
@pytest.mark.parametrize("name", ["lfm2", "t5"])
def test_it_is_closer_to_float32_than_fp8_is_and_the_backends_agree(tmp_path, name):
    folder, tokens = families.write_checkpoint(tmp_path, name), families.tokens(name)[:142]
    cpu, xla = load(folder, "cpu"), load(folder, "xla")
    exact, fp8, int8, portable = (
        all_logits(*model, tokens, dtype, step=142)
        for model, dtype in ((cpu, "float32"), (cpu, "float8_e4m3fn"), (cpu, "int8"), (xla, "int8"))
    )
    error = np.abs(int8 - exact).mean()
    assert 0 < error < np.abs(fp8 - exact).mean() / 3
    assert np.abs(int8 - portable).mean() < error / 4  # a code may round the other way


@pytest.mark.slow
def test_the_engine_agrees_with_one_s_own_loop_while_it_shares_and_swaps(checkpoint):
    model, params, _ = jaxllm.load(checkpoint, dtype="float32", backend="cpu")
    prompts = [families.tokens("llama")[a:b] for a, b in [(0, 50), (0, 64), (9, 42)]]

    @jax.jit
    def forward(batch, cache):
        hidden, cache = model.apply({"params": params}, batch, cache)
        return model.apply({"params": params}, hidden[batch.last], method="logits"), cache

    cache, tokens, total = model.new_cache(num_blocks=19, dtype="int8"), [], 0
    batch = jaxllm.Batch.start(cache, seqs=3).extend(*padded(prompts))
    for _ in range(GREEDY.max_tokens):
        logits, cache = forward(batch, cache)
        tokens.append(np.argmax(logits, axis=-1))
        total += np.max(jax.nn.log_softmax(logits), axis=-1)
        batch = batch.extend(tokens[-1])

    options = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "swap_space": 0.01}
    llm = jaxllm.LLM(model, params, kv_cache_dtype="int8", **options)
    scheduler = reschedule(llm, blocks=8, swap=32)
    outputs = [result.outputs[0] for result in llm.generate(prompts, GREEDY)]
    assert [output.token_ids for output in outputs] == np.transpose(tokens).tolist()
    np.testing.assert_allclose([output.cumulative_logprob for output in outputs], total, atol=1e-4)
    assert scheduler.num_swap_outs > 0
    assert_empty(scheduler)
