"""The `cpu` backend as on a large server: far more threads than cores here, and NUMA nodes."""

import bisect
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.cpu_kernels import library
from jaxllm.ops.cpu.huge_pages import HugePages
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check.problem import AttentionProblem
from tests.ops.conformance import shape
from tests.ops.test_dense import normal
from tests.quantized_weights import quantized

THREADS = 9, 16, 61, 128


@pytest.mark.parametrize("isa", library.load().isas)
def test_any_number_of_threads_gives_the_bits_of_one(kernels, isa):
    cpu, x = select_backend("cpu"), normal(110, 96)
    floats = [normal(600, 96, dtype=dtype) for dtype in (jnp.bfloat16, jnp.float16)]
    weights = [cpu.prepare(weight) for weight in (*floats, quantized("Q4_0", 600, 96)[0])]
    linear = jax.jit(functools.partial(cpu.linear, x, weights))
    attention = AttentionProblem(cpu, shape(6, 2, 64, 16, "bfloat16"), [1500, 300])

    def results(threads):
        kernels.configure(isa, threads)
        products = [np.stack(linear(np.int32(live))) for live in (1, 3, 13, 110)]
        return [*products, attention.attend([(0, 1499, 1500), (1, 200, 300)])]

    expected = results(1)
    for threads in THREADS:
        for result, wanted in zip(results(threads), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


def test_short_jobs_in_a_row_lose_no_task_and_repeat_none(kernels):
    """Each call adds to its input in place, so a task that ran twice would show too."""
    cpu, rows = select_backend("cpu"), 70
    x, down = np.ones((rows, 16384), np.float32), np.ones((1, 1, 16384), np.float32)
    up, ids = np.ones((1, 1, 8), np.float32), np.zeros(rows, np.int32)

    @jax.jit
    def repeat(y):
        return jax.lax.fori_loop(0, 50, lambda _, y: cpu.add_lora(x, y, down, up, ids, rows), y)

    for threads in THREADS:
        kernels.configure(kernels.isa, threads)
        assert (repeat(np.zeros((rows, 8), np.float32)) == 50 * 16384).all()


def memory_policy(address):
    lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    return lines[bisect.bisect([int(line[0], 16) for line in lines], address) - 1][1]


@pytest.mark.slow  # it needs a Linux with NUMA, and a container that allows mbind
def test_weights_and_the_cache_are_interleaved_over_the_chosen_nodes(kernels):
    def policies():
        weight = HugePages("cpu").zeros((8 << 20,), np.uint8)
        cache = select_backend("cpu").allocate((64 << 20,), jnp.int8)
        starts = weight.ctypes.data, cache.unsafe_buffer_pointer()
        return {memory_policy(start + (4 << 20)) for start in starts}

    kernels.use_numa_nodes([0])
    interleaved = policies()
    kernels.use_numa_nodes([])
    assert (interleaved, policies()) == ({"interleave:0"}, {"default"})
