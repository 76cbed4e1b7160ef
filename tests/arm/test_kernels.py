"""The NEON kernels under qemu, against float64: the checks of tests/ops, at sizes it can run."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.cpu_kernels import calls
from jaxllm.ops.self_check.problem import AttentionProblem
from tests.ops import conformance, test_cpu, test_dense, test_experts, test_paged, test_sample
from tests.ops.conformance import E4M3, E5M2, shape
from tests.ops.test_adjust import test_each_row_gets_its_own_changes  # noqa: F401
from tests.ops.test_dense import (  # noqa: F401
    assert_rows,
    normal,
    test_elementwise_operations,
    test_embed_reads_the_stored_values,
    test_norm,
    test_rotate,
)
from tests.ops.test_key_range import test_queries_see_their_reach_and_nothing_else  # noqa: F401
from tests.ops.test_lora import test_each_row_gets_its_own_adapter  # noqa: F401
from tests.ops.test_recurrent import (  # noqa: F401
    test_outputs_and_states_equal_float64,
    test_the_cpu_kernels_are_batch_invariant,
)
from tests.ops.test_sample import (  # noqa: F401
    test_a_mask_may_leave_only_a_most_unlikely_token_or_none,
    test_a_row_that_is_not_finite_is_flagged_alone,
    test_greedy_takes_the_first_best_token_beside_rows_that_sample,
)


def test_the_portable_build_runs_too(backend, kernels):
    kernels.configure("portable", 3)
    test_dense.test_linear(backend, jnp.float16, 3, 3, 9, [20])


@pytest.mark.parametrize("dtype", test_dense.DTYPES)
def test_linear_gives_a_row_the_same_right_bits_at_every_tile_height(backend, kernels, dtype):
    x, weight, bias = normal(14, 43), normal(150, 43, dtype=dtype), normal(150)
    expected = x.astype(float) @ weight.astype(float).T
    weights = [backend.prepare(weight)] * 2
    whole = backend.linear(x, weights, np.int32(14), [None, bias])
    assert_rows(whole[0], expected, 14)
    assert_rows(whole[1], expected + bias, 14)
    for live in range(14):
        kernels.configure("neon", 1 + live % 4)
        part = np.stack(backend.linear(x, weights, np.int32(live), [None, bias]))
        np.testing.assert_array_equal(part[:, :live], np.stack(whole)[:, :live])
        assert not part[:, live:].any()


def test_linear_over_several_row_blocks(backend):
    test_dense.test_linear(backend, jnp.bfloat16, 64, 53, 2051, [70, 3])


@pytest.mark.parametrize(
    "case",
    [
        (1, 1, 8, 2, True, "float32"),
        (9, 7, 37, 8, False, "bfloat16"),
        (20, 19, 3, 2, True, "float16"),
    ],
)
def test_each_row_mixes_its_best_experts(backend, case):
    test_experts.test_each_row_mixes_its_best_experts(backend, *case)


def test_grouped_routing(backend):
    case = test_experts.ROUTINGS["deepseek"]
    test_experts.test_a_row_gets_its_best_experts_and_a_row_of_nan_any(backend, *case)


def test_unchosen_experts_are_not_read(backend):
    test_experts.test_unchosen_experts_are_not_read_and_a_nan_stays_in_its_row(backend)


SHAPES = [
    shape(1, 1, 80, 16, "float32", soft_cap=3.0),
    shape(1, 1, 80, 32, "float16", window=270),
    shape(1, 1, 80, 8, "bfloat16", alibi=True),
    shape(1, 1, 80, 24, "float32", E5M2),
    shape(1, 1, 80, 16, "float32", E4M3, window=37, soft_cap=4.0, alibi=True),
    shape(1, 1, 80, 24, "float32", "int8", window=270),
    shape(6, 2, 10, 16, "bfloat16", alibi=True),
]


@pytest.mark.parametrize("shape", SHAPES, ids=conformance.name)
def test_attention_gives_a_row_the_same_right_bits_at_every_tile_height(backend, kernels, shape):
    problem = AttentionProblem(backend, shape, [300, 1, 17])
    assert problem.error([(0, 250, 262), (1, 0, 1), (2, 0, 17)], tokens=32, seqs=4) < 1e-5
    assert problem.error([(0, 286, 300)]) < 1e-5
    whole = problem.attend([(0, 286, 300)])
    for count in range(1, 8):
        kernels.configure("neon", 1 + count % 4)
        np.testing.assert_array_equal(problem.attend([(0, 300 - count, 300)]), whole[-count:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", E5M2, E4M3])
def test_written_values_are_rounded_to_nearest_even(backend, dtype):
    test_paged.check_rounding(backend, dtype)


def test_int8_rounds_each_head_to_steps_of_its_own(backend):
    test_paged.test_int8_rounds_each_head_to_steps_of_its_own_and_keeps_what_is_not_finite(backend)


def test_padding_writes_to_no_block_but_the_null_one(backend):
    test_paged.test_padding_writes_to_no_block_but_the_null_one(backend)


def test_copied_blocks_attend_like_their_sources(backend):
    test_paged.test_copied_blocks_attend_like_their_sources(backend, E5M2)


def test_allocating_writes_nothing(backend):
    assert np.isnan(calls.allocate.__wrapped__((1 << 20,), jnp.float32)).all()


@pytest.mark.parametrize(("vocab", "masked"), [(1, False), (37, False), (531, True)])
def test_the_sampler_inverts_each_row_s_filtered_distribution(backend, vocab, masked):
    test_sample.test_each_row_inverts_its_own_filtered_distribution(backend, vocab, masked)


def test_indices_out_of_range_are_errors_not_reads(backend):
    test_cpu.test_indices_out_of_range_are_errors_not_reads(backend)


def test_every_thread_flushes_subnormals(backend):
    x = np.full((64, 4096), 1e-40, np.float32)
    assert not backend.add(x, x, np.int32(64)).view(np.uint32).any()
