"""Finds out how much of the device's memory the engine may use."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import psutil
from jax._src import xla_bridge
from jax.sharding import Mesh

from jaxllm import host
from jaxllm.distributed.sharding import MODEL, check_size, workable_sizes
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder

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
    def measure(
        cls, platform: str, share: float, shares_memory: bool = False, mesh: Mesh | None = None
    ) -> Self:
        """With `share` of what is free in JAX's reservation, or of the available RAM.

        For a mesh, it is what each of this process's devices can have.
        """
        devices = mesh.local_devices if mesh else jax.local_devices(backend=platform)[:1]
        stats, free = list(map(memory_stats, devices)), host.available_memory() // len(devices)
        limit = stats[0].get("bytes_limit", 0) if platform != "cpu" else 0
        own = min(each.get("bytes_limit", 0) - each.get("bytes_in_use", 0) for each in stats)
        if shares_memory:
            most = own if limit > 0 else GPU_SHARE * psutil.virtual_memory().total
            return cls(False, int(share * min(free, most)))
        return cls(platform == "cpu", int(share * (own if limit > 0 else free)))


def find_mesh(model: Decoder, size: int, nnodes: int) -> Mesh:
    """The first devices of each host."""
    platform, each = model.backend.platform, size // nnodes
    hosts = [jax.local_devices(rank, platform) for rank in range(nnodes)]
    fewest = min(map(len, hosts))
    if each > fewest:
        sizes = _sizes(model, nnodes, fewest * nnodes)
        flag = f"XLA_FLAGS=--xla_force_host_platform_device_count={each}"
        hint = f"; {flag} makes virtual ones" if platform == "cpu" else ""
        raise JaxllmError(
            f"--tensor-parallel-size {size} needs {each} {platform} devices"
            f"{' on each host' * (nnodes > 1)}, and JAX has found {fewest}; {sizes}{hint}"
        )
    return Mesh([device for devices in hosts for device in devices[:each]], (MODEL,))


def check_parallel_size(model: Decoder, size: int, nnodes: int) -> None:
    c = model.config
    check_size(size, c.num_attention_heads, c.kv_heads, "--tensor-parallel-size")
    if size % nnodes:
        raise JaxllmError(
            f"--tensor-parallel-size is {size}, which is no multiple of --nnodes {nnodes}; "
            f"{_sizes(model, nnodes, c.num_attention_heads)}"
        )


def _sizes(model: Decoder, nnodes: int, most: int) -> str:
    sizes = workable_sizes(model.config.num_attention_heads, model.config.kv_heads)
    listed = ", ".join(str(size) for size in sizes if size <= most and not size % nnodes)
    return f"sizes that work: {listed or 'none'}"


def memory_stats(device: Any) -> dict[str, int]:
    """Empty where the plugin keeps none."""
    try:
        return device.memory_stats() or {}
    except RuntimeError:
        return {}
