"""Qwen3-Next: the layers of Qwen3.5-MoE, whose projections it fuses in another way."""

from dataclasses import dataclass

import flax.linen as nn

from jaxllm.layers.config import Size
from jaxllm.models.families import qwen3_5_moe_text
from jaxllm.models.tensor_mapping import TensorMapping


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(qwen3_5_moe_text.Qwen35MoeConfig):
    num_experts: Size = 512
    num_experts_per_tok: Size = 10


class Model(qwen3_5_moe_text.Model):
    CONFIG = Qwen3NextConfig

    @nn.nowrap
    def fuse_delta_inputs(self, mapping: TensorMapping) -> TensorMapping:
        """Each key head's rows lie together, with those of its value heads."""
        c = self.config
        sizes = {f"{name}_proj": size for name, size in c.delta_sizes.items()}
        gates = dict.fromkeys(("in_proj_b", "in_proj_a"), c.linear_num_value_heads)
        sizes["in_proj_z"], groups = sizes["v_proj"], c.linear_num_key_heads
        return mapping.fused("in_proj_qkvz", sizes, groups).fused("in_proj_ba", gates, groups)
