"""The kernels that touch the cache, against float64. Every backend passes the same tests."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.batch import Batch
from jaxllm.ops.backend import AttentionParams, BlockSpec
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check.problem import AttentionProblem
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from tests.helpers import INTERPRETED
from tests.ops import conformance
from tests.ops.conformance import E4M3, E5M2, shape
from tests.ops.conftest import BACKENDS

every_backend = pytest.mark.parametrize("backend", [*BACKENDS, INTERPRETED], indirect=True)


@pytest.mark.slow_cases(
    "*-xla", "*-avx2", "*-portable", but=["9q3kv-64-*", "3q*", "*24-*int8*", "5q*-avx2"]
)
@every_backend
@pytest.mark.parametrize("shape", conformance.SHAPES, ids=conformance.name)
def test_attention(backend, shape):
    conformance.check_attention(backend, shape)


@pytest.mark.interpreted
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_large_card_splits_one_decode_into_more_parts_than_it_merges_at_once(tokens):
    backend = dataclasses.replace(select_backend("pallas-interpret"), gpu=GpuInfo(80, 108))
    problem = AttentionProblem(backend, shape(3, 1, 64, 16, "float32", E4M3), [9000])
    assert problem.error([(0, 9000 - tokens, 9000)]) < 1e-5


@pytest.mark.interpreted
def test_a_step_may_fill_a_small_card_and_yet_no_wide_tile():
    problem = AttentionProblem(
        select_backend("pallas-interpret"), shape(16, 16, 64, 16, "bfloat16"), [40]
    )
    assert problem.error([(0, 0, 40)]) < 1e-5


@every_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", E5M2, E4M3])
def test_written_values_are_rounded_to_nearest_even(backend, dtype):
    check_rounding(backend, dtype)


@pytest.mark.interpreted
def test_cards_before_ada_read_e4m3_without_an_instruction_for_it():
    check_rounding(
        dataclasses.replace(select_backend("pallas-interpret"), gpu=GpuInfo(80, 8)), E4M3
    )


def check_rounding(backend, dtype):
    """Takes numbers of the type, the ties between neighbours and the floats next to those."""
    size = jnp.dtype(dtype).itemsize
    bits = np.arange(128) if size == 1 else np.r_[0:5, 1020:1026, 15360:15400, 31738:31744]
    numbers = bits.astype(f"u{size}").view(dtype).astype(np.float32)
    numbers = numbers[np.isfinite(numbers) & ((numbers == 0) | (numbers > 1e-30))]
    ties = numbers[:-1] / 2 + numbers[1:] / 2
    values = np.concatenate([numbers, ties, *(np.nextafter(ties, to) for to in (0, np.inf))])
    values = np.concatenate([values, -values, [1e9, -np.inf] if size == 1 else [], [np.nan]])
    values = np.resize(values.astype(np.float32), (1, 16, 64))

    problem = AttentionProblem(backend, shape(16, 16, 64, 8, "float32", dtype), [1])
    problem.write(problem.k[0], values, problem.batch([(0, 0, 1)]).slots, live=1)
    most = float(jnp.finfo(dtype).max)
    # With one key, attention returns its value.
    expected = values.clip(-most, most).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(problem.attend([(0, 0, 1)]), expected)


@every_backend
def test_int8_rounds_each_head_to_steps_of_its_own_and_keeps_what_is_not_finite(backend):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((1, 16, 64)) * np.logspace(-20, 20, 16)[:, None]
    values = values.astype(np.float32)
    values[0, 0], values[0, 1, 5], values[0, 2, 9] = 0, np.nan, -np.inf
    problem = AttentionProblem(backend, shape(16, 16, 64, 8, "float32", "int8"), [1, 1])
    keys, spans = problem.k[0].copy(), [(0, 0, 1), (1, 0, 1)]
    keys[0, 3, 63] = np.nan
    problem.write(keys, values, problem.batch(spans[:1]).slots, live=1)
    # With one key, attention returns its value.
    result, other = problem.attend(spans)
    assert not result[0].any()
    assert np.isnan(result[1:4]).all()
    np.testing.assert_allclose(other, problem.v[1][0], rtol=1e-6)
    mantissas, exponents = np.frexp(np.abs(values[0, 4:]).max(axis=1, keepdims=True))
    steps = np.ldexp(np.ceil(mantissas.astype(float) * 256) / 256, exponents) / 127
    np.testing.assert_allclose(result[4:], np.rint(values[0, 4:] / steps) * steps, rtol=1e-6)


@every_backend
def test_padding_writes_to_no_block_but_the_null_one(backend):
    problem = AttentionProblem(backend, shape(2, 2, 80, 8, "float16"), [20])
    before, batch = np.asarray(problem.blocks), problem.batch([(0, 17, 20)], tokens=8)
    keys, values = (np.resize(x[0][17:], (8, 2, 80)) for x in (problem.k, problem.v))
    problem.write(keys, values, batch.slots, live=3)
    assert np.asarray(problem.blocks)[1:].tobytes() == before[1:].tobytes()


@pytest.mark.slow_cases("float8*-xla", "bfloat16-xla")
@every_backend
@pytest.mark.parametrize("cache", ["bfloat16", E5M2, "int8"])
def test_copied_blocks_attend_like_their_sources(backend, cache):
    problem = AttentionProblem(backend, shape(6, 3, 80, 16, "bfloat16", cache), [40, 40, 40])
    before, old = problem.attend([(0, 30, 40), (2, 30, 40)]), problem.blocks
    snapshot = np.asarray(old).tobytes()
    sources, targets = (np.array([*table, 0], np.int32) for table in problem.tables[:2])
    problem.blocks = backend.copy_blocks(old, *map(jnp.asarray, (sources, targets)))
    problem.q[1] = problem.q[0]
    for seq in (0, 1):
        assert problem.attend([(seq, 30, 40), (2, 30, 40)]).tobytes() == before.tobytes()
    assert np.asarray(old).tobytes() == snapshot, "an undonated cache must not change"


@pytest.mark.slow_cases("float*")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", E4M3, "int8"])
def test_xla_does_the_same_work_whatever_the_size_of_the_pool(dtype):
    backend = select_backend("xla")
    layout = backend.block_layout(BlockSpec(16, 2, 64, dtype))
    batch = Batch.from_chunks([], block_size=16, tokens=32, seqs=4, max_blocks=64)

    def step(blocks, x, batch):
        blocks = backend.reshape_and_cache(blocks, dtype, x, x, batch.slots, batch.num_tokens)
        return backend.paged_attention(x, blocks, dtype, batch, AttentionParams(1.0)), blocks

    def cost(num_blocks):
        blocks = jax.ShapeDtypeStruct((num_blocks, *layout.shape), layout.dtype)
        x = jnp.zeros((32, 2, 64))
        compiled = jax.jit(step, donate_argnums=0).lower(blocks, x, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]

    assert cost(100_000) == cost(1000)
