"""A vision tower: an encoder that turns one tile's patches into input embeddings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jaxllm.batch import Batch
from jaxllm.errors import JaxllmError, first_line
from jaxllm.images.processor import ImageProcessor
from jaxllm.layers.config import Config, Fields, LayerSpec, Size
from jaxllm.layers.context import Angles, Context, Step
from jaxllm.layers.contexts.dense import Dense
from jaxllm.layers.contexts.paged import Paged
from jaxllm.layers.layer import Layer
from jaxllm.models.applying import apply_layer
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.ops.backend import Backend

Array = jax.Array
BLOCK_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class VisionConfig(Config):
    """The fields of `vision_config`, and what the tower needs of the rest of config.json."""

    IS_ENCODER = True
    ROTARY = None  # a tower works out its own angles
    TOWER: ClassVar[type["Tower"]]
    PROCESSOR: ClassVar[type[ImageProcessor]]
    TEXT_PREFIX: ClassVar[str] = "model.language_model."  # of the text model's modules

    vocab_size: Size = 1  # it has none
    patch_size: Size
    merge_size: Size
    text_size: Size  # the text model's hidden size
    # With M-RoPE, how many of the text model's frequencies go by time, by height and by width.
    mrope_section: tuple[int, int, int] | None = None
    processor: Any = None

    @classmethod
    def read_whole(cls, whole: Fields, text: Config, settings: Fields) -> Self:
        """`whole` is config.json, and `settings` are those of the image processor."""
        shared = {key: value for key, value in whole.items() if key.endswith(("_id", "_index"))}
        own = cls.from_outer(whole, text) | {"text_size": text.hidden_size}
        config = cls.read(shared | whole["vision_config"] | own)
        given = {key: value for key, value in settings.items() if value is not None}
        given |= {"patch_size": config.patch_size, "merge_size": config.merge_size}
        try:
            processor = msgspec.convert(given | config.for_processor(), cls.PROCESSOR, strict=False)
        except msgspec.ValidationError as error:
            raise JaxllmError(f"the image processor's settings: {first_line(error)}") from None
        return replace(config, processor=processor)

    @classmethod
    def from_outer(cls, whole: Fields, text: Config) -> Fields:
        """The fields that are not in `vision_config`."""
        raise NotImplementedError

    def for_processor(self) -> Fields:
        """The processor's fields that config.json decides."""
        raise NotImplementedError

    def sees_ahead(self, kind: LayerSpec) -> bool:
        """Whether, in this layer of the text model, an image's tokens all see each other."""
        return False

    @property
    def num_deep_layers(self) -> int:
        """How many of the text model's first layers are each followed by a further embedding."""
        return 0

    @property
    def output_size(self) -> int:
        return self.text_size * (1 + self.num_deep_layers)

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2


class Places(NamedTuple):
    """Where each patch is in its tile."""

    rows: Array
    columns: Array
    grid: Array  # [2] the tile's rows and columns of patches


class Tower(nn.Module):
    """Its patches come token by token, so those that are merged are consecutive."""

    LAYER: ClassVar[type[Layer]] = Layer
    RENAMES: ClassVar[Mapping[str, str]] = {}  # as in Decoder
    TENSORS: ClassVar[str]  # matches the names of the tensors that it must account for

    config: VisionConfig

    @nn.compact
    def __call__(
        self, patches: Array, grid: Array, backend: Backend, dtype: Any, dense: bool, remat: bool
    ) -> Array:
        """uint8 [patches, values] to float32 [tokens, output_size]. Both may end in padding.

        `grid` has the tile's rows and columns of tokens. With `dense`, attention has a gradient.
        """
        c, merge = self.config, self.config.merge_size
        live = (grid.prod() * merge**2).astype(jnp.int32)
        token, within = jnp.divmod(jnp.arange(len(patches), dtype=jnp.int32), merge**2)
        row, column = jnp.divmod(jnp.where(token < grid.prod(), token, 0), grid[1].clip(1))
        places = Places(
            row * merge + within // merge, column * merge + within % merge, grid * merge
        )
        context = _context(backend, dtype, len(patches), live, dense)
        context, state = context.encoding(c.kv_heads, c.head_size)
        step = Step(backend, live, context, self.angles(places))

        scale, shift = c.processor.normalization()
        x, outputs = self.embed(patches.astype(jnp.float32) * scale + shift, places, step), []
        layer = self.LAYER(c, c.kind(0), parent=None)
        for index in range(c.num_hidden_layers):
            x, state = apply_layer(self, f"layers_{index}", layer, x, state, step, remat)
            outputs.append(x)
        return self.project(outputs, step, Step(backend, live // merge**2)).astype(jnp.float32)

    @nn.nowrap
    def embed(self, pixels: Array, places: Places, step: Step) -> Array:
        """The float32 residual stream before the first layer."""
        raise NotImplementedError

    @nn.nowrap
    def angles(self, places: Places) -> Angles | None:
        return None

    @nn.nowrap
    def project(self, outputs: list[Array], step: Step, merged: Step) -> Array:
        """From each layer's output to the embeddings. `merged` counts tokens, and not patches."""
        raise NotImplementedError

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        """Where a parameter is in a checkpoint, by its name less any leading "model."."""
        name = re.sub(r"_(\d+)\.", r".\1.", ".".join(path))
        for pattern, replacement in self.RENAMES.items():
            name = re.sub(pattern, replacement, name)
        return TensorMapping(name)


def rope_theta(whole: Fields, default: float) -> Any:
    """The base of the tower's RoPE, from config.json."""
    own = whole["vision_config"]
    section = own.get("rope_parameters")
    return (section if isinstance(section, dict) else own).get("rope_theta", default)


def axial_angles(first: Array, second: Array, frequencies: Any, others: Any) -> Angles:
    """A RoPE of which half turns by one coordinate, and half by the other."""
    pairs = (first, frequencies), (second, others)
    parts = [x.astype(jnp.float32)[:, None] * np.asarray(own, np.float32) for x, own in pairs]
    angles = jnp.concatenate(parts, axis=1)
    return jnp.cos(angles), jnp.sin(angles)


def average(x: Array, merge_size: int) -> Array:
    """The mean of each token's patches, which are added in one order on any device."""
    patches = x.reshape(-1, merge_size**2, x.shape[1])
    return sum((patches[:, i] for i in range(1, merge_size**2)), patches[:, 0]) / merge_size**2


def _context(backend: Backend, dtype: Any, size: int, live: Array, dense: bool) -> Context:
    if dense:
        return Dense(backend, size, live[None])
    index, lengths = jnp.arange(size, dtype=jnp.int32), live[None]
    tables = jnp.zeros((1, 1), jnp.int32)  # `encoding` makes its own
    batch = Batch(index, index, index, jnp.pad(lengths, (1, 0)), lengths, tables, BLOCK_SIZE)
    return Paged(backend, jnp.dtype(dtype), batch)
