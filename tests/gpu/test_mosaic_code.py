"""What the compilers make of the Mosaic kernels for one card. Nothing here is run."""

import functools
import re

import jax
import pytest

from jaxllm.batch import Batch, StateSlots
from jaxllm.models.families import build_model
from jaxllm.ops.backend import DeltaInputs, ScanInputs
from jaxllm.quantized import FORMATS, QuantizedWeight
from tests import tiny
from tests.gpu.programs import backend_for, check_step, compile_experts, compile_ops, compile_step
from tests.gpu.toolchain import HOPPER, build
from tests.gpu.toolchain import MOSAIC_TARGET as TARGET
from tests.ops import conformance
from tests.ops.conformance import E4M3, E5M2, shape
from tests.quantized_weights import KINDS

Spec = jax.ShapeDtypeStruct
STEP = {"normalize", "matmul", "rotate_and_write", "paged_attention", "merge_parts"}
EXTRAS = {"window": 4096, "soft_cap": 30.0, "alibi": True}
COPY, MULTIPLY = ("UTMALDG", "HGMMA") if TARGET is HOPPER else ("LDGSTS", "HMMA")


def check_kernels(program, names, fast=True, multiply=MULTIPLY):
    """A `fast` kernel's copies are asynchronous, and its inner loop hardly spills."""
    assert {kernel.name.removesuffix("_mosaic_gpu_kernel") for kernel in program.kernels} == names
    for kernel in program.kernels:
        assert kernel.shared_bytes <= TARGET.shared_bytes, kernel.name
        if kernel.name.startswith(("paged_attention", "matmul")):
            operations = [operation.split(".")[0] for operation in kernel.loops[0]]
            if fast:
                assert COPY in kernel.sass, kernel.name
                assert multiply in operations, kernel.name
                assert operations.count("LDL") + operations.count("STL") < len(operations) / 100


@pytest.mark.slow_cases("*-256-*", "*-512-*", "*sinks*", "*int8*", "*e5m2*")
@pytest.mark.parametrize(
    "shape",
    [
        shape(9, 3, 64, 8, "float16", **EXTRAS),
        shape(16, 8, 256, 32, "bfloat16"),
        shape(32, 8, 128, 16, "bfloat16", E4M3),
        shape(32, 1, 112, 16, "float16", E5M2),
        shape(32, 8, 80, 16, "bfloat16", "int8"),
        shape(9, 3, 64, 16, "float32"),
        shape(64, 8, 64, 16, "bfloat16", sinks=True),
        shape(16, 2, 512, 16, "bfloat16"),
        shape(128, 1, 576, 16, "bfloat16", latent_dim=512),
    ],
    ids=conformance.name,
)
def test_attention_and_the_cache_fit_the_card(shape):
    is_direct = shape.block.dtype == shape.weight_dtype != "float32"
    names = {"write_slots", "copy_pairs", "paged_attention", "merge_parts"}
    check_kernels(compile_ops(TARGET, shape, dialect="mosaic"), names, is_direct)


@pytest.mark.parametrize("tokens", [16, 2048])
def test_a_step_of_llama_3_8b(tokens):
    forward, head, layer_bytes = compile_step(TARGET, tokens, "mosaic")
    check_kernels(forward, STEP)
    check_step(forward, tokens, layer_bytes)
    check_kernels(head, {"matmul", "sample_row"})


@pytest.mark.skipif(TARGET is not HOPPER, reason="the other cards leave their matmuls to XLA")
def test_a_llama_layer_decodes_in_ten_launches_that_a_cuda_graph_can_hold():
    two, three = (compile_step(TARGET, 16, "mosaic", layers)[0].launches for layers in (2, 3))
    assert 0 < len(three) - len(two) <= 10
    kinds = {re.search(r"\d: (k\w+)", line)[1] for line in three}
    launches = {"kCopy", "kCustomKernel", "kCustomCall", "kDynamicSliceFusion"}
    assert kinds <= launches | {"kAsyncStart", "kAsyncDone"}  # which only fork and join


