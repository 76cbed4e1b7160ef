"""What the kernels need to know about a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuInfo:
    capability: int  # 80 for compute capability 8.0
    cores: int  # streaming multiprocessors
