"""Qwen3.5: three Gated DeltaNet layers to each layer of gated attention. Its text model only."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import flax.linen as nn

from jaxllm.cache.specs import CacheSpec
from jaxllm.layers.config import ANY, OTHER_MODALITIES, Count, Fields, LayerSpec, Size
from jaxllm.layers.layer import Layer
from jaxllm.layers.mixers.delta_net import DeltaNetConfig, GatedDeltaNet
from jaxllm.layers.rope import Positive, for_text
from jaxllm.models.decoder import TEXT_PREFIXES, Decoder
from jaxllm.models.tensor_mapping import TensorMapping

MTP_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(DeltaNetConfig):
    NORM = "rms+1"
    QK_NORM = "heads"
    GATED_ATTENTION = True
    ONLY = {"partial_rotary_factor": ANY, "hidden_act": ("silu",), "attn_output_gate": (True,)}
    UNUSED_TENSORS = (*DeltaNetConfig.UNUSED_TENSORS, OTHER_MODALITIES, r"^(model\.)?mtp\.")

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: Positive = 0.25
    full_attention_interval: Size = 4
    mtp_num_hidden_layers: Count = 1
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        return super().complete(
            {"partial_rotary_factor": cls.partial_rotary_factor} | for_text(given)
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        if all(kind.variant for kind in self.kinds):
            raise ValueError("layer_types or full_attention_interval leaves no attention layer")

    def kind(self, index: int) -> LayerSpec:
        attends = (index + 1) % self.full_attention_interval == 0
        if self.layer_types is not None:
            attends = self.layer_types[index] == "full_attention"
        kind = super().kind(index)
        return kind if attends else replace(kind, rope=None, variant="linear_attention")

    @property
    def mtp_layer(self) -> LayerSpec | None:
        attending = [kind for kind in self.kinds if not kind.variant]
        return attending[-1] if self.mtp_num_hidden_layers else None

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.partial_rotary_factor)


class Qwen35Layer(Layer):
    config: Qwen35Config

    @nn.nowrap
    def mixer(self) -> nn.Module:
        if self.kind.variant:
            return GatedDeltaNet(self.config, name="linear_attn")
        return super().mixer()

    @nn.nowrap
    def keeps(self) -> CacheSpec:
        return self.config.delta_state if self.kind.variant else super().keeps()


class Model(Decoder):
    CONFIG = Qwen35Config
    LAYER = Qwen35Layer
    RECURRENT_OPS = ("causal_conv", "gated_delta_rule")
    PREFIXES = TEXT_PREFIXES
    RENAMES = {r"\.([zab])_proj": r".in_proj_\1", r"\.gain$": ".norm.weight"}

    config: Qwen35Config

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c, stored = self.config, super().stored(path)
        if "self_attn" in path:  # each head's queries are followed by its gate
            parts = dict.fromkeys(("q_proj", "gate_proj"), c.qkv_sizes["q_proj"])
            return stored.fused("q_proj", parts, groups=c.num_attention_heads)
        if path[-2].endswith("_conv"):
            channels = {f"{name}_conv": size for name, size in c.delta_sizes.items()}
            return replace(stored, depthwise=True).fused("conv1d", channels)
        return self.fuse_delta_inputs(stored)

    @nn.nowrap
    def fuse_delta_inputs(self, mapping: TensorMapping) -> TensorMapping:
        rows = {f"{name}_proj": size for name, size in self.config.delta_sizes.items()}
        return mapping.fused("in_proj_qkv", rows)

    @nn.nowrap
    def mtp_name(self, name: str) -> str:
        module, _, rest = name.partition(".")
        return f"mtp.{MTP_NAMES.get(module, module)}.{rest}"
