"""The kernels that touch the cache, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.batch import Batch
from jaxllm.cache import PagedKVCache
from jaxllm.ops.backend import BlockSpec
from jaxllm.ops.select import select_backend
from tests.ops.paged import Problem

LENGTHS = [1, 17, 256, 257, 531, 70, 9, 33, 40, 3, 5, 64]
MIXED = [(4, 250, 390), (0, 0, 1), (1, 0, 17), (2, 255, 256), (3, 254, 257)]
DECODES = [(seq, n - 1, n) for seq, n in enumerate(LENGTHS)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "dtype"),
    [
        (9, 3, 64, 16, jnp.bfloat16),
        (2, 2, 128, 32, jnp.float16),
        (7, 1, 80, 8, jnp.bfloat16),
        (4, 2, 10, 24, jnp.float32),
        (5, 1, 256, 16, jnp.float32),
        (19, 1, 112, 8, jnp.float16),
    ],
)
def test_attention(backend, heads, kv_heads, head_dim, block_size, dtype):
    problem = Problem(backend, LENGTHS, heads, kv_heads, head_dim, block_size, dtype)
    for spans, padding in ((MIXED, 3), (DECODES, 1), ([(4, 530, 531)], 0), ([(4, 510, 514)], 0)):
        expected = np.concatenate([problem.expected(*span) for span in spans])
        result = problem.attend(spans, padding)
        np.testing.assert_allclose(result[: len(expected)], expected, atol=1e-5)
        assert not result[len(expected) :].any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_written_values_are_rounded_to_nearest_even(backend, dtype):
    problem = Problem(backend, [1], 1, 1, 256, 8, dtype)
    values = problem.v[0] * np.float32(2) ** np.linspace(-28, 13, 256, dtype=np.float32)
    values[0, 0, :6] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 2**-25
    problem.write(problem.k[0], values, problem.batch([(0, 0, 1)], 0).slots)
    # With one key, attention returns its value.
    np.testing.assert_array_equal(problem.attend([(0, 0, 1)]), values.astype(dtype).astype("f"))


def test_copied_blocks_attend_like_their_sources(backend):
    problem = Problem(backend, [40, 40], 4, 2, 32, 16, jnp.bfloat16)
    before, old = problem.attend([(0, 30, 40)]), problem.blocks
    snapshot = np.asarray(old).tobytes()
    sources, targets = (np.array([*table, 0], np.int32) for table in problem.tables)
    (problem.blocks,) = PagedKVCache((old,), backend, 16).copy_blocks(sources, targets).layers
    problem.q[1] = problem.q[0]
    np.testing.assert_array_equal(problem.attend([(1, 30, 40)]), before)
    np.testing.assert_array_equal(problem.attend([(0, 30, 40)]), before)
    assert np.asarray(old).tobytes() == snapshot, "an undonated cache must not change"


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_xla_does_the_same_work_whatever_the_size_of_the_pool(dtype):
    backend = select_backend("xla")
    layout = backend.block_layout(BlockSpec(16, 2, 64, dtype))
    batch = Batch.from_chunks([], block_size=16, tokens=32, seqs=4, max_blocks=64)

    def step(blocks, x, batch):
        blocks = backend.reshape_and_cache(blocks, x, x, batch.slots, batch.num_tokens)
        return backend.paged_attention(x, blocks, batch, 1.0), blocks

    def cost(num_blocks):
        blocks = jax.ShapeDtypeStruct((num_blocks, *layout.shape), layout.dtype)
        x = jnp.zeros((32, 2, 64))
        compiled = jax.jit(step, donate_argnums=0).lower(blocks, x, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]

    assert cost(100_000) == cost(1000)
