"""Keeps sums of gradients in float32 where the arrays themselves have 16 bits.

JAX adds up an array's gradient in the array's own type. In bfloat16 a sum stops growing once it is
a few hundred times its terms, which a loop, a gather or a large mesh soon reaches. Nothing here
changes a result, or costs anything without a gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


class Reused(NamedTuple):
    """A pytree that is read many times, such as by each pass of a loop."""

    values: Any
    wide: Any  # the same values in float32, which only gradients go through

    @classmethod
    def of(cls, tree: Any) -> "Reused":
        return cls(tree, jax.tree.map(lambda x: x.astype("float32") if _narrow(x) else x, tree))

    def read(self) -> Any:
        """Returns the pytree. The gradients of all reads add up in float32."""

        def read(value: Any, wide: Any) -> Any:
            return _read(jax.lax.stop_gradient(value), wide) if _narrow(value) else value

        return jax.tree.map(read, self.values, self.wide)


def take(weight: Any, *index: Any) -> Any:
    """weight[*index] of an array or a quantized weight, where None stands for a whole axis.

    The gradients of repeated indices add up in float32.
    """
    return jax.tree.map(lambda x: (_take if _narrow(x) else _gather)(x, index), weight)


def with_derivative_of(other: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Returns a function with the values of `function` and the derivative of `other`.

    `function` runs outside the custom derivative, which cannot hold a GPU kernel's mutable arrays.
    """

    def jvp(primals: Any, tangents: Any) -> Any:
        _, slopes = moving_jvp(other, primals[1:], tangents[1:])
        return attach(*primals), jax.tree.map(_in_type_of, primals[0], slopes)

    attach = jax.custom_jvp(lambda values, *inputs: values)
    attach.defjvp(jvp, symbolic_zeros=True)
    return lambda *inputs: attach(jax.jit(function)(*jax.lax.stop_gradient(inputs)), *inputs)


def moving_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """`jax.jvp`, for tangents of which some are symbolic zeros."""
    (leaves, tree), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moving = {i: x for i, x in enumerate(changes) if not isinstance(x, SymbolicZero)}

    def of_moving(moved: dict[int, Any]) -> Any:
        return function(*jax.tree.unflatten(tree, [moved.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving])


def _in_type_of(value: Any, slope: Any) -> Any:
    return slope.astype(value.dtype) if jnp.issubdtype(value.dtype, jnp.floating) else slope


def _gather(table: jax.Array, index: Any) -> jax.Array:
    return table[tuple(slice(None) if part is None else part for part in index)]


_take = jax.custom_jvp(_gather)


@_take.defjvp
def _take_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    table, index = primals
    return _take(table, index), _gather(tangents[0].astype(jnp.float32), index).astype(table.dtype)


@jax.custom_jvp
def _read(value: jax.Array, wide: jax.Array) -> jax.Array:
    return value


@_read.defjvp
def _read_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _read(*primals), tangents[1].astype(primals[0].dtype)


def _narrow(x: Any) -> bool:
    return x.dtype in (jnp.bfloat16, jnp.float16)
