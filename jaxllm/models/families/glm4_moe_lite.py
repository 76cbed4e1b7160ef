"""GLM-4.7-Flash: DeepSeek V3's layers, with other defaults."""

from dataclasses import dataclass
from typing import Literal

from jaxllm.layers.config import Count, Size
from jaxllm.layers.rope import Positive
from jaxllm.models.families import deepseek_v3


@dataclass(frozen=True, kw_only=True)
class GlmLiteConfig(deepseek_v3.DeepseekConfig):
    max_position_embeddings: Size = 202_752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    num_experts: Size = 64
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1536
    routed_scaling_factor: Positive = 1.8
    n_group: Size = 1
    topk_group: Size = 1
    first_k_dense_replace: Count = 1
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types is None or index >= self.num_hidden_layers:  # in the MTP head
            return super().has_experts(index)
        return self.mlp_layer_types[index] == "sparse"


class Model(deepseek_v3.Model):
    CONFIG = GlmLiteConfig
