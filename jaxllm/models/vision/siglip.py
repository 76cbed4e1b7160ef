"""SigLIP's tower, which takes squares of one size. SmolVLM and Gemma 3 add a projector to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax

from jaxllm.layers.config import Size
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear
from jaxllm.models.tensor_mapping import ReshapedMapping, TensorMapping
from jaxllm.models.vision.tower import Places, Tower, VisionConfig


@dataclass(frozen=True, kw_only=True)
class SiglipConfig(VisionConfig):
    NORM = "layer"
    ALIASES = {"layer_norm_eps": "rms_norm_eps"}
    ONLY = {"num_channels": (3,)}

    hidden_size: Size = 768
    intermediate_size: Size | None = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    patch_size: Size = 16
    image_size: Size = 224
    hidden_act: str = "gelu_pytorch_tanh"
    attention_bias: bool = True
    mlp_bias: bool = True

    @property
    def gated(self) -> bool:
        return False

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size


class Siglip(Tower):
    RENAMES: ClassVar[Mapping[str, str]] = {
        "^(patch|position)": r"vision_model.embeddings.\1",
        "^layers": "vision_model.encoder.layers",
        "^post_layernorm": "vision_model.post_layernorm",
        "input_layernorm": "layer_norm1",
        "post_attention_layernorm": "layer_norm2",
        "o_proj": "out_proj",
        "up_proj": "fc1",
        "down_proj": "fc2",
    }

    config: SiglipConfig

    @nn.nowrap
    def embed(self, pixels: jax.Array, places: Places, step: Step) -> jax.Array:
        c = self.config
        x = Linear(c.patch_values, c.hidden_size, True, name="patch_embedding")(pixels, step)
        table = Linear(c.hidden_size, c.side**2, name="position_embedding")
        return step.add(table.rows(places.rows * c.side + places.columns, step), x)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c, mapping = self.config, super().stored(path)
        if tuple(path) == ("patch_embedding", "weight"):
            return ReshapedMapping(mapping.name, as_stored=(c.hidden_size, 3, *[c.patch_size] * 2))
        return mapping
