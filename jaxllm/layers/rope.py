"""Rotary position embeddings: each kind of scaling is a way to choose the frequencies."""

import logging
import math
from collections.abc import Mapping
from typing import Annotated, Any, get_args

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxllm.batch import Ints
from jaxllm.errors import JaxllmError, brief

log = logging.getLogger(__name__)

Positive = Annotated[float, msgspec.Meta(gt=0)]
Floats = NDArray[np.float64]


class DefaultRope(msgspec.Struct, frozen=True, kw_only=True, tag_field="rope_type", tag="default"):
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]

    def frequencies(self, size: int) -> Floats:
        """Returns the radians per position of each pair of features, [size / 2]."""
        return self.rope_theta ** -(np.arange(0, size, 2, dtype=np.float64) / size)

    def frequencies_at(self, size: int, lengths: jax.Array) -> Any:
        """Returns the frequencies for tokens whose sequences have these lengths [tokens, 1]."""
        return self.frequencies(size).astype(np.float32)

    def cos_sin(
        self, positions: Ints, lengths: jax.Array, size: int
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the cosines and the sines of the tokens' angles, each [tokens, size / 2].

        For M-RoPE, `positions` is [tokens, size / 2] too.
        """
        frequencies = self.frequencies_at(size, lengths[:, None])
        angles = jnp.asarray(positions, jnp.float32).reshape(len(positions), -1) * frequencies
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)

    @property
    def amplitude(self) -> float:
        return 1

    @property
    def short_length(self) -> int | None:
        """The length beyond which a sequence gets other frequencies."""
        return None

    @property
    def switches(self) -> bool:
        """Whether a sequence that grows past `short_length` must be recomputed."""
        return False

    def context_length(self, stated: int) -> int:
        """Returns the usable context length.

        With some scalings, a checkpoint states the length that it had before the scaling.
        """
        return stated

    def check(self, size: int, head_size: int) -> None:
        if size % 2 or not 2 < size <= head_size:
            raise ValueError(f"rotary embeddings cannot turn {size} of {head_size} features")


class LinearRope(DefaultRope, frozen=True, tag="linear"):
    factor: Positive

    def frequencies(self, size: int) -> Floats:
        return super().frequencies(size) / self.factor

    def context_length(self, stated: int) -> int:
        return int(stated * self.factor)


class ProportionalRope(DefaultRope, frozen=True, tag="proportional"):
    """Only the highest frequencies turn. They are those of a RoPE over the whole head."""

    partial_rotary_factor: Positive = 1
    factor: Positive = 1

    def frequencies(self, size: int) -> Floats:
        turns = np.arange(size // 2) < int(self.partial_rotary_factor * size // 2)
        return np.where(turns, super().frequencies(size) / self.factor, 0)


class DynamicRope(DefaultRope, frozen=True, tag="dynamic"):
    """Dynamic NTK scaling, which raises theta as a sequence outgrows the trained length.

    With `alpha`, it raises theta by a fixed amount.
    """

    max_position_embeddings: int
    factor: Positive = 1
    alpha: Positive | None = None

    def frequencies_at(self, size: int, lengths: jax.Array) -> Any:
        base, powers = self.frequencies(size), -np.arange(0, size, 2) / (size - 2)
        if self.alpha:
            return (base * self.alpha**powers).astype(np.float32)
        excess = jnp.maximum(lengths - self.max_position_embeddings, 0).astype(jnp.float32)
        alpha = 1 + excess * (self.factor / self.max_position_embeddings)
        return base.astype(np.float32) * alpha ** powers.astype(np.float32)

    @property
    def short_length(self) -> int | None:
        return None if self.alpha else self.max_position_embeddings

    def context_length(self, stated: int) -> int:
        return stated if self.alpha else int(stated * self.factor)


class Llama3Rope(DefaultRope, frozen=True, tag="llama3"):
    """Llama 3's scaling, which divides the low frequencies and keeps the high ones.

    Those in between are blended.
    """

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def frequencies(self, size: int) -> Floats:
        base = super().frequencies(size)
        turns = base * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return base * (kept + (1 - kept) / self.factor)


class _Extended(DefaultRope, frozen=True, kw_only=True, tag="extended"):
    max_position_embeddings: int
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)]
    factor: Positive | None = None
    attention_factor: Positive | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class YarnRope(_Extended, frozen=True, tag="yarn"):
    """YaRN, which blends linearly in a frequency's index, and also sharpens attention."""

    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def frequencies(self, size: int) -> Floats:
        turns = np.array([self.beta_fast, self.beta_slow])
        periods = self.original_max_position_embeddings / (2 * np.pi * turns)
        low, high = size / 2 * np.log(periods) / np.log(self.rope_theta)
        if self.truncate:
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        slowed = np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1)
        frequencies: Floats = super().frequencies(size) * (1 - slowed + slowed / self.stretch)
        return frequencies

    @property
    def amplitude(self) -> float:
        growth = 0.1 * math.log(max(self.stretch, 1))
        if self.mscale and self.mscale_all_dim and not self.attention_factor:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth

    def context_length(self, stated: int) -> int:
        return max(stated, int(self.original_max_position_embeddings * self.stretch))


