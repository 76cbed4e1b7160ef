"""Gemma 3: a picture is stretched to one square, whose tokens all see each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from PIL import Image

from jaxllm.images.processor import ImagePlan, ImageProcessor, Token
from jaxllm.layers.config import Config, Count, Fields, LayerSpec, Size
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear, parameter
from jaxllm.layers.norm import Norm
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.models.vision.siglip import Siglip, SiglipConfig
from jaxllm.models.vision.tower import average


class Processor(ImageProcessor, frozen=True, kw_only=True):
    image_size: int
    end_id: int
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_pan_and_scan: Literal[False] = False

    @property
    def token_range(self) -> tuple[int, int]:
        count = self.num_tokens((self.image_size, self.image_size))
        return count, count

    def plan(self, height: int, width: int) -> ImagePlan:
        first, last = Token(self.placeholder_id), Token(self.end_id)
        square = self.image_size, self.image_size
        return ImagePlan([square], ["\n\n", first, self.num_tokens(square), last, "\n\n"])


class Model(Siglip):
    RENAMES = {
        **Siglip.RENAMES,
        "^vision_model": "vision_tower.vision_model",
        "^projection_gain": "multi_modal_projector.mm_soft_emb_norm.weight",
        r"^projection\.": "multi_modal_projector.mm_input_projection_",
    }
    TENSORS = r"(vision_tower(?!.*\.head\.)|multi_modal_projector)\."

    @nn.nowrap
    def project(self, outputs: list[jax.Array], step: Step, merged: Step) -> jax.Array:
        c = self.config
        x = average(Norm(c, name="post_layernorm")(outputs[-1], step), c.merge_size)
        gain = parameter(self, "projection_gain", nn.initializers.zeros, (c.hidden_size,))
        x = step.backend.norm(x, 1 + gain.astype(jnp.float32), None, c.rms_norm_eps, merged.live)
        return Linear(c.hidden_size, c.text_size, name="projection")(x, merged)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mapping = super().stored(path)
        flat = mapping.name.replace(".vision_model.", ".")  # as transformers 5 has it
        return replace(mapping, fallbacks=(flat,), transposed=path[0] == "projection")


@dataclass(frozen=True, kw_only=True)
class Vision(SiglipConfig):
    TOWER = Model
    PROCESSOR = Processor

    merge_size: Size = 1
    mm_tokens_per_image: Size
    boi_token_index: Count = 255_999
    eoi_token_index: Count = 256_000
    image_token_index: Count = 262_144

    @classmethod
    def from_outer(cls, whole: Fields, text: Config) -> Fields:
        return {"mm_tokens_per_image": whole.get("mm_tokens_per_image", 256)}

    def __post_init__(self) -> None:
        super().__post_init__()
        merge_size, rest = divmod(self.side, math.isqrt(self.mm_tokens_per_image))
        if rest:
            raise ValueError(f"mm_tokens_per_image does not divide {self.side**2} patches evenly")
        object.__setattr__(self, "merge_size", merge_size)

    def for_processor(self) -> Fields:
        ids = {"placeholder_id": self.boi_token_index, "end_id": self.eoi_token_index}
        return ids | {"image_token_id": self.image_token_index, "image_size": self.image_size}

    def sees_ahead(self, kind: LayerSpec) -> bool:
        return True
