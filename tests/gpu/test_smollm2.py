"""SmolLM2 on the Mosaic kernels in the interpreter, where a token takes many seconds."""

import numpy as np
import openai
import pytest
from scipy.special import log_softmax

from tests.fixtures import cases
from tests.helpers import all_logits, load, serving

pytestmark = pytest.mark.checkpoints
NAME, TOKENS = cases.MODELS[0], 8


def test_the_server_gives_the_greedy_tokens_of_transformers():
    with serving(NAME, "--backend", "pallas-interpret", "--dtype", "float32") as (_, url, log):
        assert "; mosaic: attention, cache, matmul" in log
        reply = openai.OpenAI(base_url=url, api_key="none", timeout=3000).chat.completions.create(
            model=NAME,
            messages=cases.CHATS[0],
            temperature=0,
            max_tokens=TOKENS,
            extra_body={"return_token_ids": True},
        )
    assert reply.choices[0].token_ids == cases.recorded(NAME)["replies"][0][:TOKENS]


def test_bfloat16_logprobs_are_as_close_as_those_of_xla():
    expected, errors = cases.recorded(NAME), {}
    ids = expected["prose_ids"][:257]
    for backend in ("xla", "pallas-interpret"):
        logits = all_logits(*load(NAME, backend, "bfloat16"), ids[:-1], "bfloat16", step=256)
        logprobs = log_softmax(logits, axis=-1)[np.arange(256), ids[1:]]
        errors[backend] = np.abs(logprobs - expected["prose_logprobs"][:256]).mean()
    print("mean absolute logprob errors:", errors)
    assert errors["pallas-interpret"] < 1.1 * errors["xla"]
