"""T5 and Flan-T5: an encoder-decoder whose only positions are learned biases, by distance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import flax.linen as nn
import jax
import msgspec

from jaxllm.layers.config import Config, Count, Fields, LayerSpec, Size
from jaxllm.layers.context import Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear
from jaxllm.layers.relative import buckets
from jaxllm.models.encoder_decoder import EncoderDecoder
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.ops.backend import AttentionParams

FEED_FORWARDS = {
    **{name: name for name in ("relu", "gelu", "gelu_new", "silu")},
    **{f"gated-{name}": name for name in ("relu", "gelu_new", "silu")},
    "gated-gelu": "gelu_new",
}


@dataclass(frozen=True, kw_only=True)
class T5Config(Config):
    ROTARY = None
    FITS_FLOAT16 = False
    UNUSED_TENSORS = (*Config.UNUSED_TENSORS, r"EncDecAttention\.relative_attention_bias\.")
    ALIASES = {
        "d_model": "hidden_size",
        "d_ff": "intermediate_size",
        "d_kv": "head_dim",
        "num_heads": "num_attention_heads",
        "num_decoder_layers": "num_hidden_layers",
        "layer_norm_epsilon": "rms_norm_eps",
        "dense_act_fn": "hidden_act",
    }
    ONLY = {"feed_forward_proj": tuple(FEED_FORWARDS), "is_encoder_decoder": (True,)}

    num_layers: Size  # of the encoder
    max_position_embeddings: Size = 4096  # it has no limit, and was trained on far fewer
    feed_forward_proj: str = "relu"
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=4)] = 32
    relative_attention_max_distance: Size = 128
    decoder_start_token_id: Count = 0
    scale_decoder_outputs: bool
    may_lack_head: bool

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """transformers 5 says that every T5 is tied, and stores the head if it is not."""
        tied = given.get("tie_word_embeddings", True)
        scaled = given.get("scale_decoder_outputs", tied)
        activation = FEED_FORWARDS.get(str(given.get("feed_forward_proj")), "relu")
        defaults = {"num_hidden_layers": given.get("num_layers"), "hidden_act": activation}
        derived = {"tie_word_embeddings": tied and scaled, "scale_decoder_outputs": scaled}
        return defaults | given | derived | {"may_lack_head": tied}

    def with_tying(self, fields: Fields) -> Fields:
        """Changes nothing, since T5's `tie_word_embeddings` also scales the outputs.

        A stored head is read in any case.
        """
        return fields

    def kind(self, index: int) -> LayerSpec:
        return LayerSpec(AttentionParams(1.0), None)

    @property
    def marker(self) -> int | None:
        return self.decoder_start_token_id

    @property
    def gated(self) -> bool:
        return self.feed_forward_proj.startswith("gated")


class Model(EncoderDecoder):
    CONFIG = T5Config
    PREFIXES = ("",)
    RENAMES = {
        "embed_tokens": "shared",
        "^encoder_norm": "encoder.final_layer_norm",
        "^norm": "decoder.final_layer_norm",
        r"^(\w+)_bias": r"\1.block.0.layer.0.SelfAttention.relative_attention_bias",
        r"^encoder\.(\d+)\.(mlp|post_)": r"encoder.block.\1.layer.1.\2",
        r"^encoder\.(\d+)": r"encoder.block.\1.layer.0",
        r"^layers\.(\d+)\.(mlp|post_)": r"decoder.block.\1.layer.2.\2",
        r"^layers\.(\d+)\.cross_": r"decoder.block.\1.layer.1.cross_",
        r"^layers\.(\d+)": r"decoder.block.\1.layer.0",
        r"\w+_layernorm": "layer_norm",
        "self_attn": "SelfAttention",
        "cross_attn": "EncDecAttention",
        "mlp": "DenseReluDense",
        "gate_proj": "wi_0",
        "up_proj": "wi_1",
        "down_proj": "wo",
        "_proj": "",
    }
    config: T5Config

    def setup(self) -> None:
        super().setup()
        shape = self.config.num_attention_heads, self.config.relative_attention_num_buckets
        self.encoder_bias, self.decoder_bias = Linear(*shape), Linear(*shape)

    def biases(self, step: Step) -> tuple[jax.Array, jax.Array]:
        c = self.config
        count, farthest = c.relative_attention_num_buckets, c.relative_attention_max_distance
        both_ways, backwards = (buckets(count, farthest, both_ways=way) for way in (True, False))
        encoder, decoder = self.encoder_bias.table(step), self.decoder_bias.table(step)
        return encoder[both_ways].T, decoder[backwards].T

    def finish(self, x: jax.Array, step: Step) -> jax.Array:
        scale = self.config.hidden_size**-0.5 if self.config.scale_decoder_outputs else 1
        hidden: jax.Array = super().finish(x, step) * scale
        return hidden

    @nn.nowrap
    def encoder_layers(self) -> list[Layer]:
        return [Layer(self.config, self.config.kind(0), parent=None)] * self.config.num_layers

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mapping = super().stored(path)
        if path[0] == "embed_tokens" or (path[0] == "lm_head" and self.config.may_lack_head):
            tied = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
            return replace(mapping, fallbacks=tied)
        return mapping if self.config.gated else TensorMapping(mapping.name.replace("wi_1", "wi"))
