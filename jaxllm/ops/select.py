"""Chooses the backend for this machine."""

import logging

import jax

from jaxllm.cpu_kernels.library import KernelsUnavailableError
from jaxllm.errors import JaxllmError
from jaxllm.ops.backend import Backend
from jaxllm.ops.cpu import CpuBackend
from jaxllm.ops.xla import XlaBackend

log = logging.getLogger(__name__)


def select_backend(name: str = "auto") -> Backend:
    """The backend called `name`. For "auto", the fastest that works on JAX's default device."""
    platform = jax.default_backend()
    if name == "xla" or (name == "auto" and platform != "cpu"):
        return XlaBackend()
    if platform != "cpu":
        raise JaxllmError(
            f"--backend cpu needs JAX on the CPU, not {platform}; set JAX_PLATFORMS=cpu"
        )
    try:
        return CpuBackend.load()
    except KernelsUnavailableError as error:
        if name == "cpu":
            raise JaxllmError(f"--backend cpu is unavailable: {error}") from None
        log.warning("Using the much slower xla backend: %s", error)
        return XlaBackend()
