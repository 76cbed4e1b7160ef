"""Runs a backend's kernels once, on a model's own shapes, before it is trusted to serve."""

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxllm.errors import first_line
from jaxllm.ops.backend import AttentionShape, Backend, Routing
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
        if error <= TOLERANCE:
            kernels = "sample"
            error = _sampling_error(backend)
        if error <= TOLERANCE and shape.has_experts:
            kernels = "experts"
            error = _experts_error(backend, shape.weight_dtype)
    except Exception as failure:  # whatever a compiler or a driver raises
        return f"its self-check failed in {kernels}: {first_line(failure)}"
    if error <= TOLERANCE:
        return None
    result = "gave NaN" if np.isnan(error) else f"was off by {error:.2g}"
    return f"in its self-check, {kernels} {result}"


def _experts_error(backend: Backend, dtype: DTypeLike) -> float:
    """With few and small integers, which every type multiplies exactly. One expert is popular."""
    rng = np.random.default_rng(0)
    x, logits = rng.integers(-1, 2, (100, 128)), rng.random((100, 4)) + np.array([0, 0.5, 0, 0])
    weights = np.eye(128)[rng.integers(128, size=(3, 4, 128))]
    gate, up, down = weights[:, logits.argmax(axis=1)]
    inner = np.maximum(gate @ x[..., None], 0) * (up @ x[..., None])
    call, routing = jax.jit(backend.experts, static_argnums=3), Routing(1, True, "relu")
    inputs = x.astype(np.float32), logits.astype(np.float32), list(weights.astype(dtype))
    result = np.asarray(call(*inputs, routing, np.int32(100)), np.float64)
    return float(np.abs(result - (down @ inner)[..., 0]).max())


def _sampling_error(backend: Backend) -> float:
    """Three tokens have 0.2, 0.5 and 0.3, and each filter or mask changes which its row draws."""
    places, probs = np.array([5, 9_000, 19_999]), np.array([0.2, 0.5, 0.3])
    logits = np.full((5, 20_000), -40, np.float32)
    logits[:, places] = np.log(probs)
    temperature, top_p, uniform = np.array(
        [[0, 1, 1, 1, 0], [1, 1, 1, 0.4, 1], [0.1, 0.1, 0.66, 0.1, 0]], np.float32
    )
    top_k, allowed = np.array([0, 0, 2, 0, 0], np.int32), np.full((5, 20_000 // 32), -1, np.int32)
    allowed[4, 9_000 // 32] ^= 1 << 9_000 % 32
    settings = temperature, top_k, top_p, uniform
    tokens, logprobs = jax.jit(backend.sample)(logits, *settings, np.int32(5), allowed)
    expected = [1, 0, 2, 1, 2]
    return float(np.abs([tokens - places[expected], logprobs - np.log(probs[expected])]).max())
