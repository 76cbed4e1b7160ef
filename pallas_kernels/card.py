"""Card: what the kernels need to know about a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    capability: int  # 80 for compute capability 8.0
    cores: int  # streaming multiprocessors
