"""A backend whose operations give the values of kernels, with the derivatives of plain JAX.

So one forward pass serves both: it computes exactly what decoding does, and the backward pass
starts from its activations. The kernels' roundings count as having a slope of 1.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax

from jaxllm.ops.backend import Backend
from jaxllm.ops.gradients import with_derivative_of
from jaxllm.quantized import QuantizedWeight


def straight_through(kernels: Backend) -> Backend:
    """The result takes plain weights, and not prepared ones."""
    return cast(Backend, _StraightThrough(kernels))


def kernels_of(backend: Backend) -> Backend:
    """The backend that gives the values of one from `straight_through`. Any other gives its own."""
    return backend.kernels if isinstance(backend, _StraightThrough) else backend


def plain_backend(backend: Backend) -> Backend:
    """The backend that gives the derivatives."""
    return kernels_of(backend).differentiable()


def as_multiplied(backend: Backend, weights: Any) -> Any:
    """Converts plain weights to the type that the backend multiplies them in."""

    def is_quantized(weight: Any) -> bool:
        return isinstance(weight, QuantizedWeight)

    def convert(weight: Any) -> Any:
        dtype = backend.activation_dtype(weight.dtype)
        return weight if is_quantized(weight) else weight.astype(dtype)

    return jax.tree.map(convert, weights, is_leaf=is_quantized)


def _operation(name: str, static: Sequence[int] = (), weights: int | None = None) -> Any:
    """`static` has the places of the arguments that are no arrays. `weights` is that of any."""

    def method(self: "_StraightThrough", *arguments: Any) -> Any:
        def call(backend: Backend, *given: Any) -> Any:
            return getattr(backend, name)(
                *(arguments[i] if i in static else x for i, x in enumerate(given))
            )

        def plain(*given: Any) -> Any:
            own = (
                as_multiplied(self.kernels, x) if i == weights else x for i, x in enumerate(given)
            )
            return call(self.kernels.differentiable(), *own)

        both = with_derivative_of(plain, functools.partial(call, self.kernels))
        return both(*(None if i in static else x for i, x in enumerate(arguments)))

    return method


@dataclass(frozen=True)
class _StraightThrough:
    kernels: Backend

    embed = _operation("embed")
    linear = _operation("linear", weights=1)
    gated_linear = _operation("gated_linear", static=[4], weights=1)
    output_linear = _operation("output_linear", weights=1)
    logits = _operation("logits", weights=1)
    add_lora = _operation("add_lora")
    head_linear = _operation("head_linear", weights=1)
    route = _operation("route", static=[2])
    experts = _operation("experts", static=[3], weights=2)
    norm = _operation("norm", static=[3])
    branch_norm = _operation("branch_norm", static=[4, 6])
    apply_rope = _operation("apply_rope")
    activate = _operation("activate", static=[0])
    soft_cap = _operation("soft_cap", static=[1])
    add = _operation("add")

    def differentiable(self) -> "_StraightThrough":
        return self

    def __getattr__(self, name: str) -> Any:
        """The operations on the cache are the kernels' own, and have no derivative."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.kernels, name)
