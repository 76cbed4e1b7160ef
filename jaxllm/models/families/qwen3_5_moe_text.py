"""Qwen3.5-MoE: Qwen3.5 with experts, one of which every token goes through."""

from dataclasses import dataclass

from jaxllm.layers.config import Count, Size
from jaxllm.models.families import qwen3_5_text
from jaxllm.models.families.qwen3_moe import QwenExpertsConfig


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(qwen3_5_text.Qwen35Config, QwenExpertsConfig):
    GATED_SHARED_EXPERT = True

    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True

    @property
    def shared_size(self) -> int:
        return self.shared_expert_intermediate_size


class Model(qwen3_5_text.Model):
    CONFIG = Qwen35MoeConfig
    RENAMES = {**qwen3_5_text.Model.RENAMES, "shared_experts": "shared_expert"}
