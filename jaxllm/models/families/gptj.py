"""GPT-J: attention and the MLP side by side, and RoPE on neighbouring pairs of some features."""

from dataclasses import dataclass

import flax.linen as nn
import jax

from jaxllm.layers.config import ClassicConfig, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.norm import Norm
from jaxllm.models.decoder import Decoder
from jaxllm.models.families.gpt2 import CAUSAL_MASKS, GPT_ALIASES, GPT_RENAMES


@dataclass(frozen=True, kw_only=True)
class GptJConfig(ClassicConfig):
    ALIASES = GPT_ALIASES
    IGNORED = ("rope_theta", "rope_scaling", "rope_parameters")
    UNUSED_TENSORS = (*ClassicConfig.UNUSED_TENSORS, CAUSAL_MASKS, r"\.attn\.embed_positions$")
    ROTARY = "pairs"
    ONLY = {"tie_word_embeddings": (False,), "scale_attn_weights": (True,), "rotary": (True,)}

    tie_word_embeddings: bool = False
    attention_bias: bool = False
    rotary_dim: Size | None = 64

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.head_size


class GptJLayer(Layer):
    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y = Norm(self.config, name="input_layernorm")(x, step, terms=[x])
        mixed, state = self.mixer()(y, state, step)
        x = step.add(x, step.probe("hook_attn_out", mixed))
        return step.add_fed_forward(x, self.feed_forward()(y, step)), state


class Model(Decoder):
    CONFIG = GptJConfig
    LAYER = GptJLayer
    PREFIXES = ("transformer.",)
    RENAMES = GPT_RENAMES | {"o_proj": "out_proj", "up_proj": "fc_in", "down_proj": "fc_out"}
    HEAD_BIAS = True
