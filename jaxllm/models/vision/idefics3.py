"""Idefics3 and SmolVLM: a picture is cut into squares, and shown once more as a whole."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import msgspec
from PIL import Image

from jaxllm.images.processor import ImagePlan, ImageProcessor, Pixels, Shape, Token
from jaxllm.layers.config import Config, Count, Fields, Size
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import Norm
from jaxllm.models.vision.siglip import Siglip, SiglipConfig

BORDER = "<fake_token_around_image>"
LONGEST_EDGE = 4096


class Edge(msgspec.Struct, frozen=True):
    longest_edge: Pixels


class Processor(ImageProcessor, frozen=True, kw_only=True):
    image_size: int  # of the tower's squares
    resample: Image.Resampling = Image.Resampling.LANCZOS
    size: Edge = Edge(4 * 364)
    max_image_size: Edge = Edge(364)
    do_image_splitting: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_image_size.longest_edge != self.image_size:
            raise ValueError(f"max_image_size must be the tower's image_size, {self.image_size}")

    @property
    def token_range(self) -> tuple[int, int]:
        count = self.num_tokens((self.image_size, self.image_size))
        return count, count

    def plan(self, height: int, width: int) -> ImagePlan:
        rows, columns = self._squares(self._scaled(height, width))
        count, pieces = self.token_range[1], list[str | Token | int]()
        num_parts = rows * columns if rows * columns > 1 else 0
        for row, column in (divmod(index, columns) for index in range(num_parts)):
            pieces += f"{BORDER}<row_{row + 1}_col_{column + 1}>", count
            pieces += ["\n"] * (column == columns - 1)
        pieces += "\n" * bool(num_parts) + f"{BORDER}<global-img>", count, BORDER
        return ImagePlan([(self.image_size, self.image_size)] * (num_parts + 1), pieces)

    def cut(self, image: Image.Image) -> list[Image.Image]:
        side, scaled = self.image_size, self._scaled(image.height, image.width)
        rows, columns = self._squares(scaled)
        image = self.resize(self.resize(image, scaled), (rows * side, columns * side))
        if rows * columns == 1:
            return [image]
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        parts = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*parts, self.resize(image, (side, side))]

    def _scaled(self, height: int, width: int) -> Shape:
        """Every picture gets the same longer side, and an even shorter one."""
        longer = min(self.size.longest_edge, LONGEST_EDGE)
        shorter = _shorter_side(height, width, longer)
        shorter = max(shorter + shorter % 2, 1)
        return (shorter, longer) if width >= height else (longer, shorter)

    def _squares(self, shape: Shape) -> Shape:
        if not self.do_image_splitting:
            return 1, 1
        many = -(-max(shape) // self.image_size)
        few = max(-(-_shorter_side(*shape, many * self.image_size) // self.image_size), 1)
        return (few, many) if shape[1] >= shape[0] else (many, few)


def _shorter_side(height: int, width: int, longer: int) -> int:
    """It rounds in the same places as transformers, since a pixel can add a row of squares."""
    ratio = width / height
    return int(longer / ratio if width >= height else longer * ratio)


class Model(Siglip):
    RENAMES = {**Siglip.RENAMES, "^projection": "connector.modality_projection.proj"}
    TENSORS = r"(vision_model|connector)\."

    @nn.nowrap
    def project(self, outputs: list[jax.Array], step: Step, merged: Step) -> jax.Array:
        c = self.config
        x = Norm(c, name="post_layernorm")(outputs[-1], step)
        x = x.reshape(-1, c.merge_size**2 * c.hidden_size)
        return Linear(x.shape[1], c.text_size, name="projection")(x, merged)


@dataclass(frozen=True, kw_only=True)
class Vision(SiglipConfig):
    TOWER = Model
    PROCESSOR = Processor
    TEXT_PREFIX = "model.text_model."

    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32
    image_token_id: Count = 128_257

    @classmethod
    def from_outer(cls, whole: Fields, text: Config) -> Fields:
        return {"merge_size": whole.get("scale_factor", 2)}

    def for_processor(self) -> Fields:
        ids = dict.fromkeys(("image_token_id", "placeholder_id"), self.image_token_id)
        return ids | {"image_size": self.image_size}
