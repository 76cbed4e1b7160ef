"""Matmuls with a QuantizedWeight in plain JAX. They dequantize one slice of a matrix at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.ops.backend import Weight
from jaxllm.quantized import QuantizedWeight

SLICE = 1 << 25  # the most weights that are dequantized at once

Matmul = Callable[[jax.Array, jax.Array], jax.Array]  # float32 x @ matrix.T


def dequantize(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """Converts a quantized weight to an array of that type, and returns any other as it is."""
    return weight.dequantize().astype(dtype) if isinstance(weight, QuantizedWeight) else weight


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(matmul: Matmul, x: jax.Array, weight: QuantizedWeight) -> jax.Array:
    outs = [x]
    for rows in _slices(weight):
        outs.append(matmul(x, _dequantize_after(outs[-1], weight[rows]).astype(x.dtype)))
    return jnp.concatenate(outs[1:], axis=1)


def _forward(matmul: Matmul, x: jax.Array, weight: QuantizedWeight) -> Any:
    return multiply(matmul, x, weight), (x[:0], weight)


def _backward(matmul: Matmul, kept: Any, cotangents: jax.Array) -> Any:
    """JAX's own rule would keep every dequantized matrix until the backward pass."""
    like, weight = kept
    total = jnp.zeros((len(cotangents), weight.in_features), jnp.float32)
    for index, rows in enumerate(_slices(weight)):
        matrix = _dequantize_after(total if index else cotangents, weight[rows])
        total += matmul(cotangents[:, rows].astype(like.dtype), matrix.astype(like.dtype).T)
    return total.astype(like.dtype), None


multiply.defvjp(_forward, _backward)


def _slices(weight: QuantizedWeight) -> Iterator[slice]:
    outs, features = weight.shape
    rows = max(SLICE // features, 1)
    return (slice(first, first + rows) for first in range(0, outs, rows))


def _dequantize_after(earlier: jax.Array, weight: QuantizedWeight) -> jax.Array:
    """Dequantizes a weight, with a false dependency on `earlier`.

    Without it, XLA would dequantize the whole model before the first layer, or ahead of a loop.
    """
    never = earlier[0, 0] + 1 < earlier[0, 0]
    return weight.map_rows(lambda x: jnp.where(never, 0, x)).dequantize()
