"""Phi-3, 3.5 and 4: Llama with fused tensors, and perhaps LongRoPE over a part of each head."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn

from jaxllm.layers.config import ANY, Fields, Size
from jaxllm.layers.rope import Positive
from jaxllm.layers.windows import WindowConfig
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping


@dataclass(frozen=True, kw_only=True)
class Phi3Config(WindowConfig):
    IGNORED = ("layer_types",)
    ONLY = {"partial_rotary_factor": ANY, "lm_head_bias": (False,)}

    max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: Positive = 1

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """The first checkpoints had other names for LongRoPE."""
        given = {"original_max_position_embeddings": 4096} | given
        for key in ("rope_parameters", "rope_scaling"):
            section = given.get(key)
            if isinstance(section, dict):
                kind = section.get("rope_type") or section.get("type")
                given[key] = section | {"rope_type": "longrope" if kind in ("su", "yarn") else kind}
        return super().complete(given)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.partial_rotary_factor)


class Model(Decoder):
    CONFIG = Phi3Config

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mlp = dict.fromkeys(("gate_proj", "up_proj"), self.config.inner_size)
        mapping = super().stored(path).fused("qkv_proj", self.config.qkv_sizes)
        return mapping.fused("gate_up_proj", mlp)
