"""Mistral: Llama with a sliding window, unless its config says null."""

from dataclasses import dataclass

from jaxllm.layers.config import Size, WindowConfig
from jaxllm.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class MistralConfig(WindowConfig):
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096


class Model(Decoder):
    CONFIG = MistralConfig
