"""A decoder's sizes and settings, read from the fields of a Hugging Face config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from jaxllm.errors import JaxllmError
from jaxllm.models.rope import LinearRope, Rope, rope_fields
from jaxllm.ops.backend import Scoring

Size = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Config:
    """Fields have their config.json names."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    rms_norm_eps: float
    rope: Rope
    max_position_embeddings: Size = 2048
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is not a multiple of "
                f"num_key_value_heads ({self.kv_heads})"
            )
        if self.head_size % 2:
            raise ValueError(f"rotary embeddings need an even head size, not {self.head_size}")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def context_length(self) -> int:
        """Checkpoints with linear scaling state the length that they had before it."""
        stretch = self.rope.factor if isinstance(self.rope, LinearRope) else 1
        return int(self.max_position_embeddings * stretch)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.head_size**-0.5)


# Settings that change a model's output, with the only values that the layers implement.
_IMPLEMENTED = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
}


def read_config(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> Config:
    """Null counts as absent, and the family's `defaults` fill in."""
    given = {**defaults, **{key: value for key, value in fields.items() if value is not None}}
    try:
        rope = rope_fields(given)
        for key, value in (given | rope).items():
            if key in _IMPLEMENTED and value not in _IMPLEMENTED[key]:
                raise JaxllmError(f"config.json sets {key} to {value!r}, which is not supported")
        return msgspec.convert(given | {"rope": rope}, Config, strict=False)
    except msgspec.ValidationError as error:
        raise JaxllmError(f"config.json: {error}") from None
