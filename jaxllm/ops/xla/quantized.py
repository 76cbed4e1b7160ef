"""Products with a QuantizedWeight in plain JAX, which widen one slice of one matrix at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.ops.backend import Weight
from jaxllm.quantized import QuantizedWeight

SLICE = 1 << 25  # the most weights that are widened at once

Product = Callable[[jax.Array, jax.Array], jax.Array]  # float32 x @ matrix.T


def dequantize(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """A quantized weight as an array of that type, and any other as it is."""
    return weight.dequantize().astype(dtype) if isinstance(weight, QuantizedWeight) else weight


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(product: Product, x: jax.Array, weight: QuantizedWeight) -> jax.Array:
    outs = [x]
    for rows in _slices(weight):
        outs.append(product(x, _widen_after(outs[-1], weight[rows]).astype(x.dtype)))
    return jnp.concatenate(outs[1:], axis=1)


def _forward(product: Product, x: jax.Array, weight: QuantizedWeight) -> Any:
    return multiply(product, x, weight), (x[:0], weight)


def _backward(product: Product, kept: Any, cotangents: jax.Array) -> Any:
    """JAX's own would keep every widened matrix until the backward pass."""
    like, weight = kept
    total = jnp.zeros((len(cotangents), weight.in_features), jnp.float32)
    for index, rows in enumerate(_slices(weight)):
        matrix = _widen_after(total if index else cotangents, weight[rows])
        total += product(cotangents[:, rows].astype(like.dtype), matrix.astype(like.dtype).T)
    return total.astype(like.dtype), None


multiply.defvjp(_forward, _backward)


def _slices(weight: QuantizedWeight) -> Iterator[slice]:
    outs, features = weight.shape
    rows = max(SLICE // features, 1)
    return (slice(first, first + rows) for first in range(0, outs, rows))


def _widen_after(earlier: jax.Array, weight: QuantizedWeight) -> jax.Array:
    """Left free, XLA would widen the whole model before the first layer, or ahead of a loop."""
    never = earlier[0, 0] + 1 < earlier[0, 0]
    return jax.tree.map(lambda x: jnp.where(never, 0, x), weight).dequantize()  # type: ignore[no-any-return]
