"""Lowers programs for a platform that is not here, and reads their operations."""

import jax
from jax.interpreters.mlir import ir

from jaxllm.models.families import build_model
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.runner.programs import Programs
from tests import families
from tests.helpers import sizes_of

CONTROL = {"while", "case", "if"}
# What jax-metal is reported to lack or to get wrong, though the others have it.
UNRELIABLE = {"reduce_window", "chlo.top_k", "convolution"}


def model_of(name, backend, dtype):
    return build_model(families.CONFIGS[name], backend).clone(dtype=dtype)


def step_programs(model, cache_dtype=None, specs=None):
    layout = model.cache_layout(16, jax.numpy.dtype(cache_dtype or model.dtype))
    sizes = sizes_of(layout, 64, 512, 4, 32, swap=1)
    return Programs(model, specs or choose_weight_specs(model), sizes).all()


def operations(function, arguments, platform):
    traced, found = jax.jit(function).trace(*arguments), []
    module = traced.lower(lowering_platforms=(platform,)).compiler_ir()

    def note(operation):
        found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    return module, found[:-1]  # the last is the module, which must outlive the others


def name_of(operation):
    return operation.name.removeprefix("stablehlo.")


def objections(operation, plugin, implemented):
    """Why a step for this plugin must not have this operation."""
    name, attributes = name_of(operation), operation.attributes
    types = [
        str(ir.ShapedType(x.type).element_type) for x in (*operation.operands, *operation.results)
    ]
    if name in CONTROL | UNRELIABLE or name not in implemented | {"func.func"}:
        yield name
    if name == "custom_call":
        target = attributes["call_target_name"].value
        if not (plugin.fused_ops and target.startswith("mps.")):
            yield f"custom_call {target}"
    for kind in types:
        if kind.startswith("f8") or kind.endswith("64") or (kind == "bf16" and not plugin.bfloat16):
            yield f"{name} of {kind}"
    if name == "dot_general":
        numbers = str(attributes["dot_dimension_numbers"])
        if "," in numbers.split("lhs_contracting_dimensions = [")[1].split("]")[0]:
            yield "a product over several axes"
        if types[0] != types[1] or (types[2] != types[0] and not plugin.wide_matmul):
            yield f"a product of mixed types {types}"
    if name in ("reduce", "scatter") and len(operation.results) > 1:
        yield f"{name} of several arrays"
    if name == "sort" and types[0] != "i32":
        yield f"a sort of {types[0]}"
    if name in ("gather", "scatter") and "batching_dims" in str(
        list(map(str, _values(attributes)))
    ):
        yield f"a batched {name}"
    if name == "pad" and any(ir.DenseI64ArrayAttr(attributes["interior_padding"])):
        yield "interior padding"


def _values(attributes):
    return [attributes[index].attr for index in range(len(attributes))]