@pytest.mark.slow_cases("*", but=["16-bfloat16-Q4_K", "2048-bfloat16-Q6_K", "*-bfloat16-FP8"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("rows", "dtype"), [(16, "bfloat16"), (2048, "bfloat16"), (64, "float32")])
def test_a_quantized_mlp_fits_the_card_and_expands_no_weight(rows, dtype, name):
    backend = backend_for(TARGET, "mosaic")

    def mlp(x, weights, live):
        return backend.linear(
            backend.gated_linear(x, weights[:2], live, None, "silu"), weights[2:], live
        )

    weights = [QuantizedWeight.abstract(KINDS[name], (4096, 4096), dtype)] * 3
    program = build(TARGET, mlp, (Spec((rows, 4096), dtype), weights, Spec((), "int32")))
    is_float8 = TARGET is HOPPER and name == "FP8" and dtype != "float32"
    check_kernels(program, {"matmul"}, dtype != "float32", "QGMMA" if is_float8 else MULTIPLY)
    assert program.compiled.memory_analysis().temp_size_in_bytes < 4096 * (2048 + 2 * rows)


@pytest.mark.slow_cases("*Q4_0*", "16-*")
@pytest.mark.parametrize(
    "form",
    [Spec, functools.partial(QuantizedWeight.abstract, FORMATS["Q4_0"])],
    ids=["plain", "Q4_0"],
)
@pytest.mark.parametrize("tokens", [16, 2048])
def test_experts_are_read_in_place_with_no_wait_for_the_host(tokens, form):
    program = compile_experts(TARGET, tokens, form, "mosaic")
    check_kernels(program, {"matmul"})
    assert not [line for line in program.launches if "kWhile" in line or "kConditional" in line]
    assert program.compiled.memory_analysis().temp_size_in_bytes < 16e6 + 160_000 * tokens


@pytest.mark.parametrize("size", [8, 64])
def test_a_store_past_a_narrow_result_keeps_its_column_and_so_is_clipped(size):
    """The interpreter would clip it anyway. TMA's fourth coordinate is the line of 64 columns."""
    weights = [Spec((outputs, 512), "bfloat16") for outputs in (8192, size)]
    arguments = Spec((512, 512), "bfloat16"), weights, Spec((), "int32")
    (kernel,) = build(TARGET, backend_for(TARGET, "mosaic").linear, arguments).kernels
    assert set(re.findall(r"UTMASTG\.(\w+)", kernel.sass)) == (
        {"4D"} if TARGET is HOPPER else set()
    )


# With the shapes of Qwen3.5-9B and of Nemotron 3 Nano: the inputs, and a state.
DELTA = [(64, 16, 128)] * 2 + [(64, 32, 128)] + [(64, 32)] * 2 + [(32,)] * 2, (32, 128, 128)
SCAN = [(64, 8, 128)] * 2 + [(64, 64, 64), (64, 64)] + [(64,)] * 3, (64, 128, 64)


@pytest.mark.parametrize(
    ("op", "kind", "shapes"),
    [("gated_delta_rule", DeltaInputs, DELTA), ("selective_scan", ScanInputs, SCAN)],
)
def test_a_recurrence_updates_its_states_in_place_with_no_wait_for_the_host(op, kind, shapes):
    inputs, states = kind(*(Spec(s, "bfloat16") for s in shapes[0])), Spec((99, *shapes[1]), "f4")
    where = Spec((9,), "int32"), StateSlots(Spec((8,), "int32"), Spec((64,), "int32"))
    rule = getattr(backend_for(TARGET, "mosaic"), op)
    program = build(TARGET, rule, (inputs, states, *where), donated=1)
    check_kernels(program, {"recurrence"})
    assert program.kernels[0].spilled_bytes == 0
    assert not [line for line in program.launches if "kWhile" in line or "kConditional" in line]
    assert program.compiled.memory_analysis().temp_size_in_bytes < 1e6


def test_a_model_can_be_mapped_and_its_lens_differentiated():
    config = tiny.LLAMA_3_8B | {"num_hidden_layers": 1}
    model = build_model(config, backend_for(TARGET, "mosaic")).clone(dtype="bfloat16")
    variables = {"params": jax.tree.map(lambda x: Spec(x.shape, "bfloat16"), model.param_shapes())}

    def loss(residual, variables):
        return model.apply(variables, residual, method="lens").sum()

    def step(tokens, variables):
        cache = model.new_cache(9)
        hidden, _ = model.apply(variables, Batch.start(cache, 2).extend(tokens), cache)
        return jax.grad(loss)(hidden, variables)

    traced = jax.jit(jax.vmap(step, (0, None))).trace(Spec((3, 2, 5), "int32"), variables)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
