"""GPT-2: learned positions, and matrices that are stored transposed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import flax.linen as nn
import jax

from jaxllm.batch import Ints
from jaxllm.layers.config import ClassicConfig, LayerSpec, Size
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.ops.backend import AttentionParams

GPT_ALIASES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
}
CAUSAL_MASKS = r"\.attn\.(masked_)?bias$"
GPT_RENAMES = {
    "embed_tokens": "wte",
    "^norm": "ln_f",
    "^layers": "h",
    "input_layernorm": "ln_1",
    "self_attn": "attn",
}


@dataclass(frozen=True, kw_only=True)
class Gpt2Config(ClassicConfig):
    ALIASES = GPT_ALIASES
    UNUSED_TENSORS = (*ClassicConfig.UNUSED_TENSORS, CAUSAL_MASKS, r"^multiple_choice_head\.")

    max_position_embeddings: Size = 1024
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def kind(self, index: int) -> LayerSpec:
        scale = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        divisor = index + 1 if self.scale_attn_by_inverse_layer_idx else 1
        return LayerSpec(AttentionParams(scale / divisor), None)


class Model(Decoder):
    CONFIG = Gpt2Config
    PREFIXES = ("transformer.",)
    RENAMES = GPT_RENAMES | {
        "embed_positions": "wpe",
        "post_attention_layernorm": "ln_2",
        "up_proj": "c_fc",
        "o_proj|down_proj": "c_proj",
    }

    def setup(self) -> None:
        super().setup()
        self.embed_positions = Linear(self.config.hidden_size, self.config.max_position_embeddings)

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        x = super().embed(tokens, positions, step)
        return step.add(x, self.embed_positions.rows(positions, step))

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mapping = super().stored(path).fused("c_attn", self.config.qkv_sizes)
        return replace(mapping, transposed=self.param_info()[tuple(path)].role == "projection")
