"""Gemma 4: a picture keeps its shape, and is scaled to fill a budget of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.images.processor import ImagePlan, ImageProcessor, Token
from jaxllm.layers.config import Config, Count, Fields, LayerSpec, Size
from jaxllm.layers.context import Angles, State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear, parameter
from jaxllm.layers.norm import Norm, unit_norm
from jaxllm.layers.rope import Positive
from jaxllm.models.tensor_mapping import ReshapedMapping, TensorMapping
from jaxllm.models.vision.tower import (
    Places,
    Tower,
    VisionConfig,
    average,
    axial_angles,
    rope_theta,
)
from jaxllm.ops.backend import AttentionParams

Array = jax.Array


class Processor(ImageProcessor, frozen=True, kw_only=True):
    start_id: int
    end_id: int
    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    @property
    def token_range(self) -> tuple[int, int]:
        return self.max_soft_tokens, self.max_soft_tokens

    def plan(self, height: int, width: int) -> ImagePlan:
        side, most = self.patch_size * self.merge_size, self.max_soft_tokens
        factor = math.sqrt(most * side**2 / (height * width))
        rows, columns = (math.floor(factor * length / side) for length in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, most)
        elif not columns:
            rows, columns = min(height // width, most), 1
        pieces: list[str | Token | int] = [Token(self.start_id), rows * columns, Token(self.end_id)]
        return ImagePlan([(rows * side, columns * side)], pieces)


class Clipped(nn.Module):
    """A linear layer whose input and output may be held within learned bounds."""

    config: "Vision"
    out_features: int

    @nn.compact
    def __call__(self, x: Array, step: Step) -> Array:
        linear = Linear(x.shape[1], self.out_features, name="linear")
        return self._clip("output", linear(self._clip("input", x), step))

    @nn.nowrap
    def _clip(self, name: str, x: Array) -> Array:
        if not self.config.use_clipped_linears:
            return x
        low, high = (
            parameter(self, f"{name}_{end}", nn.initializers.constant(bound), (1,), role="float32")
            for end, bound in (("min", -1e30), ("max", 1e30))
        )
        return jnp.clip(x, low, high).astype(x.dtype)


class VisionLayer(Layer):
    config: "Vision"

    @nn.compact
    def __call__(self, x: Array, state: State, step: Step) -> tuple[Array, State]:
        c = self.config
        y, state = self._attend(Norm(c, name="input_layernorm")(x, step), state, step)
        x = step.add(x, Norm(c, name="post_attention_layernorm")(y, step))
        y = Norm(c, name="pre_feedforward_layernorm")(x, step)
        gate, up = (Clipped(c, c.inner_size, name=f"{n}_proj")(y, step) for n in ("gate", "up"))
        y = step.backend.activate(c.activation, gate, up, step.live)
        y = Clipped(c, c.hidden_size, name="down_proj")(y, step)
        return step.add(x, Norm(c, name="post_feedforward_layernorm")(y, step)), state

    @nn.nowrap
    def _attend(self, x: Array, state: State, step: Step) -> tuple[Array, State]:
        c, size = self.config, self.config.head_size
        q, k, v = (Clipped(c, width, name=name)(x, step) for name, width in c.qkv_sizes.items())
        q, k = Norm(c, size, name="q_norm")(q, step), Norm(c, size, name="k_norm")(k, step)
        # Each half of a head has a RoPE of its own. Reordered, they are one RoPE over the whole.
        q, k = (y.reshape(len(x), -1, 2, 2, size // 4).swapaxes(2, 3) for y in (q, k))
        v = unit_norm(v, size, c.rms_norm_eps, step)
        q, k, v = (y.reshape(len(x), -1, size) for y in (q, k, v))
        mixed, state = step.context.attend(q, k, v, state, AttentionParams(1.0), step.angles)
        return Clipped(c, c.hidden_size, name="o_proj")(mixed.reshape(len(x), -1), step), state


class Model(Tower):
    LAYER = VisionLayer
    RENAMES = {
        "^(input_proj|position)": r"vision_tower.patch_embedder.\1",
        r"_table\.weight": "_table",
        "^layers": "vision_tower.encoder.layers",
        "^std_": "vision_tower.std_",
        r"\.([qkvo]_(proj|norm))": r".self_attn.\1",
        r"\.((gate|up|down)_proj)": r".mlp.\1",
        "^projection": "embed_vision.embedding_projection",
    }
    TENSORS = r"(vision_tower|embed_vision)\."

    config: "Vision"

    @nn.nowrap
    def embed(self, pixels: Array, places: Places, step: Step) -> Array:
        c, count = self.config, self.config.position_embedding_size
        by_pixel = pixels.reshape(len(pixels), 3, -1).swapaxes(1, 2).reshape(pixels.shape)
        x = Linear(c.patch_values, c.hidden_size, name="input_proj")(2 * by_pixel - 1, step)
        table = Linear(c.hidden_size, 2 * count, name="position_embedding_table")
        across, down = (jnp.minimum(own, count - 1) for own in (places.columns, places.rows))
        return step.add(step.add(table.rows(across, step), table.rows(count + down, step)), x)

    @nn.nowrap
    def angles(self, places: Places) -> Angles:
        size = self.config.head_size // 2
        frequencies = self.config.rope_theta ** -(np.arange(0, size, 2) / size)
        return axial_angles(places.columns, places.rows, frequencies, frequencies)

    @nn.nowrap
    def project(self, outputs: list[Array], step: Step, merged: Step) -> Array:
        c = self.config
        x = average(outputs[-1], c.merge_size) * c.hidden_size**0.5
        if c.standardize:
            bias, scale = (
                parameter(
                    self, name, nn.initializers.constant(first), (c.hidden_size,), role="float32"
                )
                for name, first in (("std_bias", 0), ("std_scale", 1))
            )
            x = (x - bias) * scale
        x = unit_norm(x, c.hidden_size, c.rms_norm_eps, merged)
        return Linear(c.hidden_size, c.text_size, name="projection")(x, merged)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c, mapping = self.config, super().stored(path)
        if path[0] == "position_embedding_table":
            shape = 2, c.position_embedding_size, c.hidden_size
            return ReshapedMapping(mapping.name, as_stored=shape)
        return ReshapedMapping(mapping.name) if path[-1].endswith(("_min", "_max")) else mapping


@dataclass(frozen=True, kw_only=True)
class Vision(VisionConfig):
    TOWER = Model
    PROCESSOR = Processor
    ALIASES = {"hidden_activation": "hidden_act", "pooling_kernel_size": "merge_size"}

    hidden_size: Size = 768
    intermediate_size: Size | None = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size | None = 12
    head_dim: Size | None = 64
    hidden_act: str = "gelu_pytorch_tanh"
    patch_size: Size = 16
    merge_size: Size = 3
    position_embedding_size: Size = 10_240
    rope_theta: Positive
    use_clipped_linears: bool = False
    standardize: bool = False
    is_bidirectional: bool  # whether an image's tokens see each other, in the local layers
    boi_token_id: Count = 255_999
    eoi_token_id: Count = 258_882
    image_token_id: Count = 258_880

    @classmethod
    def from_outer(cls, whole: Fields, text: Config) -> Fields:
        is_bidirectional = whole["text_config"].get("use_bidirectional_attention") == "vision"
        return {"is_bidirectional": is_bidirectional, "rope_theta": rope_theta(whole, 100)}

    def for_processor(self) -> Fields:
        ids = dict.fromkeys(("image_token_id", "placeholder_id"), self.image_token_id)
        return ids | {"start_id": self.boi_token_id, "end_id": self.eoi_token_id}

    def sees_ahead(self, kind: LayerSpec) -> bool:
        return self.is_bidirectional and kind.attention.window is not None
