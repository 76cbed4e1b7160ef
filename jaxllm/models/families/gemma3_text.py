"""Gemma 3: Gemma 2 with normalised heads, and five local layers, with their own RoPE, in six."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxllm.layers.config import OTHER_MODALITIES, Config, Size
from jaxllm.layers.rope import Positive
from jaxllm.layers.windows import LocalRopeConfig
from jaxllm.models.decoder import TEXT_PREFIXES
from jaxllm.models.families import gemma2


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(gemma2.Gemma2Config, LocalRopeConfig):
    QK_NORM = "heads"
    THETA = 1e6
    ONLY: ClassVar[Mapping[str, tuple[Any, ...]]] = {"attn_logit_softcapping": ()}
    UNUSED_TENSORS = (*Config.UNUSED_TENSORS, OTHER_MODALITIES)

    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 6

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings  # which includes the scaling


class Model(gemma2.Model):
    CONFIG = Gemma3Config
    PREFIXES = TEXT_PREFIXES
