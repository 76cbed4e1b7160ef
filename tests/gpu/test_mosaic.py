"""The Mosaic kernel in its interpreter, which raises on a race or a read out of bounds."""

import sys

import jax
import jax.numpy as jnp
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxllm.ops.gpu.backend import PallasBackend
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check import problem
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from tests.ops import conformance
from tests.ops.conformance import shape

MOSAIC = PallasBackend(gpu=GpuInfo(90, 8), dialect="mosaic")
SHAPES = [
    shape(6, 2, 64, 16, "bfloat16"),
    shape(7, 1, 128, 32, "bfloat16", soft_cap=5.0, alibi=True),
    shape(2, 2, 64, 8, "bfloat16", window=77),
]


@pytest.mark.parametrize("shape", SHAPES, ids=conformance.name)
def test_attention(shape):
    conformance.check_attention(MOSAIC, shape, ["mixed", "decodes"])  # the others add minutes


def test_a_window_inside_a_half_written_block():
    short = problem.AttentionProblem(MOSAIC, shape(1, 1, 64, 16, "bfloat16", window=3), [40])
    assert short.error([(0, 39, 40)]) < 1e-5


def test_one_long_decode_is_split_and_merged():
    assert problem.AttentionProblem(MOSAIC, SHAPES[1], [1500]).error([(0, 1499, 1500)]) < 1e-5


def test_the_interpreter_would_notice_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(plgpu, "barrier_wait", lambda barrier: None)
    faulty = problem.AttentionProblem(MOSAIC, shape(1, 1, 64, 16, "bfloat16"), [64])
    with pytest.raises(Exception, match=r"(?i)\brace\b"):
        faulty.attend([(0, 63, 64)])
    gpu_callbacks.reset_gpu_interpret_mode_state()
    jax._src.dispatch.runtime_tokens.clear()


def test_it_is_chosen_when_jax_has_no_triton(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    assert (
        select_backend("pallas-interpret", [shape(32, 1, 64, 32, "bfloat16", window=64)]) == MOSAIC
    )
    assert "has no Triton backend" in caplog.text


@pytest.mark.parametrize(
    ("uncovered", "reason"),
    [
        (shape(2, 1, 80, 16, "bfloat16"), "heads of 64 or 128, not 80"),
        (shape(2, 1, 64, 24, "bfloat16"), "blocks of 8, 16, 32 or 64, not 24"),
        (shape(2, 1, 64, 16, "bfloat16", jnp.float8_e5m2), "not bfloat16 with a float8_e5m2 cache"),
    ],
)
def test_it_says_what_it_does_not_cover(uncovered, reason):
    assert reason in MOSAIC.unsupported_reason(uncovered)
