"""Finds out how much of the device's memory the engine may use."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import psutil
from jax._src import xla_bridge

from jaxllm import host

FRACTION = "XLA_CLIENT_MEM_FRACTION"
FRACTIONS = (FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION")
GPU_SHARE = 2 / 3  # of unified memory: the least that macOS lets the GPU keep resident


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


@dataclass(frozen=True)
class Device:
    is_cpu: bool
    usable_bytes: int

    @classmethod
    def measure(cls, platform: str, share: float, shares_memory: bool = False) -> Self:
        """With `share` of what is free in JAX's reservation, or of the available RAM."""
        stats, free = memory_stats(jax.devices(platform)[0]), host.available_memory()
        limit = stats.get("bytes_limit", 0) if platform != "cpu" else 0
        own = limit - stats.get("bytes_in_use", 0)
        if shares_memory:
            most = own if limit > 0 else GPU_SHARE * psutil.virtual_memory().total
            return cls(False, int(share * min(free, most)))
        return cls(platform == "cpu", int(share * (own if limit > 0 else free)))


def memory_stats(device: Any) -> dict[str, int]:
    """Empty where the plugin keeps none."""
    try:
        return device.memory_stats() or {}
    except RuntimeError:
        return {}
