"""Ministral 3 and Devstral 2: Mistral whose queries grow with their position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.batch import Ints
from jaxllm.layers.config import Fields, Size
from jaxllm.layers.context import Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear
from jaxllm.layers.mixers.attention import SelfAttention
from jaxllm.layers.rope import without_keys
from jaxllm.models.decoder import TEXT_PREFIXES, Decoder
from jaxllm.models.families import mistral


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(mistral.MistralConfig):
    IGNORED = ("layer_types",)

    head_dim: Size | None = 128
    max_position_embeddings: Size = 262_144
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    # These two are read from RoPE's section, and have no default.
    llama_4_scaling_beta: float
    original_max_position_embeddings: Size

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        section = given.get("rope_parameters") or given.get("rope_scaling")
        names = "llama_4_scaling_beta", "original_max_position_embeddings"
        own = {k: section[k] for k in names if k in section} if isinstance(section, dict) else {}
        return super().complete(without_keys(given, names[0], "max_position_embeddings")) | own


class ScaledAttention(SelfAttention):
    @nn.nowrap
    def project(self, x: jax.Array, step: Step, layers: list[Linear]) -> list[Any]:
        q, k, v = super().project(x, step, layers)
        return [(q * step.layer_input).astype(q.dtype), k, v]


class Ministral3Layer(Layer):
    @nn.nowrap
    def mixer(self) -> nn.Module:
        return ScaledAttention(self.config, self.kind, name="self_attn")


class Model(Decoder):
    CONFIG = Ministral3Config
    LAYER = Ministral3Layer
    PREFIXES = TEXT_PREFIXES

    config: Ministral3Config

    def layer_inputs(
        self, tokens: Ints, positions: Ints, x: jax.Array, step: Step
    ) -> Sequence[jax.Array]:
        """Each token's factor, from a table, so that its bits do not depend on the batch."""
        c, period = self.config, self.config.original_max_position_embeddings
        factors = 1 + c.llama_4_scaling_beta * np.log1p(np.arange(c.context_length // period + 1))
        return [jnp.asarray(factors, jnp.float32)[positions // period, None]] * c.num_hidden_layers
