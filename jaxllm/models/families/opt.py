"""OPT: learned positions. The 350M model has its norms last, and narrower embeddings."""

import re
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.layers.config import ClassicConfig, Fields, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import Norm
from jaxllm.models.decoder import Decoder

OFFSET = 2  # rows of the position table that are not used


@dataclass(frozen=True, kw_only=True)
class OptConfig(ClassicConfig):
    ALIASES = {"ffn_dim": "intermediate_size", "activation_function": "hidden_act"}
    ONLY = {"layer_norm_elementwise_affine": (True,)}

    hidden_act: str = "relu"
    word_embed_proj_dim: Size | None = None
    do_layer_norm_before: bool = True
    _remove_final_layer_norm: bool = False

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        return given | dict.fromkeys(("attention_bias", "mlp_bias"), given.get("enable_bias", True))

    def is_unused(self, tensor: str) -> bool:
        if re.search(r"decoder\.final_layer_norm\.", tensor):
            return not self.has_final_norm
        return tensor.endswith("decoder.version") or super().is_unused(tensor)

    @property
    def has_final_norm(self) -> bool:
        return self.do_layer_norm_before and not self._remove_final_layer_norm

    @property
    def embedding_size(self) -> int:
        return self.word_embed_proj_dim or self.hidden_size


class OptLayer(Layer):
    config: OptConfig

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        if self.config.do_layer_norm_before:
            return super().__call__(x, state, step)
        y, state = self.mixer()(x, state, step)
        x = Norm(self.config, name="input_layernorm")(step.add_mixed(x, y), step)
        x = step.add_fed_forward(x, self.feed_forward()(x, step))
        return Norm(self.config, name="post_attention_layernorm")(x, step), state


class Model(Decoder):
    CONFIG = OptConfig
    LAYER = OptLayer
    PREFIXES = ("model.decoder.", "decoder.")
    RENAMES = {
        "^norm|post_attention_layernorm": "final_layer_norm",
        "input_layernorm": "self_attn_layer_norm",
        "o_proj": "out_proj",
        "mlp.up_proj": "fc1",
        "mlp.down_proj": "fc2",
    }
    config: OptConfig

    def setup(self) -> None:
        super().setup()
        c = self.config
        self.embed_positions = Linear(c.hidden_size, c.max_position_embeddings + OFFSET)
        self.project_in = Linear(c.embedding_size, c.hidden_size, role="small_projection")
        self.project_out = Linear(c.hidden_size, c.embedding_size, role="small_projection")

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        x = super().embed(tokens, positions, step)
        if self.config.embedding_size != self.config.hidden_size:
            x = self.project_in(x, step)
        return step.add(self.embed_positions.rows(positions + OFFSET, step), x)

    def finish(self, x: jax.Array, step: Step) -> jax.Array:
        c = self.config
        if c.has_final_norm:
            x = super().finish(x, step)
        if c.embedding_size != c.hidden_size:
            x = self.project_out(x, step).astype(jnp.float32)
        return x
