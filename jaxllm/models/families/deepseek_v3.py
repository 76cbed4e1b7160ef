"""DeepSeek V3 and R1: latent attention, and experts that are chosen in groups, by sigmoids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn

from jaxllm.cache.specs import CacheSpec, Latent
from jaxllm.layers.config import OTHER_MODALITIES, Config, Count, LayerSpec, Size
from jaxllm.layers.layer import Layer
from jaxllm.layers.mixers.latent import LatentAttention, LatentConfig
from jaxllm.layers.moe import SigmoidExpertsConfig
from jaxllm.layers.rope import Positive
from jaxllm.models.decoder import TEXT_PREFIXES, Decoder
from jaxllm.models.tensor_mapping import PerHeadMapping, TensorMapping


@dataclass(frozen=True, kw_only=True)
class DeepseekConfig(LatentConfig, SigmoidExpertsConfig):
    ALIASES = {"n_routed_experts": "num_experts"}
    ONLY = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
    UNUSED_TENSORS = (*Config.UNUSED_TENSORS, OTHER_MODALITIES)

    max_position_embeddings: Size = 4096
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    n_shared_experts: Count = 1
    routed_scaling_factor: Positive = 2.5
    n_group: Size = 8
    topk_group: Size = 4
    first_k_dense_replace: Count = 3
    num_nextn_predict_layers: Count = 1

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def is_unused(self, tensor: str) -> bool:
        """The MTP head is stored as further layers."""
        layer = re.search(r"\blayers\.(\d{1,9})\.", tensor)
        beyond = int(layer[1]) - self.num_hidden_layers if layer else -1
        return 0 <= beyond < self.num_nextn_predict_layers or super().is_unused(tensor)

    @property
    def mtp_layer(self) -> LayerSpec | None:
        return self.kind(self.num_hidden_layers) if self.num_nextn_predict_layers else None

    @property
    def shared_size(self) -> int:
        return self.n_shared_experts * self.expert_size


class DeepseekLayer(Layer):
    config: DeepseekConfig

    @nn.nowrap
    def mixer(self) -> nn.Module:
        return LatentAttention(self.config, self.kind, name="self_attn")

    @nn.nowrap
    def keeps(self) -> CacheSpec:
        return Latent(self.config.head_size)


class Model(Decoder):
    CONFIG = DeepseekConfig
    LAYER = DeepseekLayer
    PREFIXES = TEXT_PREFIXES
    RENAMES = {"choice_bias": "gate.e_score_correction_bias"}

    config: DeepseekConfig

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c, mapping = self.config, super().stored(path)
        heads = c.num_attention_heads
        parts = {"k_b_proj": heads * c.qk_nope_head_dim, "v_b_proj": heads * c.v_head_dim}
        if path[-2] not in parts:
            return mapping
        per_head = PerHeadMapping(mapping.name, absorbed=path[-2] == "k_b_proj")
        return per_head.fused("kv_b_proj", parts, groups=heads)

    @nn.nowrap
    def mtp_name(self, name: str) -> str:
        name = re.sub("^norm", "shared_head.norm", name).removeprefix("layers.0.")
        return f"layers.{self.config.num_hidden_layers}.{name}"
