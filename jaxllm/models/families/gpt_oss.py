"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import flax.linen as nn

from jaxllm.layers.config import Count, LayerSpec, Size
from jaxllm.layers.moe import ExpertsConfig
from jaxllm.layers.windows import WindowConfig
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.ops.backend import Activation


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(WindowConfig, ExpertsConfig):
    THETA = 150_000
    ROPE_SCALING = {
        "rope_type": "yarn",
        "factor": 32,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    }
    FITS_FLOAT16 = False
    EXPERT_BIASES = True
    ALIASES = {"num_local_experts": "num_experts"}
    ONLY = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    num_experts: Size = 128
    num_experts_per_tok: Size = 4

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def kind(self, index: int) -> LayerSpec:
        kind, sinks = super().kind(index), (1.0,) * self.num_attention_heads
        return replace(kind, attention=replace(kind.attention, sinks=sinks))

    @property
    def activation(self) -> Activation:
        return "clamped_swiglu"


class Model(Decoder):
    CONFIG = GptOssConfig
    RENAMES = {r"mlp\.gate\.": "mlp.router."}

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        """Its experts are stacked and transposed, with the gate's and the up's columns in turn."""
        mapping = super().stored(path)
        if (stack := mapping.otherwise) is None:
            return mapping
        stack = replace(stack, fallbacks=(), groups=stack.parts[0] if stack.parts else 1)
        if path[-1] == "bias":
            return replace(stack, name=f"{stack.name}_bias")
        return replace(stack, transposed=True)
