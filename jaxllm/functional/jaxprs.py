"""Separates a jaxpr's code from its constants, so that new constants need no compilation."""

from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# These hold their derivative as Python functions, which are new objects in every trace.
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Returns a key that is equal only for jaxprs with the same results and gradients."""
    forward = _describe_jaxpr(jaxpr)
    if not any(_has_custom_derivative(eqn) for eqn in _all_equations(jaxpr)):
        return forward

    def total(inputs: list[list[Any]]) -> Any:
        return evaluate(jaxpr, *inputs).astype(float).sum()

    groups: list[Any] = [jaxpr.constvars, _literals(jaxpr), jaxpr.invars]
    inputs = [[jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in own] for own in groups]
    try:
        gradient = jax.make_jaxpr(jax.grad(total, allow_int=True))(inputs)
    except (ValueError, TypeError, NotImplementedError):  # it has no gradient to compare
        return object()
    return forward, _describe(gradient)


def take_apart(closed: ClosedJaxpr) -> tuple[Jaxpr, list[Any], list[Any]]:
    """Returns the jaxpr, the arrays that it closes over, and the scalars in its equations.

    The returned jaxpr keeps none of those values. If it did, JAX would reuse its conversion of a
    float64 array in later traces, even after the array had changed.
    """
    scalars = [np.array(atom.val, atom.aval.dtype) for atom in _literals(closed.jaxpr)]
    blank = _with_scalars(closed.jaxpr, [np.zeros_like(scalar) for scalar in scalars])
    return ClosedJaxpr(blank, [np.zeros(0)] * len(closed.consts)).jaxpr, closed.consts, scalars


def evaluate(jaxpr: Jaxpr, consts: list[Any], scalars: list[Any], arguments: list[Any]) -> Any:
    """Runs a jaxpr from `take_apart`, and returns its one result."""
    return jax.core.eval_jaxpr(_with_scalars(jaxpr, scalars), consts, *arguments)[0]


def _literals(jaxpr: Jaxpr) -> list[Any]:
    return [atom for eqn in jaxpr.eqns for atom in eqn.invars if isinstance(atom, Literal)]


def _with_scalars(jaxpr: Jaxpr, scalars: list[Any]) -> Any:
    values = iter(scalars)

    def fill(atom: Any) -> Any:
        return Literal(next(values), atom.aval) if isinstance(atom, Literal) else atom

    eqns = [eqn.replace(invars=list(map(fill, eqn.invars))) for eqn in jaxpr.eqns]
    return jaxpr.replace(eqns=eqns)


def _describe_jaxpr(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def atoms(each: Any) -> Hashable:
        return tuple(
            (atom.aval, "literal", _describe(np.asarray(atom.val)))
            if isinstance(atom, Literal)
            else (atom.aval, numbers.setdefault(atom, len(numbers)))
            for atom in each
        )

    def equation(eqn: JaxprEqn) -> Hashable:
        params = sorted(eqn.params.items())
        if _has_custom_derivative(eqn):
            params = [(name, value) for name, value in params if isinstance(value, ClosedJaxpr)]
        inputs = atoms(eqn.invars)
        return eqn.primitive, inputs, _describe(tuple(params)), atoms(eqn.outvars)

    inputs = atoms(jaxpr.constvars), atoms(jaxpr.invars)
    return inputs, tuple(map(equation, jaxpr.eqns)), atoms(jaxpr.outvars)


def _describe(value: Any) -> Hashable:
    """Returns a hashable key for a value.

    A value that cannot be compared gets a unique key, and so causes a new compilation.
    """
    if isinstance(value, ClosedJaxpr):
        return _describe_jaxpr(value.jaxpr), _describe(tuple(value.consts))
    if isinstance(value, Jaxpr):
        return _describe_jaxpr(value)
    if type(value) in (tuple, list):
        return tuple(map(_describe, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _describe(jax.random.key_data(value))
    if isinstance(value, np.ndarray | jax.Array):
        return value.dtype, value.shape, np.asarray(value).tobytes()
    return value if isinstance(value, Hashable) else object()


def _has_custom_derivative(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(CUSTOM_DERIVATIVES)


def _all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for value in jax.tree.leaves(eqn.params):
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from _all_equations(value if isinstance(value, Jaxpr) else value.jaxpr)
