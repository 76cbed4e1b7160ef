"""OLMo 3: OLMo 2 in which three layers in four have a window, and no RoPE scaling."""

from dataclasses import dataclass
from typing import Any

from jaxllm.layers.config import Count, Fields
from jaxllm.layers.windows import LocalRopeConfig
from jaxllm.models.families import olmo2


@dataclass(frozen=True, kw_only=True)
class Olmo3Config(olmo2.Olmo2Config, LocalRopeConfig):
    THETA = 500_000

    sliding_window: Count | None = 4096

    @classmethod
    def local_theta(cls, given: Fields) -> Any:
        return given.get("rope_theta", cls.THETA)

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0


class Model(olmo2.Model):
    CONFIG = Olmo3Config
