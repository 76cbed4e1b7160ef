"""Qwen3-VL and Qwen3.5: a picture keeps its size, and its tokens have positions on three axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jaxllm.errors import RequestError
from jaxllm.images.processor import Colours, ImagePlan, ImageProcessor
from jaxllm.layers.config import Config, Count, Fields, Size
from jaxllm.layers.context import Angles, Step
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import Norm
from jaxllm.layers.rope import Positive
from jaxllm.models.tensor_mapping import ReshapedMapping, TensorMapping
from jaxllm.models.vision.tower import Places, Tower, VisionConfig, axial_angles, rope_theta

Array = jax.Array
Area = Annotated[int, msgspec.Meta(gt=0)]
MOST_OBLONG = 200
# The checkpoints allow four times as many. Attention's cost grows with the square of that, and a
# phone's photo would hold up every other request.
USUAL_MOST_TOKENS = 4096


class Areas(msgspec.Struct, frozen=True):
    shortest_edge: Area = 56 * 56  # in spite of their names, these count pixels
    longest_edge: Area = 28 * 28 * 1280


class Processor(ImageProcessor, frozen=True, kw_only=True):
    size: Areas = Areas()
    min_pixels: Area | None = None
    max_pixels: Area | None = None
    image_mean: Colours = (0.48145466, 0.4578275, 0.40821073)
    image_std: Colours = (0.26862954, 0.26130258, 0.27577711)

    @property
    def _areas(self) -> tuple[int, int]:
        """The fewest and the most pixels."""
        usual = USUAL_MOST_TOKENS * (self.patch_size * self.merge_size) ** 2
        most = self.max_pixels or min(self.size.longest_edge, usual)
        return min(self.min_pixels or self.size.shortest_edge, most), most

    @property
    def token_range(self) -> tuple[int, int]:
        """Rounding each side to whole tokens can take a thin picture past its area."""
        fewest, most = (area / (self.patch_size * self.merge_size) ** 2 for area in self._areas)
        enlarged = fewest + math.sqrt(fewest) * (math.sqrt(MOST_OBLONG) + 1) + 1
        return int(fewest), math.ceil(max(most, enlarged, math.sqrt(most * MOST_OBLONG)))

    def plan(self, height: int, width: int) -> ImagePlan:
        if max(height, width) > MOST_OBLONG * min(height, width):
            raise RequestError(
                f"an image has {width:,} x {height:,} pixels; for this model, one side may be at "
                f"most {MOST_OBLONG} times the other"
            )
        side, (fewest, most) = self.patch_size * self.merge_size, self._areas
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            excess = math.sqrt(height * width / most)
            rows, columns = (max(math.floor(x / excess / side), 1) for x in (height, width))
        elif rows * columns * side**2 < fewest:
            lack = math.sqrt(fewest / (height * width))
            rows, columns = (math.ceil(x * lack / side) for x in (height, width))
        return ImagePlan([(rows * side, columns * side)], [rows * columns])


class Merger(nn.Module):
    config: "Vision"
    norms_tokens: bool  # or else each patch

    @nn.compact
    def __call__(self, x: Array, merged: Step) -> Array:
        c, width = self.config, self.config.merge_size**2 * self.config.hidden_size
        norm = Norm(c, width if self.norms_tokens else c.hidden_size, name="norm")
        x = Linear(width, width, True, name="linear_fc1")(
            norm(x.reshape(-1, width), merged), merged
        )
        x = merged.backend.activate("gelu", x, None, merged.live)
        return Linear(width, c.text_size, True, name="linear_fc2")(x, merged)


class Model(Tower):
    RENAMES = {
        "^layers": "blocks",
        "^patch_embed": "patch_embed.proj",
        "^deepstack": "deepstack_merger_list",
        "input_layernorm": "norm1",
        "post_attention_layernorm": "norm2",
        "self_attn": "attn",
        "o_proj": "proj",
        "up_proj": "linear_fc1",
        "down_proj": "linear_fc2",
        "^": "visual.",
    }
    TENSORS = r"visual\."

    config: "Vision"

    @nn.nowrap
    def embed(self, pixels: Array, places: Places, step: Step) -> Array:
        """A picture is a video whose frames are alike. Learned positions are interpolated."""
        c, side = self.config, math.isqrt(self.config.num_position_embeddings)
        frames = pixels.reshape(len(pixels), 3, 1, -1).repeat(c.temporal_patch_size, axis=2)
        frames = frames.reshape(len(pixels), -1)
        x = Linear(frames.shape[1], c.hidden_size, True, name="patch_embed")(frames, step)
        table = Linear(c.hidden_size, c.num_position_embeddings, name="pos_embed")
        for row, down in _neighbours(places.rows, places.grid[0], side):
            for column, across in _neighbours(places.columns, places.grid[1], side):
                x += (down * across)[:, None] * table.rows(row * side + column, step)
        return x

    @nn.nowrap
    def angles(self, places: Places) -> Angles:
        size = self.config.head_size // 2
        frequencies = self.config.rope_theta ** -(np.arange(0, size, 2) / size)
        return axial_angles(places.rows, places.columns, frequencies, frequencies)

    @nn.nowrap
    def project(self, outputs: list[Array], step: Step, merged: Step) -> Array:
        c = self.config
        parts = [Merger(c, False, name="merger")(outputs[-1], merged)]
        for index, layer in enumerate(c.deepstack_visual_indexes):
            parts.append(Merger(c, True, name=f"deepstack_{index}")(outputs[layer], merged))
        return jnp.concatenate(parts, axis=1)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c, mapping = self.config, super().stored(path)
        if tuple(path) == ("patch_embed", "weight"):
            shape = c.hidden_size, 3, c.temporal_patch_size, c.patch_size, c.patch_size
            return ReshapedMapping(mapping.name, as_stored=shape)
        return mapping.fused("qkv", c.qkv_sizes)


def _neighbours(places: Array, count: Array, side: int) -> list[tuple[Array, Array]]:
    """The table's two entries around each of `count` places, with their shares."""
    exact = places.astype(jnp.float32) * (side - 1) / jnp.maximum(count - 1, 1)
    below = jnp.floor(exact)
    first, second = (jnp.minimum(below.astype(jnp.int32) + i, side - 1) for i in (0, 1))
    return [(first, 1 - (exact - below)), (second, exact - below)]


