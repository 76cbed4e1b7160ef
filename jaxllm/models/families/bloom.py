"""BLOOM: ALiBi for positions, a norm on the embeddings, and QKV fused head by head."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax

from jaxllm.batch import Ints
from jaxllm.layers.config import ClassicConfig, LayerSpec
from jaxllm.layers.context import Step
from jaxllm.layers.norm import Norm
from jaxllm.models.decoder import Decoder
from jaxllm.models.families.gpt2 import GPT_ALIASES
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.ops.backend import AttentionParams


@dataclass(frozen=True, kw_only=True)
class BloomConfig(ClassicConfig):
    ALIASES = GPT_ALIASES | {"n_embed": "hidden_size", "seq_length": "max_position_embeddings"}
    IGNORED = ("hidden_act", "activation_function")
    ONLY = {"apply_residual_connection_post_layernorm": (False,)}

    def kind(self, index: int) -> LayerSpec:
        """Computes ALiBi's slopes, which fall geometrically to 2**-8.

        Heads beyond a power of two get the slopes in between.
        """
        count = 1 << self.num_attention_heads.bit_length() - 1
        steps = [*range(2, 2 * count + 1, 2), *range(1, 2 * count, 2)][: self.num_attention_heads]
        slopes = tuple(2 ** (-4 * step / count) for step in steps)
        return LayerSpec(AttentionParams(self.head_size**-0.5, slopes=slopes), None)


class Model(Decoder):
    CONFIG = BloomConfig
    PREFIXES = ("transformer.",)
    RENAMES = {
        "embed_tokens": "word_embeddings",
        "embed_norm": "word_embeddings_layernorm",
        "^norm": "ln_f",
        "^layers": "h",
        "self_attn": "self_attention",
        "o_proj": "dense",
        "up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }

    def setup(self) -> None:
        super().setup()
        self.embed_norm = Norm(self.config)

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        return self.embed_norm(super().embed(tokens, positions, step), step)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c = self.config
        return super().stored(path).fused("query_key_value", c.qkv_sizes, c.num_attention_heads)
