"""Memory policies: how much of a device's memory the engine may use, and how the pool takes it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax._src import xla_bridge

from jaxllm import host

FRACTION = "XLA_CLIENT_MEM_FRACTION"
FRACTIONS = (FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION")
# An accelerator needs this for libraries' workspaces, and for the gaps that its allocator leaves.
SLACK_BYTES = 256 * 10**6
# The compiler, its programs and the server add this to the process after the plan is made.
RUNTIME_BYTES = 300 * 10**6
# On a CPU the pool shares RAM with everything else and takes it only when written, so cached
# prefixes that nobody is using may keep no more than this share of it.
EVICTABLE_SHARE = 0.1

# Given how many blocks a step needs, it returns how many the device should hold for that step.
PoolSizer = Callable[[int], int]


class MemoryPolicy:
    """The policy of an accelerator with its own memory. Other devices override parts of it."""

    pool_copies = 1  # how many copies of the pool may exist at one time
    pool_description = "is allocated once"
    stable_bits = 8  # the leading bits of the free memory that are the same at every start

    def usable_bytes(
        self, devices: Sequence[Any], utilization: float, reserved: bool = False, resident: int = 0
    ) -> int:
        """How much the weights and the cache may take on each of the `devices`.

        `reserved` is what `reserving` gave. `resident` counts the bytes of weights that are on a
        device already.
        """
        share = 1 if reserved and devices[0].platform == "gpu" else utilization
        free = free_device_bytes(devices)
        return int(share * (free_host_bytes(devices) if free is None else free)) + resident

    def overhead_bytes(self, swap: int, estimate: int, measure: Callable[[], int | None]) -> int:
        """How much to set aside beside the weights and the pool.

        `swap` is the swap space, and `estimate` a generous bound on a step's temporaries. `measure`
        compiles the largest step to find their real size.
        """
        return (measure() or estimate) + SLACK_BYTES

    def stable_blocks(self, fitting: int) -> int:
        """How many of the `fitting` blocks the next start is likely to have room for too.

        A pool of a new size would miss the compile cache.
        """
        dropped_bits = max(fitting.bit_length() - self.stable_bits, 0)
        return fitting >> dropped_bits << dropped_bits

    def default_blocks(self, fitting: int) -> int:
        """How many of the `fitting` blocks the pool takes, unless one sequence needs more."""
        return self.stable_blocks(fitting)

    def evictable_bytes(self, usable: int) -> int:
        """How much cached prefixes may keep while no sequence uses them."""
        return usable

    def first_blocks(self, num_blocks: int, block_size: int, weights_in_blocks: float) -> int:
        """How many of the pool's blocks the device holds at first.

        `weights_in_blocks` is the size of the weights, as a multiple of a block's.
        """
        return num_blocks

    def pool_sizer(self, first_blocks: int) -> PoolSizer:
        return lambda _needed: first_blocks

    def donate(self, argnums: tuple[int, ...]) -> tuple[int, ...]:
        """Which to donate, of the arguments that a program could update in place."""
        return argnums


class HostMemory(MemoryPolicy):
    """The policy of a CPU, whose pool is in RAM."""

    stable_bits = 3

    def usable_bytes(
        self, devices: Sequence[Any], utilization: float, reserved: bool = False, resident: int = 0
    ) -> int:
        return int(utilization * free_host_bytes(devices))

    def overhead_bytes(self, swap: int, estimate: int, measure: Callable[[], int | None]) -> int:
        return swap + estimate + RUNTIME_BYTES

    def evictable_bytes(self, usable: int) -> int:
        return int(usable * EVICTABLE_SHARE)


@contextlib.contextmanager
def reserving(utilization: float) -> Iterator[bool]:
    """If JAX starts in the block, it reserves this share of a GPU, not its usual three quarters.

    Yields whether it will: JAX may be running already, or the user may have chosen a share.
    """
    if xla_bridge.backends_are_initialized() or any(name in os.environ for name in FRACTIONS):
        yield False
        return
    os.environ[FRACTION] = str(utilization)
    try:
        yield True
    finally:
        del os.environ[FRACTION]


def free_host_bytes(devices: Sequence[Any]) -> int:
    """Each device's even share of the available RAM."""
    return host.available_memory() // len(devices)


def free_device_bytes(devices: Sequence[Any]) -> int | None:
    """The least that is free in JAX's reservation on any device, or None if they do not tell."""
    stats = list(map(memory_stats, devices))
    if stats[0].get("bytes_limit", 0) <= 0:
        return None
    return min(each.get("bytes_limit", 0) - each.get("bytes_in_use", 0) for each in stats)


def memory_stats(device: Any) -> dict[str, int]:
    """The device's counters, which are empty if its plugin keeps none."""
    try:
        return device.memory_stats() or {}
    except RuntimeError:
        return {}