class LongRope(_Extended, frozen=True, tag="longrope"):
    """LongRoPE, which divides each frequency by a factor of its own.

    There is one list of factors for short sequences, and one for long ones.
    """

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]

    def frequencies_at(self, size: int, lengths: jax.Array) -> Any:
        factors = np.array([self.long_factor, self.short_factor])
        long, short = (self.frequencies(size) / factors).astype(np.float32)
        return jnp.where(lengths > self.original_max_position_embeddings, long, short)

    @property
    def amplitude(self) -> float:
        growth = math.log(max(self.stretch, 1), self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + growth)

    @property
    def short_length(self) -> int | None:
        return self.original_max_position_embeddings

    @property
    def switches(self) -> bool:
        return True

    def check(self, size: int, head_size: int) -> None:
        super().check(size, head_size)
        if not len(self.short_factor) == len(self.long_factor) == size // 2:
            raise ValueError(f"short_factor and long_factor must each have {size // 2} numbers")


Rope = DefaultRope | LinearRope | ProportionalRope | DynamicRope | Llama3Rope | YarnRope | LongRope
ROPE_TYPES = {rope.__struct_config__.tag: rope for rope in get_args(Rope)}
# In a RoPE's own section, these would change the result.
UNSUPPORTED = ("mrope_section", "short_mscale", "long_mscale", "llama_4_scaling_beta")


def rope_fields(config: Mapping[str, Any], theta: float = 10_000) -> dict[str, Any]:
    """Reads RoPE's settings from `rope_parameters`, or from `rope_theta` and `rope_scaling`.

    Keys that transformers does not read are logged and left out.
    """
    stated: dict[str, Any] = {}
    rope_type = "default"
    for key in ("rope_parameters", "rope_scaling"):
        section = config.get(key) or {}
        if not isinstance(section, dict):
            raise JaxllmError(f"config.json: {key} must be an object, not {brief(section)}")
        for name, value in section.items():
            if name in UNSUPPORTED or isinstance(value, dict):
                raise JaxllmError(f"config.json sets {key}.{name:.100}, which is not supported")
        stated |= {name: value for name, value in section.items() if value is not None}
        if named := section.get("rope_type") or section.get("type"):
            rope_type = named
        elif any(section.get(name) for name in ("factor", "long_factor")):
            raise JaxllmError(f"config.json: {key} has a factor, and no rope_type to go with it")
    if str(rope_type) not in ROPE_TYPES:
        raise JaxllmError(
            f"config.json asks for RoPE type {brief(rope_type)}; supported: {', '.join(ROPE_TYPES)}"
        )
    known = {*ROPE_TYPES[rope_type].__struct_fields__, "type", "rope_type", "partial_rotary_factor"}
    known.discard("max_position_embeddings")
    if unknown := sorted(stated.keys() - known):
        log.warning(
            "RoPE of type %r has no setting %s; ignored, as by transformers",
            rope_type,
            ", ".join(map(brief, unknown)),
        )
    length = config.get("max_position_embeddings", 2048)
    fields = {"rope_theta": config.get("rope_theta", theta)}
    fields |= dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), length)
    fields |= {name: stated[name] for name in stated.keys() & known} | {"rope_type": rope_type}
    if original := config.get("original_max_position_embeddings"):
        fields["original_max_position_embeddings"] = original
    share = fields.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    if rope_type == "proportional":
        return {"rope": fields | {"partial_rotary_factor": share}, "partial_rotary_factor": 1}
    return {"rope": fields, "partial_rotary_factor": share}


def without_keys(config: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Returns the config with these keys taken out of RoPE's section."""
    sections = {name: config.get(name) for name in ("rope_parameters", "rope_scaling")}
    return dict(config) | {
        name: {key: value for key, value in section.items() if key not in keys}
        for name, section in sections.items()
        if isinstance(section, dict)
    }


def for_text(config: Mapping[str, Any]) -> dict[str, Any]:
    """A text token has one position on all three axes of M-RoPE, which is then plain RoPE."""
    return without_keys(config, "mrope_section", "mrope_interleaved")


def mrope_positions(
    positions: Ints, offsets: Ints, section: tuple[int, int, int], size: int
) -> jax.Array:
    """[tokens, size / 2] each token's position for each frequency. The axes take turns at those."""
    index = np.arange(size // 2)
    axes = np.where(index < 3 * np.array(section)[index % 3], index % 3, 0)
    return jnp.asarray(positions)[:, None] + jnp.asarray(offsets)[:, axes]
