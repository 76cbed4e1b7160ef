"""What the kernels need to know about a GPU."""

from dataclasses import dataclass

# The most shared memory that one program may use, in KiB, by compute capability.
SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
LEAST_SHARED_KIB = 99  # which the cards for desktops have


@dataclass(frozen=True)
class GpuInfo:
    capability: int  # 80 for compute capability 8.0
    cores: int  # streaming multiprocessors

    @property
    def shared_bytes(self) -> int:
        return 1024 * SHARED_KIB.get(self.capability, LEAST_SHARED_KIB)
