"""OLMo 2: each branch's output is normalised, and so are the queries and keys."""

import flax.linen as nn
import jax

from jaxllm.models.decoder import DecoderLayer
from jaxllm.models.layers import GatedMLP, RMSNorm, SelfAttention
from jaxllm.models.step import State, Step

DEFAULTS = {"rms_norm_eps": 1e-5}


class Layer(DecoderLayer):
    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        y, state = SelfAttention(c, qk_norm=True, name="self_attn")(x, state, step)
        x = step.add(x, RMSNorm(c.rms_norm_eps, name="post_attention_layernorm")(y, step))
        y = GatedMLP(c, name="mlp")(x, step)
        x = step.add(x, RMSNorm(c.rms_norm_eps, name="post_feedforward_layernorm")(y, step))
        return x, state
