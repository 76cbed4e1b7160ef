"""What a decoder's forward pass does with its ImageInputs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxllm.batch import ImageInputs, Ints
from jaxllm.layers.config import LayerSpec
from jaxllm.layers.context import Context
from jaxllm.layers.rope import mrope_positions
from jaxllm.models.vision.tower import VisionConfig


@dataclass(frozen=True)
class ImageEffects:
    """Without a tower or without inputs, each method returns what it is given."""

    vision: VisionConfig | None
    inputs: ImageInputs | None

    def positions(self, positions: Ints, rotary_size: int) -> Ints:
        """As RoPE takes them."""
        section = self.vision.mrope_section if self.vision else None
        if section is None or self.inputs is None or self.inputs.rope_offsets is None:
            return positions
        return mrope_positions(positions, self.inputs.rope_offsets, section, rotary_size)

    def context(self, context: Context, kind: LayerSpec) -> Context:
        if self.inputs is None or self.inputs.spans is None:
            return context
        sees_ahead = self.vision is not None and self.vision.sees_ahead(kind)
        return context.with_spans(self.inputs.spans) if sees_ahead else context

    def residual(self, x: jax.Array, depth: int) -> jax.Array:
        """The stream after `depth` layers. An image's first embedding replaces its token's own.

        Any further ones are added, which Qwen calls DeepStack.
        """
        if self.vision is None or self.inputs is None or self.inputs.embeddings is None:
            return x
        if depth > self.vision.num_deep_layers:
            return x
        rows, width = jnp.asarray(self.inputs.rows), x.shape[1]
        own = self.inputs.embeddings[rows.clip(0), depth * width : (depth + 1) * width]
        return jnp.where(rows[:, None] < 0, x, x + own if depth else own)
