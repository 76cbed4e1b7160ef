"""SmolLM3: Llama in which every fourth layer has no positions."""

from dataclasses import dataclass, replace

from jaxllm.layers.config import LayerSpec, Size
from jaxllm.layers.windows import WindowConfig
from jaxllm.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(WindowConfig):
    THETA = 2e6

    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: tuple[int, ...] | None = None  # despite the name, 1 where a layer has RoPE
    no_rope_layer_interval: Size = 4

    def turns(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[index])

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and not self.turns(index)

    def kind(self, index: int) -> LayerSpec:
        return replace(super().kind(index), rope=self.rope if self.turns(index) else None)


class Model(Decoder):
    CONFIG = SmolLM3Config
