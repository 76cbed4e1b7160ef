"""Memory policies for a Mac, whose GPU shares the RAM."""

import logging
from collections.abc import Sequence
from typing import Any

import psutil

from jaxllm.ops.memory import HostMemory, PoolSizer, free_device_bytes, free_host_bytes
from jaxllm.ops.planning import fit

log = logging.getLogger(__name__)

GPU_SHARE = 2 / 3  # of unified memory: the least that macOS lets the GPU keep resident
POOL_SHARE = 0.25  # a pool that is allocated at once leaves the rest to other programs
# A growing pool starts at no more than this share of the weights' size, and with no fewer tokens.
FIRST_SHARE, FIRST_TOKENS = 1 / 16, 1024


class UnifiedMemory(HostMemory):
    """The policy for a plugin that updates a donated array in place."""

    def usable_bytes(
        self, devices: Sequence[Any], utilization: float, reserved: bool = False, resident: int = 0
    ) -> int:
        most = free_device_bytes(devices)
        if most is None:
            most = int(GPU_SHARE * psutil.virtual_memory().total)
        return int(utilization * min(free_host_bytes(devices), most)) + resident

    def default_blocks(self, fitting: int) -> int:
        return int(self.stable_blocks(fitting) * POOL_SHARE)

    def evictable_bytes(self, usable: int) -> int:
        return usable


class GrowingPool(UnifiedMemory):
    """The policy for a plugin that copies an array to update it.

    There every step pays for the whole pool, so the device holds only as much of it as the
    scheduler has reached. Each new size needs its own programs.
    """

    pool_copies = 3  # with two steps pending
    pool_description = "grows as it is needed"

    def default_blocks(self, fitting: int) -> int:
        return self.stable_blocks(fitting)

    def first_blocks(self, num_blocks: int, block_size: int, weights_in_blocks: float) -> int:
        share = int(weights_in_blocks * FIRST_SHARE) or 1
        return min(max(1 << share.bit_length() - 1, -(-FIRST_TOKENS // block_size)), num_blocks)

    def pool_sizer(self, first_blocks: int) -> PoolSizer:
        """The pool shrinks only to sizes that it has had, so that only growth compiles."""
        sizes = [first_blocks]

        def size_for(needed: int) -> int:
            if needed > sizes[-1]:
                log.info("The cache grows: a pool now has %s blocks", f"{needed:,}")
                sizes.append(needed)
            return fit(sizes, needed)

        return size_for

    def donate(self, argnums: tuple[int, ...]) -> tuple[int, ...]:
        return ()
