"""Measurements of a backend on its device."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxllm.ops.backend import Backend

REPEATS, LONGEST = 7, 0.5  # a timing takes this many calls, or stops after this many seconds
OUTS, INS = 32_768, 4096


def seconds(call: Callable[[], Any]) -> float:
    """The median time of a call. It must have run before, and must wait for its results."""
    times: list[float] = []
    while len(times) < REPEATS and sum(times) < LONGEST:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def throughput(backend: Backend, dtype: DTypeLike) -> Iterator[str]:
    """Measures a linear layer that is too large for any processor's caches."""
    weight = backend.prepare(jax.device_put(np.ones((OUTS, INS), dtype)))
    # The result is copied to the host, since one plugin's `block_until_ready` does not wait.
    linear = jax.jit(lambda x, weight, live: backend.linear(x, [weight], live)[0][0])
    for rows, work, unit in (
        (1, OUTS * INS * jnp.dtype(dtype).itemsize, "GB/s"),
        (128, 2 * 128 * OUTS * INS, "GFLOP/s"),
    ):
        inputs = jax.device_put(np.ones((rows, INS), np.float32)), weight, np.int32(rows)

        def call(inputs: Any = inputs) -> Any:
            return np.asarray(linear(*inputs))

        call()
        yield f"{work / seconds(call) / 1e9:,.1f} {unit} at {rows} row{'s' * (rows > 1)}"


def donation() -> str:
    """Says what happens to an array that is donated to a program which changes one element."""
    array = jax.device_put(np.zeros(2**20, np.float32)) + 1
    try:
        before = array.unsafe_buffer_pointer()
        with warnings.catch_warnings(action="ignore"):
            result = jax.jit(lambda x: x.at[0].set(2), donate_argnums=0)(array)
        np.asarray(result)
        return "in place" if result.unsafe_buffer_pointer() == before else "copied"
    except RuntimeError:
        return "unknown, as the device shows no addresses"
