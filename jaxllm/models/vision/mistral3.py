"""Mistral 3, with Pixtral's tower: a picture keeps its size, and a token ends each of its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jaxllm.images.processor import Colours, ImagePlan, ImageProcessor, Pixels, Token
from jaxllm.layers.config import ACTIVATIONS, Config, Count, Fields, Size
from jaxllm.layers.context import Angles, Step
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import Norm
from jaxllm.layers.rope import Positive
from jaxllm.models.tensor_mapping import ReshapedMapping, TensorMapping
from jaxllm.models.vision.tower import Places, Tower, VisionConfig, axial_angles, rope_theta

Array = jax.Array


class Edge(msgspec.Struct, frozen=True):
    longest_edge: Pixels = 1024


class Processor(ImageProcessor, frozen=True, kw_only=True):
    size: Edge = Edge()
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"
    image_mean: Colours = (0.48145466, 0.4578275, 0.40821073)
    image_std: Colours = (0.26862954, 0.26130258, 0.27577711)

    @property
    def token_range(self) -> tuple[int, int]:
        return 1, math.ceil(self.size.longest_edge / (self.patch_size * self.merge_size)) ** 2

    def plan(self, height: int, width: int) -> ImagePlan:
        side = self.patch_size * self.merge_size
        excess = max(max(height, width) / self.size.longest_edge, 1)
        rows, columns = (max(-(-math.floor(x / excess) // side), 1) for x in (height, width))
        pieces: list[str | Token | int] = [columns, self.image_break_token] * rows
        return ImagePlan([(rows * side, columns * side)], [*pieces[:-1], self.image_end_token])


class Model(Tower):
    RENAMES = {
        "^(patch_conv|ln_pre)": r"vision_tower.\1",
        "^layers": "vision_tower.transformer.layers",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "attention",
        "mlp": "feed_forward",
        "^merging_layer": "patch_merger.merging_layer",
        r"^linear\.": "linear_",
        "^(norm|patch_merger|linear)": r"multi_modal_projector.\1",
    }
    TENSORS = r"(vision_tower|multi_modal_projector)\."

    config: "Vision"

    @nn.nowrap
    def embed(self, pixels: Array, places: Places, step: Step) -> Array:
        c = self.config
        x = Linear(c.patch_values, c.hidden_size, name="patch_conv")(pixels, step)
        return Norm(c, name="ln_pre")(x.astype(jnp.float32), step)

    @nn.nowrap
    def angles(self, places: Places) -> Angles:
        size = self.config.head_size
        frequencies = self.config.rope_theta ** -(np.arange(0, size, 2) / size)
        return axial_angles(places.rows, places.columns, frequencies[::2], frequencies[1::2])

    @nn.nowrap
    def project(self, outputs: list[Array], step: Step, merged: Step) -> Array:
        c, count = self.config, self.config.merge_size**2
        x = Norm(c, eps=c.text_eps, name="norm")(outputs[-1], step)
        x = x.reshape(-1, count, c.hidden_size).swapaxes(1, 2).reshape(-1, count * c.hidden_size)
        x = Linear(x.shape[1], c.hidden_size, name="merging_layer")(x, merged)
        x = Linear(c.hidden_size, c.text_size, c.projector_bias, name="linear_1")(x, merged)
        x = step.backend.activate(ACTIVATIONS[c.projector_act], x, None, merged.live)
        return Linear(c.text_size, c.text_size, c.projector_bias, name="linear_2")(x, merged)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c, mapping = self.config, super().stored(path)
        if path[0] == "patch_conv":
            return ReshapedMapping(mapping.name, as_stored=(c.hidden_size, 3, *[c.patch_size] * 2))
        return mapping


@dataclass(frozen=True, kw_only=True)
class Vision(VisionConfig):
    TOWER = Model
    PROCESSOR = Processor
    ONLY = {
        "num_channels": (3,),
        "vision_feature_layer": (-1,),
        "projector_act": tuple(ACTIVATIONS),
    }

    hidden_size: Size = 1024
    intermediate_size: Size | None = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    hidden_act: str = "gelu"
    rms_norm_eps: float = 1e-5
    patch_size: Size = 16
    rope_theta: Positive
    text_eps: float
    projector_act: str
    projector_bias: bool
    image_token_index: Count = 10

    @classmethod
    def from_outer(cls, whole: Fields, text: Config) -> Fields:
        return {
            "merge_size": whole.get("spatial_merge_size", 2),
            "rope_theta": rope_theta(whole, 10_000),
            "head_dim": None,
            "text_eps": text.rms_norm_eps,
            "projector_act": whole.get("projector_hidden_act", "gelu"),
            "projector_bias": whole.get("multimodal_projector_bias", False),
            "vision_feature_layer": whole.get("vision_feature_layer"),
        }

    def for_processor(self) -> Fields:
        return dict.fromkeys(("image_token_id", "placeholder_id"), self.image_token_index)
