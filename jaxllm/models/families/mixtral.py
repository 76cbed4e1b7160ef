"""Mixtral: Mistral with a mixture of experts in every layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import flax.linen as nn

from jaxllm.layers.config import Size, WindowConfig
from jaxllm.layers.layer import Layer
from jaxllm.layers.moe import Experts, check_choice
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import EXPERT, TensorMapping
from jaxllm.ops.backend import Routing


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(WindowConfig):
    THETA = 1e6
    IGNORED = ("layer_types",)
    ALIASES = {"num_experts": "num_local_experts"}

    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.num_experts_per_tok, self.num_local_experts)


class MixtralLayer(Layer):
    config: MixtralConfig

    @nn.nowrap
    def feed_forward(self) -> nn.Module:
        c = self.config
        routing = Routing(c.num_experts_per_tok, True, c.activation)
        return Experts(c.num_local_experts, c.inner_size, routing, name="mlp")


class Model(Decoder):
    CONFIG = MixtralConfig
    LAYER = MixtralLayer
    RENAMES = {
        "mlp": "block_sparse_moe",
        "experts_gate": f"experts.{EXPERT}.w1",
        "experts_down": f"experts.{EXPERT}.w2",
        "experts_up": f"experts.{EXPERT}.w3",
    }

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mapping = super().stored(path)
        if self.param_info()[tuple(path)].role == "router":  # transformers 5 has renamed it
            return replace(mapping, fallbacks=(mapping.name.replace("block_sparse_moe", "mlp"),))
        return mapping.or_stacked(path[-2])
