"""LFM2 and 2.5: most layers have a gated convolution over a few tokens in place of attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import flax.linen as nn
import jax
import msgspec

from jaxllm.cache.specs import CacheSpec, Recurrent
from jaxllm.layers.config import Config, LayerSpec, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear, parameter, project
from jaxllm.layers.mixers.convolution import conv_state, conv_taps
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping

INPUTS = ("b_proj", "c_proj", "x_proj")


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(Config):
    QK_NORM = "heads"
    THETA = 1e6
    ALIASES = {
        "block_ff_dim": "intermediate_size",
        "norm_eps": "rms_norm_eps",
        "tie_embedding": "tie_word_embeddings",
    }
    IGNORED = ("hidden_act",)
    ONLY = {"block_use_swiglu": (True,), "use_pos_enc": (True,)}

    max_position_embeddings: Size = 128_000
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    conv_bias: bool = False
    conv_L_cache: Annotated[int, msgspec.Meta(ge=2)] = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1
    block_multiple_of: Size = 256
    layer_types: tuple[Literal["conv", "full_attention"], ...] | None = None
    full_attn_idxs: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if all(kind.variant for kind in self.kinds):
            raise ValueError("layer_types and full_attn_idxs leave no layer with attention")

    def kind(self, index: int) -> LayerSpec:
        attends = self.full_attn_idxs is None or index in self.full_attn_idxs
        if self.layer_types is not None:
            attends = self.layer_types[index] != "conv"
        kind = super().kind(index)
        return kind if attends else replace(kind, rope=None, variant="conv")

    @property
    def inner_size(self) -> int:
        size, unit = super().inner_size, self.block_multiple_of
        if not self.block_auto_adjust_ff_dim:
            return size
        if self.block_ffn_dim_multiplier is None:
            return 2 * size // 3
        return -(-int(2 * size // 3 * self.block_ffn_dim_multiplier) // unit) * unit


class ShortConv(nn.Module):
    config: Lfm2Config

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        width, biased, bias = x.shape[1], self.config.conv_bias, None
        inputs = [Linear(width, width, biased, ("channels", "embed"), name=name) for name in INPUTS]
        b, c, x = project(x, step, *inputs)
        taps = conv_taps(width, self.config.conv_L_cache, step, "taps")
        if biased:
            bias = parameter(self, "bias", nn.initializers.zeros, (width,), axes=("channels",))
        y, kept = step.context.convolve(b * x, taps, bias, state[0], silu=False)
        output = Linear(width, width, biased, ("embed", "channels"), name="o_proj")
        return output(c * y, step), (kept,)


class Lfm2Layer(Layer):
    config: Lfm2Config

    @nn.nowrap
    def mixer(self) -> nn.Module:
        return ShortConv(self.config, name="conv") if self.kind.variant else super().mixer()

    @nn.nowrap
    def keeps(self) -> CacheSpec:
        inputs = conv_state(self.config.hidden_size, self.config.conv_L_cache)
        return Recurrent((inputs,)) if self.kind.variant else super().keeps()


class Model(Decoder):
    CONFIG = Lfm2Config
    LAYER = Lfm2Layer
    RECURRENT_OPS = ("causal_conv",)
    RENAMES = {
        "^norm": "embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "([qk])_norm": r"\1_layernorm",
        "o_proj": "out_proj",
        r"conv\.(taps\.weight|bias)": r"conv.conv.\1",
        r"taps\.": "",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        stored = super().stored(path)
        if "taps" in path:
            return replace(stored, depthwise=True)
        return stored.fused("in_proj", dict.fromkeys(INPUTS, self.config.hidden_size))
