"""Runs a backend's cache kernels once, on a model's own shapes, before it is trusted to serve."""

import numpy as np

from jaxllm.errors import first_line
from jaxllm.ops.backend import AttentionShape, Backend
from jaxllm.ops.problem import Problem

TOLERANCE = 1e-4  # beyond the rounding of 16-bit activations


def find_fault(backend: Backend, shape: AttentionShape) -> str | None:
    """What went wrong, if anything. One batch takes every path that a kernel has."""
    prefill = min(8192 // shape.heads, 512) + 3  # enough rows for a large card's wide tiles
    spans = [(0, 1200, 1201), (1, 30, 30 + prefill), (2, 0, 1), (3, 7, 12), (4, 11, 12)]
    padded = prefill + 16, len(spans) + 1
    kernels = "reshape_and_cache"
    try:
        problem = Problem(backend, shape, [end for _, _, end in spans])
        problem.blocks.block_until_ready()
        kernels = "paged_attention over what reshape_and_cache wrote"
        error = problem.error(spans, *padded)
        if error <= TOLERANCE:
            kernels = "copy_blocks"
            problem.copy(3, 4)
            error = problem.error(spans[3:], *padded)
    except Exception as failure:  # whatever a compiler or a driver raises
        return f"its self-check failed in {kernels}: {first_line(failure)}"
    if error <= TOLERANCE:
        return None
    result = "gave NaN" if np.isnan(error) else f"was off by {error:.2g}"
    return f"in its self-check, {kernels} {result}"
