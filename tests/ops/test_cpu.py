"""What only `cpu` promises: the same bits however the work is cut up, and checked indices."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import JaxllmError
from jaxllm.cpu_kernels import library, packing
from jaxllm.ops.cpu.backend import CpuBackend
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check.problem import AttentionProblem
from tests.ops import conformance, test_experts, test_key_range
from tests.ops.conformance import shape
from tests.ops.test_dense import assert_rows, normal

ROUNDING_ISAS = [isa for isa in library.load().isas if isa in library.BFLOAT16_ISAS]


@pytest.fixture
def cpu(kernels):
    return select_backend("cpu")


@pytest.mark.parametrize("isa", library.load().isas)
@pytest.mark.parametrize("features", [1, 8, 43, 48])
def test_only_bfloat16_dot_products_round_activations(cpu, kernels, isa, features):
    kernels.configure(isa, 2)
    x, bias = normal(26, features), normal(150)
    rounded = x.astype(jnp.bfloat16) if isa in library.BFLOAT16_ISAS else x
    weights = [normal(150, features, dtype=dtype) for dtype in (jnp.bfloat16, jnp.float16)]
    linear = jax.jit(lambda live: cpu.linear(x, weights, live, [bias, None]))
    for live in range(27):
        first, second = linear(np.int32(live))
        assert_rows(first, rounded.astype(float) @ weights[0].astype(float).T + bias, live)
        assert_rows(second, x.astype(float) @ weights[1].astype(float).T, live)


@pytest.mark.parametrize("isa", library.load().isas)
def test_linear_gives_a_row_the_same_bits_in_any_batch_and_zeroes_padding(cpu, kernels, isa):
    x, weight = normal(200, 1000), cpu.prepare(normal(90, 1000, dtype=jnp.bfloat16))
    kernels.configure(isa, 1)
    (whole,) = cpu.linear(x, [weight], np.int32(200))
    for threads, live in enumerate([1, 2, 3, 5, 7, 16, 150], start=1):
        kernels.configure(isa, threads)
        (part,) = cpu.linear(x, [weight], np.int32(live))
        np.testing.assert_array_equal(part[:live], whole[:live])
        assert not part[live:].any()


@pytest.mark.parametrize("isa", ROUNDING_ISAS)
@pytest.mark.parametrize("rows", [17, 32, 33, 49, 300])
def test_long_bfloat16_rows_are_right_and_have_the_same_bits_alone(cpu, kernels, isa, rows):
    """The rows are taken in several passes and blocks, and no size is a whole number of tiles."""
    kernels.configure(isa, 3)
    x = normal(rows, 4200).astype(jnp.bfloat16).astype(np.float32)
    weights = [(normal(count, 4200) / 4200**0.5).astype(jnp.bfloat16) for count in (70, 41)]
    bias = normal(70)
    linear = jax.jit(lambda x, live: cpu.linear(x, weights, live, [bias, None]))
    together, alone = linear(x, np.int32(rows)), linear(x[::-1], np.int32(1))
    assert_rows(together[0], x.astype(float) @ weights[0].astype(float).T + bias, rows)
    assert_rows(together[1], x.astype(float) @ weights[1].astype(float).T, rows)
    for many, one in zip(together, alone, strict=True):
        np.testing.assert_array_equal(many[-1], one[0])


@pytest.mark.parametrize("isa", ROUNDING_ISAS)
@pytest.mark.parametrize(
    "case", [s for s in conformance.SHAPES if s.block.dtype == jnp.bfloat16], ids=conformance.name
)
def test_attention_on_bfloat16_rounds_only_its_queries_and_weights(cpu, kernels, isa, case):
    kernels.configure(isa, 3)
    conformance.check_attention(cpu, case)


@pytest.mark.parametrize("isa", ROUNDING_ISAS)
@test_key_range.every_key_range
def test_attention_on_bfloat16_keeps_to_its_key_range(cpu, kernels, isa, spans, key_range, biases):
    kernels.configure(isa, 3)
    check = test_key_range.test_queries_see_their_reach_and_nothing_else
    check(cpu, spans, key_range, biases, "bfloat16")


@pytest.mark.parametrize("isa", ROUNDING_ISAS)
def test_experts_use_the_bfloat16_products(cpu, kernels, isa):
    kernels.configure(isa, 3)
    test_experts.test_each_row_mixes_its_best_experts(cpu, 70, 67, 5, 2, True, "bfloat16")


@pytest.mark.parametrize("isa", library.load().isas)
@pytest.mark.parametrize("params", [{}, {"window": 253, "soft_cap": 9.0, "alibi": True}])
@pytest.mark.parametrize("cache", ["bfloat16", "int8"])
def test_attention_gives_a_row_the_same_bits_in_any_chunk(cpu, kernels, isa, params, cache):
    kernels.configure(isa, 1)
    problem = AttentionProblem(cpu, shape(6, 2, 64, 16, "bfloat16", cache, **params), [700])
    slots = problem.batch([(0, 0, 700)]).slots
    problem.write(*normal(2, 700, 2, 64), slots, 700)  # whose scales are not powers of two
    whole = problem.attend([(0, 0, 700)])
    for threads, start, end in [
        (1, 699, 700),
        (4, 699, 700),
        (4, 506, 511),
        (4, 510, 515),
        (2, 101, 600),
    ]:
        kernels.configure(isa, threads)
        np.testing.assert_array_equal(problem.attend([(0, start, end)]), whole[start:end])


@pytest.mark.parametrize("dtype", packing.DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (70, 301), (128, 512), (3, 17, 9)])
def test_the_loader_packs_like_the_traced_function(cpu, shape, dtype):
    weight = normal(*shape, dtype=dtype)
    packed, expected = packing.pack_into(weight, np.zeros), packing.pack(weight)
    assert jax.tree.structure(packed) == jax.tree.structure(expected)
    np.testing.assert_array_equal(packed.panels, expected.panels, strict=True)


@pytest.mark.parametrize("isa", library.load().isas)
def test_the_self_check_sees_the_rounding_to_bfloat16_and_nothing_more(kernels, isa):
    kernels.configure(isa, 2)
    errors = kernels.self_check()
    rounding = {"linear": library.BFLOAT16_ISAS, "paged_attention": library.BFLOAT16_ATTENTION_ISAS}
    for name, error in errors.items():
        assert 1e-4 < error < 5e-3 if isa in rounding.get(name, ()) else error == 0


def test_an_instruction_set_that_fails_its_self_check_gives_way(kernels, monkeypatch, caplog):
    best, second = kernels.isas[:2]
    monkeypatch.delenv("JAXLLM_CPU_ISA", raising=False)
    monkeypatch.setattr(kernels, "self_check", lambda: {"linear": 0.5 * (kernels.isa == best)})
    CpuBackend.load.__wrapped__(CpuBackend)
    assert kernels.isa == second
    assert f"{best}: in its self-check, linear was off by 0.5" in caplog.text


def test_many_threads_may_call_the_kernels_at_once(cpu, kernels):
    kernels.configure(kernels.isa, 4)
    x, weight = normal(40, 300), cpu.prepare(normal(500, 300))
    linear = jax.jit(lambda x: cpu.linear(x, [weight], np.int32(40))[0])
    expected = np.asarray(linear(x))
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda _: np.array_equal(linear(x), expected), range(600)))


def test_indices_out_of_range_are_errors_not_reads(cpu):
    problem, bad = (
        AttentionProblem(cpu, shape(1, 1, 16, 8, "float32"), [5]),
        np.array([99], np.int32),
    )
    problem.tables = [bad]
    calls = {
        "token id 99": lambda: cpu.embed(normal(10, 4), bad, np.int32(1)),
        "block 99": lambda: problem.attend([(0, 0, 5)]),
        "block -1": lambda: cpu.copy_blocks(problem.blocks, bad * 0, bad - 100),
        "slot 99": lambda: cpu.reshape_and_cache(
            problem.blocks, jnp.float32, problem.k[0][:1], problem.v[0][:1], bad, np.int32(1)
        ),
    }
    for message, call in calls.items():
        with pytest.raises(Exception, match=f"{message} is outside"):
            jax.block_until_ready(call())
    with pytest.raises(ValueError, match=r"has shape \(2, 5\), expected \(2, 4\)"):
        cpu.linear(normal(2, 5), [normal(3, 4)], np.int32(2))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("FILE_NAME", "absent.so", "were not built"),
        ("_jaxlib_ffi_version", lambda: (0, 0), "this jaxlib has 0.0"),
    ],
)
def test_unusable_kernels_fall_back_to_xla_and_say_why(monkeypatch, caplog, name, value, reason):
    monkeypatch.setattr(library, name, value)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(CpuBackend, "load", classmethod(CpuBackend.load.__wrapped__))
    with caplog.at_level(logging.WARNING):
        assert select_backend("auto").name == "xla"
    assert reason in caplog.text
    with pytest.raises(JaxllmError, match=reason):
        select_backend("cpu")
