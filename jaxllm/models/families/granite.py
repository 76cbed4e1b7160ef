"""Granite: Llama with a multiplier on its embeddings, scores, branches and logits."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax

from jaxllm.batch import Ints
from jaxllm.layers.config import Config, LayerSpec
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.norm import Norm
from jaxllm.layers.rope import Positive
from jaxllm.models.decoder import Decoder
from jaxllm.ops.backend import AttentionParams


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(Config):
    embedding_multiplier: Positive = 1
    attention_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1

    def kind(self, index: int) -> LayerSpec:
        return replace(super().kind(index), attention=AttentionParams(self.attention_multiplier))

    @property
    def logit_scale(self) -> float:
        return 1 / self.logits_scaling


class GraniteLayer(Layer):
    config: GraniteConfig

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        y, state = self.mixer()(Norm(c, name="input_layernorm")(x, step, terms=[x]), state, step)
        y *= c.residual_multiplier
        x, terms = step.add_mixed(x, y), [x, y]
        y = self.feed_forward()(Norm(c, name="post_attention_layernorm")(x, step, terms), step)
        return step.add_fed_forward(x, y * c.residual_multiplier), state


class Model(Decoder):
    CONFIG = GraniteConfig
    LAYER = GraniteLayer

    config: GraniteConfig

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        return super().embed(tokens, positions, step) * self.config.embedding_multiplier
