"""The caller's own functions, and how they meet the residual stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxllm.errors import ArgumentError
from jaxllm.models.decoder import Decoder
from jaxllm.models.mesh import outside_any_mesh

# (layer, one token's residual [hidden] after it, the token's position) -> a new residual
Steer = Callable[[int, jax.Array, jax.Array], jax.Array]
# (one row's logits [vocab], its output so far [max_tokens], how many tokens that is) -> logits
LogitsFunction = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

INDEX = jax.ShapeDtypeStruct((), jnp.int32)


def as_argument(name: str, function: Any) -> Partial | None:
    """A form that `jax.jit` takes: the function is static, and a Partial's arrays are data."""
    if function is None or isinstance(function, Partial):
        return function
    if not callable(function):
        raise ArgumentError(f"{name} is a {type(function).__name__}; expected a function")
    return Partial(function)


def lift(name: str, function: Callable[..., Any], *examples: jax.ShapeDtypeStruct) -> Partial:
    """The function as a pytree, whose leaves are the arrays that it closes over.

    Its result must be shaped like its first argument.
    """
    with outside_any_mesh():  # it will run on one device's rows
        traced, result = jax.make_jaxpr(function, return_shape=True)(*examples)
    if getattr(result, "shape", None) != examples[0].shape:
        raise ArgumentError(f"{name} returned {result}; expected shape {examples[0].shape}")
    jaxpr = traced.jaxpr

    def lifted(consts: list[Any], *arguments: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, consts, *arguments)[0].astype(examples[0].dtype)

    return Partial(lifted, list(traced.consts))


def lift_steer(model: Decoder, steer: Steer | None) -> list[Partial]:
    """One function for each layer, or none at all."""
    if steer is None:
        return []
    residual = jax.ShapeDtypeStruct((model.config.hidden_size,), jnp.float32)
    layers = range(model.config.num_hidden_layers)
    return [lift("steer", functools.partial(steer, layer), residual, INDEX) for layer in layers]


class Tap:
    """Stands between the layers of one forward pass: it steers, then keeps what is asked for."""

    def __init__(self, steers: Sequence[Partial], layers: Sequence[int], positions: Any) -> None:
        self._steers, self._layers, self._positions = steers, layers, positions
        self._seen: dict[int, jax.Array] = {}

    def __call__(self, layer: int, x: jax.Array) -> jax.Array:
        self._seen[layer] = jax.vmap(self._steers[layer])(x, self._positions) if self._steers else x
        return self._seen[layer]

    def activations(self) -> jax.Array:
        """[tokens, layers, hidden]"""
        if not self._layers:
            return self._seen[0][:, None][:, :0]
        return jnp.stack([self._seen[layer] for layer in self._layers], axis=1)
