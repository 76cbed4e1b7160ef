"""Mixtral: Mistral with a mixture of experts in every layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import flax.linen as nn

from jaxllm.layers.config import Size
from jaxllm.layers.moe import ExpertsConfig
from jaxllm.layers.windows import WindowConfig
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(WindowConfig, ExpertsConfig):
    THETA = 1e6
    IGNORED = ("layer_types",)
    ALIASES = {"num_local_experts": "num_experts"}

    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5


class Model(Decoder):
    CONFIG = MixtralConfig
    RENAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mapping = super().stored(path)
        if self.param_info()[tuple(path)].role == "router":  # transformers 5 has renamed it
            return replace(mapping, fallbacks=(mapping.name.replace("block_sparse_moe", "mlp"),))
        return mapping
