"""Qwen3: each head's queries and keys are normalised."""

from dataclasses import dataclass

from jaxllm.layers.config import OTHER_MODALITIES, Config, Size
from jaxllm.models.decoder import TEXT_PREFIXES, Decoder
from jaxllm.models.families.qwen2 import QwenConfig


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(QwenConfig):
    QK_NORM = "heads"
    UNUSED_TENSORS = (*Config.UNUSED_TENSORS, OTHER_MODALITIES)

    head_dim: Size | None = 128


class Model(Decoder):
    CONFIG = Qwen3Config
    PREFIXES = TEXT_PREFIXES
