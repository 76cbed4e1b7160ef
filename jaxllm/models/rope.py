"""Rotary position embeddings: each kind of scaling is a way to choose the frequencies."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxllm.batch import Ints
from jaxllm.errors import JaxllmError

Positive = Annotated[float, msgspec.Meta(gt=0)]


class DefaultRope(msgspec.Struct, frozen=True, tag_field="rope_type", tag="default"):
    rope_theta: Positive

    def frequencies(self, head_dim: int) -> NDArray[np.float64]:
        """Radians per position, [head_dim / 2]."""
        return self.rope_theta ** -(np.arange(0, head_dim, 2, dtype=np.float64) / head_dim)

    def cos_sin(self, positions: Ints, head_dim: int) -> tuple[jax.Array, jax.Array]:
        """Each [tokens, head_dim / 2]."""
        frequencies = self.frequencies(head_dim).astype(np.float32)
        angles = jnp.asarray(positions, jnp.float32)[:, None] * frequencies
        return jnp.cos(angles), jnp.sin(angles)


class LinearRope(DefaultRope, frozen=True, tag="linear"):
    factor: Positive

    def frequencies(self, head_dim: int) -> NDArray[np.float64]:
        return super().frequencies(head_dim) / self.factor


class Llama3Rope(DefaultRope, frozen=True, tag="llama3"):
    """Slows the waves that turn only a few times in the original context, and blends between."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def frequencies(self, head_dim: int) -> NDArray[np.float64]:
        base = super().frequencies(head_dim)
        turns = base * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return base * (kept + (1 - kept) / self.factor)


Rope = DefaultRope | LinearRope | Llama3Rope


def rope_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """A Rope's fields, from `rope_parameters` or from the older `rope_theta` and `rope_scaling`."""
    fields = {"rope_theta": config.get("rope_theta", 10_000)}
    for key in ("rope_parameters", "rope_scaling"):
        section = config.get(key, {})
        if not isinstance(section, dict):
            raise JaxllmError(f"config.json: {key} must be an object, not {section!r}")
        fields |= {name: value for name, value in section.items() if value is not None}
        if kind := section.get("rope_type") or section.get("type"):
            fields["rope_type"] = kind
    kinds = [rope.__struct_config__.tag for rope in get_args(Rope)]
    if fields.setdefault("rope_type", "default") not in kinds:
        raise JaxllmError(
            f"config.json asks for RoPE type {fields['rope_type']!r}; supported: {', '.join(kinds)}"
        )
    return fields
