"""Helpers for the tests that sample tokens and then score them."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxllm
from tests import tiny
from tests.helpers import padded

PROMPTS = [tiny.TOKENS[:21], tiny.TOKENS[30:33], tiny.TOKENS[40:57]]
IDS, LENGTHS = padded(PROMPTS)
# Between them, these families have every kind of mixer, cache, position and feed-forward branch.
VARIED = ["llama-dynamic-rope", "phi3", "bloom", "gptj", "opt-350m", "granite", "olmo2", "gemma2"]
VARIED += ["gemma4_text", "gemma4", "gpt_oss", "deepseek_v3", "lfm2", "qwen3_5_text", "nemotron_h"]


def random_adapter(model, seed, **settings):
    adapter, rng = (
        jaxllm.new_adapter(model, jax.random.key(seed), **settings),
        np.random.default_rng(seed),
    )
    return {
        name: type(lora)(*(0.1 * rng.standard_normal(x.shape, "f4") for x in (lora.a, lora.b)), 1.5)
        for name, lora in adapter.items()
    }


def sample(model, params, **settings):
    """Three samples of each prompt, which end at different lengths."""
    usual = {"key": jax.random.key(1), "temperature": 0.7, "max_tokens": 20, "n": 3}
    stops = {"stop_ids": np.arange(2, 300, 17)}
    return jaxllm.generate(model, params, IDS, LENGTHS, **usual | stops | settings)


def new_part(scores, out):
    """Of scores for `out.sequences`, those of the new tokens."""
    starts = np.asarray(out.sequence_lengths - out.lengths)[..., None]
    return np.take_along_axis(np.asarray(scores), starts + np.arange(out.tokens.shape[-1]), axis=-1)


def distance(ours, reference):
    """Between two pytrees, as a share of the second's norm."""
    a, b = (
        ravel_pytree(jax.tree.map(lambda x: np.float32(x), tree))[0] for tree in (ours, reference)
    )
    assert np.linalg.norm(b) > 0
    return np.linalg.norm(a - b) / np.linalg.norm(b)
