"""Qwen2 and 2.5: biases on queries, keys and values, and a window that is off unless asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import flax.linen as nn

from jaxllm.layers.config import Count, Fields, Size
from jaxllm.layers.windows import WindowConfig
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping


@dataclass(frozen=True, kw_only=True)
class QwenConfig(WindowConfig):
    max_position_embeddings: Size = 32_768
    sliding_window: Count | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28  # how many leading layers have no window

    def slides(self, index: int) -> bool:
        return index >= self.max_window_layers

    def is_local(self, index: int) -> bool:
        return self.use_sliding_window and super().is_local(index)


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(QwenConfig):
    attention_bias: bool = True
    may_lack_biases: bool = False

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """transformers gives every Qwen2 biases, which are zero if the checkpoint has none."""
        biases = {"attention_bias": True, "may_lack_biases": not given.get("attention_bias", True)}
        return super().complete(given | biases)

    @property
    def output_bias(self) -> bool:
        return False


class Model(Decoder):
    CONFIG = Qwen2Config
    config: Qwen2Config

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        optional = self.config.may_lack_biases and path[-1] == "bias"
        return replace(super().stored(path), optional=optional)
