"""Starts JAX, and finds out how much of the device's memory the engine may use."""

import os
from dataclasses import dataclass
from typing import Self

import jax
from jax._src import xla_bridge

from jaxllm import host

FRACTION = "XLA_CLIENT_MEM_FRACTION"
FRACTIONS = (FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION")


def start_jax(utilization: float) -> bool:
    """Has JAX reserve this share of a GPU, in place of its usual three quarters.

    Returns whether it did: JAX may be running already, or the user may have chosen a share.
    """
    if xla_bridge.backends_are_initialized() or any(name in os.environ for name in FRACTIONS):
        return False
    os.environ[FRACTION] = str(utilization)
    try:
        return jax.default_backend() == "gpu"
    finally:
        del os.environ[FRACTION]


@dataclass(frozen=True)
class Device:
    is_cpu: bool
    usable_bytes: int

    @classmethod
    def measure(cls, platform: str, share: float) -> Self:
        """With `share` of what is free in JAX's reservation, or of the available RAM."""
        stats = jax.devices(platform)[0].memory_stats() or {}
        if platform != "cpu" and "bytes_limit" in stats:
            return cls(False, int(share * (stats["bytes_limit"] - stats.get("bytes_in_use", 0))))
        return cls(platform == "cpu", int(share * host.available_memory()))
