"""Qwen3-MoE: Qwen3 with many small experts, in all or some layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import flax.linen as nn

from jaxllm.layers.config import LayerSpec, Size
from jaxllm.layers.layer import Layer
from jaxllm.layers.moe import Experts, check_choice
from jaxllm.models.decoder import Decoder
from jaxllm.models.families.qwen2 import QwenConfig
from jaxllm.models.tensor_mapping import EXPERT, TensorMapping
from jaxllm.ops.backend import Routing


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(QwenConfig):
    QK_NORM = "heads"
    IGNORED = ("layer_types",)
    ALIASES = {"num_local_experts": "num_experts"}

    num_experts: Size = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.num_experts_per_tok, self.num_experts)

    def slides(self, index: int) -> bool:
        return True

    def kind(self, index: int) -> LayerSpec:
        dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        return replace(super().kind(index), variant="" if dense else "experts")


class Qwen3MoeLayer(Layer):
    config: Qwen3MoeConfig

    @nn.nowrap
    def feed_forward(self) -> nn.Module:
        if self.kind.variant != "experts":
            return super().feed_forward()
        c = self.config
        routing = Routing(c.num_experts_per_tok, c.norm_topk_prob, c.activation)
        return Experts(c.num_experts, c.moe_intermediate_size, routing, name="mlp")


class Model(Decoder):
    CONFIG = Qwen3MoeConfig
    LAYER = Qwen3MoeLayer
    RENAMES = {r"experts_(\w+)": rf"experts.{EXPERT}.\1_proj"}

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        return super().stored(path).or_stacked(path[-2])
