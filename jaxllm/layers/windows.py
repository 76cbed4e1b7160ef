"""The configs of families in which layers may use sliding-window attention."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxllm.layers.config import Config, Count, Fields, LayerSpec
from jaxllm.layers.rope import Rope, rope_fields


@dataclass(frozen=True, kw_only=True)
class WindowConfig(Config):
    sliding_window: Count | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def slides(self, index: int) -> bool:
        """Whether the layer has a sliding window, if the config has no `layer_types`."""
        return True

    def is_local(self, index: int) -> bool:
        if self.layer_types is None:
            return self.slides(index)
        return self.layer_types[index] == "sliding_attention"

    def kind(self, index: int) -> LayerSpec:
        kind, window = super().kind(index), self.sliding_window if self.is_local(index) else None
        binds = window and window < self.context_length
        return replace(kind, attention=replace(kind.attention, window=window if binds else None))


@dataclass(frozen=True, kw_only=True)
class LocalRopeConfig(WindowConfig):
    """The layers with a window have a RoPE of their own, which by default is not scaled."""

    local_rope: Rope | None = None

    @classmethod
    def local_theta(cls, given: Fields) -> Any:
        return given.get("rope_local_base_freq", 10_000)

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """`rope_parameters` may have a section for each type of layer."""
        sections, local = given.get("rope_parameters"), {"rope_theta": cls.local_theta(given)}
        if isinstance(sections, dict) and {"full_attention", "sliding_attention"} & set(sections):
            given = given | {"rope_parameters": sections.get("full_attention")}
            local["rope_parameters"] = sections.get("sliding_attention")
        return super().complete(given) | {"local_rope": rope_fields(local)["rope"]}

    def kind(self, index: int) -> LayerSpec:
        rope = self.local_rope if self.is_local(index) else self.rope
        return replace(super().kind(index), rope=rope)
