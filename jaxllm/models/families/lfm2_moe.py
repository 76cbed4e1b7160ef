"""LFM2-MoE: LFM2 with experts in all but its first layers."""

from dataclasses import dataclass, replace

from jaxllm.layers.config import Count, Size
from jaxllm.layers.moe import SigmoidExpertsConfig
from jaxllm.models.families import lfm2
from jaxllm.ops.backend import Routing


@dataclass(frozen=True, kw_only=True)
class Lfm2MoeConfig(lfm2.Lfm2Config, SigmoidExpertsConfig):
    block_auto_adjust_ff_dim: bool = False
    num_dense_layers: Count = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True

    def has_experts(self, index: int) -> bool:
        return index >= self.num_dense_layers

    @property
    def routing(self) -> Routing:
        return replace(super().routing, epsilon=1e-6)

    @property
    def has_choice_bias(self) -> bool:
        return self.use_expert_bias


class Model(lfm2.Model):
    CONFIG = Lfm2MoeConfig
    RENAMES = {**lfm2.Model.RENAMES, "choice_bias": "expert_bias"}
