"""Weight specs: the type, or the quantized format, in which each parameter is held.

A weight spec is a ShapeDtypeStruct or an abstract QuantizedWeight. The specs are chosen before any
weight is read, so that the memory plan is exact.
"""

from dataclasses import replace
from typing import Any, Literal, get_args

import jax
from flax import traverse_util

from jaxllm.errors import ArgumentError
from jaxllm.layers.linear import Role
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.rounding import quantize
from jaxllm.quantized import FORMATS, QuantFormat, QuantizedWeight

Quantization = Literal["fp8", "int8", "int4"]


def choose_weight_specs(model: Decoder, quantization: Quantization | None = None) -> Params:
    """Returns the parameter tree with a weight spec at each leaf."""
    if quantization is not None and quantization not in get_args(Quantization):
        raise ArgumentError(f"quantization is {quantization!r}; it must be fp8, int8, int4 or None")
    infos = model.param_info()

    def spec(path: Any, leaf: Any) -> Any:
        format = quantization and _format(model, quantization, infos[path].role, leaf.shape)
        if format is None:
            dtype = "float32" if infos[path].role in ("float32", "cache_scale") else model.dtype
            return jax.ShapeDtypeStruct(leaf.shape, dtype)
        return QuantizedWeight.abstract(format, leaf.shape, model.dtype)

    return dict(traverse_util.path_aware_map(spec, model.param_shapes()))


def convert(weight: Any, spec: Any) -> Any:
    """Casts or quantizes a weight to its spec.

    One that is already quantized must have the spec's format.
    """
    if isinstance(weight, QuantizedWeight):
        return replace(weight, dtype=spec.dtype)
    if isinstance(spec, QuantizedWeight):
        return quantize(weight, spec)
    return weight if weight.dtype == spec.dtype else weight.astype(spec.dtype)


def num_bytes(specs: Params) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(specs))


def describe_weight_specs(specs: Params) -> str:
    """Names the quantized formats in use, or the types if no weight is quantized."""
    leaves = traverse_util.flatten_dict(specs).values()
    formats = {leaf.format.name for leaf in leaves if isinstance(leaf, QuantizedWeight)}
    return " and ".join(sorted(formats or {leaf.dtype.name for leaf in leaves}))


def _format(
    model: Decoder, quantization: Quantization, role: Role, shape: tuple[int, ...]
) -> QuantFormat | None:
    """Returns None for the roles whose weights are small and sensitive, which stay unquantized."""
    if role not in ("projection", "per_head", "expert", "embedding", "head"):
        return None
    if quantization == "fp8":  # as in vLLM, and in the FP8 checkpoints that people publish
        return None if role in ("embedding", "head") else FORMATS["FP8"].fitted(shape[-1])
    if quantization == "int8":
        return FORMATS["Q8_0"]
    # The head's errors go straight into the logits. A K format loses less, if its blocks fit.
    is_head = role == ("embedding" if model.config.tie_word_embeddings else "head")
    better, other = ("Q6_K", "Q8_0") if is_head else ("Q4_K", "Q4_0")
    return FORMATS[other if shape[-1] % FORMATS[better].block else better]
