"""Runs the vision tower for `generate` and `score`, and gives each row its images' embeddings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.batch import ImageInputs
from jaxllm.errors import ArgumentError
from jaxllm.images.arrays import Images
from jaxllm.models.decoder import Decoder, Params

Array = jax.Array


class RowImages(NamedTuple):
    """Axis 0 of every array is the row, so that rows can be divided, repeated and chosen."""

    embeddings: Array  # [rows, L, size]
    is_image: Array  # [rows, L]
    rope_offsets: Array  # [rows, L, 3]; any later position has the last one's
    spans: Array | None  # [rows, spans, 2], if an image's tokens all see each other

    def inputs(self, owners: Array, positions: Any) -> ImageInputs:
        """For tokens of these rows, at these positions."""
        count, width = self.is_image.shape
        places = owners * width + jnp.minimum(positions, width - 1)
        rows = jnp.where(self.is_image.ravel()[places] & (positions < width), places, -1)
        spans = None
        if self.spans is not None:
            seqs = jnp.arange(count, dtype=jnp.int32).repeat(self.spans.shape[1])
            spans = jnp.column_stack([seqs, self.spans.reshape(-1, 2)])
        offsets = self.rope_offsets.reshape(-1, 3)[places]
        return ImageInputs(rows, self.embeddings.reshape(count * width, -1), offsets, spans)

    def after(self, counts: Array, width: int) -> "RowImages":
        """The same images in rows of this width, in which `counts` other tokens come first."""
        given = self.is_image.shape[1]
        places = jnp.arange(width) - counts[:, None]
        own = jnp.arange(len(places))[:, None], places.clip(0, given - 1)
        return RowImages(
            self.embeddings[own],
            self.is_image[own] & (places == own[1]),
            jnp.where(places[..., None] < 0, 0, self.rope_offsets[own]),
            None if self.spans is None else self.spans + counts[:, None, None],
        )


def check_images(model: Decoder, images: Any, shape: tuple[int, ...]) -> None:
    """`shape` is that of the ids. They may have samples of each prompt, and go on past its end."""
    vision = model.config.vision
    if images is None:
        return
    if not isinstance(images, Images):
        kind = type(images).__name__
        raise ArgumentError(f"images is a {kind}; expected those of tokenizer.batch_with_images")
    if vision is None or images.patches.shape[-1] != vision.patch_values:
        raise ArgumentError("images needs the vision-language model that they were processed for")
    count, width = images.rows.shape
    if len(shape) < 2 or shape[0] != count or shape[-1] < width:
        raise ArgumentError(
            f"ids has shape {shape}, and images is for {count} prompts of {width} positions"
        )


def encode_images(
    model: Decoder, params: Params, images: Images, samples: int, **how: bool
) -> RowImages:
    """Each prompt's row is repeated for its `samples`. `how` is for `Decoder.encode_tile`."""
    tower = {"params": {"vision": params["vision"]}}

    def encode(tile: list[Array]) -> Array:
        own: Any = model.apply(tower, tile[0][0], tile[1][0], method="encode_tile", **how)
        return jnp.asarray(own)[None]

    encoded = model.backend.map_chunks(encode, [images.patches, images.grids], 1)
    embeddings = encoded.reshape(-1, encoded.shape[-1])[images.rows.clip(0)]
    sees_ahead = any(map(model.config.vision.sees_ahead, model.config.kinds))
    spans = images.spans if sees_ahead else None
    own = RowImages(embeddings, images.rows >= 0, images.rope_offsets, spans)
    repeated: RowImages = jax.tree.map(lambda x: jnp.repeat(x, samples, axis=0), own)
    return repeated
