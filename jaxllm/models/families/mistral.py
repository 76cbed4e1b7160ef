"""Mistral: Llama with a sliding window, unless its config says null."""

from dataclasses import dataclass

from jaxllm.layers.config import OTHER_MODALITIES, Config, Size
from jaxllm.layers.windows import WindowConfig
from jaxllm.models.decoder import TEXT_PREFIXES, Decoder


@dataclass(frozen=True, kw_only=True)
class MistralConfig(WindowConfig):
    UNUSED_TENSORS = (*Config.UNUSED_TENSORS, OTHER_MODALITIES)

    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096


class Model(Decoder):
    CONFIG = MistralConfig
    PREFIXES = TEXT_PREFIXES
