"""A model's parameter tree: checking one, and putting it in the form that its backend reads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.errors import ArgumentError
from jaxllm.functional import checks
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.forms import Quantization, choose_forms, convert
from jaxllm.ops.backend import Backend, Weight
from jaxllm.ops.huge_pages import HugePages
from jaxllm.quantized import QuantizedWeight


def prepare(model: Decoder, params: Params) -> Params:
    """`params` in the form that the model's backend reads fastest. Pure and idempotent.

    `generate` does this itself on every call; doing it once saves that time. The result has no
    gradient, so `score` takes the plain parameters.
    """
    check_params(model, params)
    prepared: Params = map_weights(Preparer(model.backend), params)
    return prepared


def adopt_params(model: Decoder, forms: Params, params: Params) -> Params:
    """Like `prepare`, after giving the weights their forms and moving them to the device."""
    check_params(model, params)
    preparer, device = Preparer(model.backend), jax.devices(model.backend.platform)[0]

    def adopt(weight: Weight, form: Any) -> Weight:
        held, wanted = _describe(weight), _describe(form)
        if held != wanted and not is_plain(weight):
            raise ArgumentError(f"params were prepared in {held}; expected {wanted}")
        if is_packed(weight):
            return replace(weight, dtype=form.dtype)
        return preparer(jax.device_put(convert(weight, form), device))

    adopted: Params = map_weights(adopt, params, forms)
    return adopted


def forms_of(
    model: Decoder, params: Params, quantization: Quantization | None, keep_types: bool
) -> Params:
    """Those in which to serve `params`. What is quantized stays as it is."""

    def form(weight: Weight, chosen: Any) -> Any:
        if is_quantized(weight):
            return QuantizedWeight.abstract(weight.format, weight.shape, model.dtype)
        if keep_types and len(weight.shape) == 1:  # as a GGUF file's float32 norms
            return jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        return chosen

    forms: Params = map_weights(form, params, choose_forms(model, quantization))
    return forms


class Preparer:
    """Prepares weights one at a time. New arrays outside any trace share huge pages."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._pages = backend, HugePages(backend.platform)

    def __call__(self, weight: Weight) -> Weight:
        prepared = self._backend.prepare(weight)
        if prepared is weight or checks.is_traced(prepared):
            return prepared
        return self._pages.adopt(prepared)


def map_weights(function: Any, params: Any, *others: Any) -> Any:
    """Like jax.tree.map, with a prepared weight as one leaf, and any mapping as a dict."""
    if isinstance(params, Mapping):
        return {
            name: map_weights(function, value, *(other[name] for other in others))
            for name, value in params.items()
        }
    return function(params, *others)


def is_plain(weight: Weight) -> bool:
    return jax.tree_util.all_leaves([weight])


def is_quantized(weight: Weight) -> bool:
    return not is_plain(weight) and weight.format is not None


def is_packed(weight: Weight) -> bool:
    return not (is_plain(weight) or isinstance(weight, QuantizedWeight))


def weight_dtype(model: Decoder, params: Params) -> str:
    return str(params[model.head_name]["weight"].dtype.name)


def check_params(model: Decoder, params: Any, plain_for: str | None = None) -> None:
    """Names the first path at which `params` is not the model's tree.

    `plain_for` names a caller that cannot take prepared weights.
    """
    checks.model(model)
    if plain_for is None and model.backend.name != "cpu":
        plain_for = f"the {model.backend.name} backend"
    _check(model.param_shapes(), params, "params", plain_for)


def _describe(weight: Weight) -> str:
    return str(weight.format.name if is_quantized(weight) else weight.dtype.name)


def _check(expected: Any, given: Any, path: str, plain_for: str | None) -> None:
    if isinstance(expected, Mapping):
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{path} is a {type(given).__name__}; expected a dict")
        for name in [*expected, *(name for name in given if name not in expected)]:
            if name not in given or name not in expected:
                fault = "is missing" if name in expected else "is not a parameter of the model"
                raise ArgumentError(f"{path}[{name!r}] {fault}")
            _check(expected[name], given[name], f"{path}[{name!r}]", plain_for)
    elif not hasattr(given, "shape"):
        raise ArgumentError(f"{path} is a {type(given).__name__}; expected an array")
    elif given.shape != expected.shape:
        raise ArgumentError(f"{path} has shape {given.shape}; the model's is {expected.shape}")
    elif not jnp.issubdtype(given.dtype, jnp.floating):
        raise ArgumentError(f"{path} has type {given.dtype}; expected a floating-point type")
    elif plain_for and is_packed(given):
        raise ArgumentError(f"{path} is prepared, and {plain_for} takes the plain parameters")
