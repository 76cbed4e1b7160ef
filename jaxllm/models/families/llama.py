"""Llama 1 to 3, SmolLM 1 and 2, and SmolVLM's text model. The shared decoder is Llama's."""

from dataclasses import dataclass

from jaxllm.layers.config import OTHER_MODALITIES, Config
from jaxllm.models.decoder import TEXT_PREFIXES, Decoder


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    UNUSED_TENSORS = (*Config.UNUSED_TENSORS, OTHER_MODALITIES)


class Model(Decoder):
    CONFIG = LlamaConfig
    PREFIXES = TEXT_PREFIXES
