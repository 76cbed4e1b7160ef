"""Llama, and the models that share its layout: each branch reads a normalised input."""

import flax.linen as nn
import jax

from jaxllm.models.decoder import DecoderLayer
from jaxllm.models.layers import GatedMLP, RMSNorm, SelfAttention
from jaxllm.models.step import State, Step

DEFAULTS = {"rms_norm_eps": 1e-6}


class Layer(DecoderLayer):
    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        y = RMSNorm(c.rms_norm_eps, name="input_layernorm")(x, step)
        y, state = SelfAttention(c, name="self_attn")(y, state, step)
        x = step.add(x, y)
        y = RMSNorm(c.rms_norm_eps, name="post_attention_layernorm")(x, step)
        return step.add(x, GatedMLP(c, name="mlp")(y, step)), state
