"""The `xla` backend: the portable form of every operation. Other backends derive from it."""

from jaxllm.ops.xla.backend import XlaBackend

__all__ = ["XlaBackend"]
