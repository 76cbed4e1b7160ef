"""Qwen3-MoE: Qwen3 with many small experts, in all or some layers."""

from dataclasses import dataclass

from jaxllm.layers.config import Size
from jaxllm.layers.moe import ExpertsConfig
from jaxllm.models.decoder import Decoder
from jaxllm.models.families.qwen2 import QwenConfig
from jaxllm.ops.backend import Routing


@dataclass(frozen=True, kw_only=True)
class QwenExpertsConfig(ExpertsConfig):
    num_experts: Size = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def has_experts(self, index: int) -> bool:
        return index not in self.mlp_only_layers and (index + 1) % self.decoder_sparse_step == 0

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, self.norm_topk_prob)

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(QwenConfig, QwenExpertsConfig):
    QK_NORM = "heads"
    IGNORED = ("layer_types",)
    ALIASES = {"num_local_experts": "num_experts"}

    def slides(self, index: int) -> bool:
        return True


class Model(Decoder):
    CONFIG = Qwen3MoeConfig
