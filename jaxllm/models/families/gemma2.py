"""Gemma 2: a norm before and after each branch, local and global layers in turn, and soft caps."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import flax.linen as nn
import jax

from jaxllm.batch import Ints
from jaxllm.layers.config import Fields, LayerSpec, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.norm import Norm
from jaxllm.layers.rope import Positive
from jaxllm.layers.windows import WindowConfig
from jaxllm.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class Gemma2Config(WindowConfig):
    NORM: ClassVar[Literal["rms", "rms+1", "layer"]] = "rms+1"
    FITS_FLOAT16 = False
    ALIASES = {"hidden_activation": "hidden_act"}

    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 8192
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    sliding_window: Size | None = 4096
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50
    final_logit_softcapping: Positive | None = 30

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """Prefers `hidden_activation` to any `hidden_act`, which the model was not trained with."""
        activation = given.get("hidden_activation", cls.hidden_act)
        return super().complete(given | {"hidden_act": activation})

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def kind(self, index: int) -> LayerSpec:
        kind, scale = super().kind(index), self.query_pre_attn_scalar**-0.5
        attention = replace(kind.attention, scale=scale, soft_cap=self.attn_logit_softcapping)
        return replace(kind, attention=attention)

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping


class GemmaLayer(Layer):
    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        y, state = self.mixer()(Norm(c, name="input_layernorm")(x, step, terms=[x]), state, step)
        y = Norm(c, name="post_attention_layernorm")(y, step)
        x, terms = step.add_mixed(x, y), [x, y]
        y = self.feed_forward()(Norm(c, name="pre_feedforward_layernorm")(x, step, terms), step)
        return step.add_fed_forward(x, Norm(c, name="post_feedforward_layernorm")(y, step)), state


class Model(Decoder):
    CONFIG = Gemma2Config
    LAYER: ClassVar[type[Layer]] = GemmaLayer

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        scale: float = self.config.hidden_size**0.5
        return super().embed(tokens, positions, step) * scale
