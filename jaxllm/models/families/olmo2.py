"""OLMo 2: each branch's output is normalised, and so are the queries and keys."""

from dataclasses import dataclass

import flax.linen as nn
import jax

from jaxllm.layers.config import Config
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.norm import Norm
from jaxllm.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class Olmo2Config(Config):
    QK_NORM = "whole"

    rms_norm_eps: float = 1e-5


class Olmo2Layer(Layer):
    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y, state = self.mixer()(x, state, step)
        x = step.add_mixed(x, Norm(self.config, name="post_attention_layernorm")(y, step))
        y = self.feed_forward()(x, step)
        y = Norm(self.config, name="post_feedforward_layernorm")(y, step)
        return step.add_fed_forward(x, y), state


class Model(Decoder):
    CONFIG = Olmo2Config
    LAYER = Olmo2Layer