@dataclass(frozen=True, kw_only=True)
class Vision(VisionConfig):
    TOWER = Model
    PROCESSOR = Processor
    NORM = "layer"
    ALIASES = {
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "spatial_merge_size": "merge_size",
    }
    ONLY = {"in_channels": (3,)}

    hidden_size: Size = 1152
    intermediate_size: Size | None = 4304
    num_hidden_layers: Size = 27
    num_attention_heads: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    attention_bias: bool = True
    mlp_bias: bool = True
    patch_size: Size = 16
    merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)
    rope_theta: Positive
    image_token_id: Count = 151_655

    @classmethod
    def from_outer(cls, whole: Fields, text: Config) -> Fields:
        own = whole["text_config"]
        rope = own.get("rope_parameters") or own.get("rope_scaling") or {}
        fields = {"rope_theta": rope_theta(whole, 10_000)}
        if not whole["model_type"].startswith("qwen3_5"):
            return fields | {"mrope_section": rope.get("mrope_section", (24, 20, 20))}
        fields |= {"mrope_section": rope.get("mrope_section", (11, 11, 10))}
        fields |= {"image_token_id": whole.get("image_token_id", 248_056)}
        return fields | {"deepstack_visual_indexes": ()}

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.deepstack_visual_indexes, default=0) >= self.num_hidden_layers:
            raise ValueError("deepstack_visual_indexes has a layer that the tower lacks")

    def for_processor(self) -> Fields:
        return dict.fromkeys(("image_token_id", "placeholder_id"), self.image_token_id)

    @property
    def gated(self) -> bool:
        return False

    @property
    def num_deep_layers(self) -> int:
        return len(self.deepstack_visual_indexes)
