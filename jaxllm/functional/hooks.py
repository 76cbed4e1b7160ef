"""Hooks: the caller's `steer` and `logits_fn`, and the capture of activations."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.tree_util import Partial

from jaxllm.distributed.mesh import outside_any_mesh
from jaxllm.errors import ArgumentError
from jaxllm.functional.jaxprs import evaluate, fingerprint, take_apart
from jaxllm.models.decoder import Decoder

# (layer, one token's residual [hidden] after it, the token's position) -> a new residual
Steer = Callable[[int, jax.Array, jax.Array], jax.Array]
# (one row's logits [vocab], its output so far [max_tokens], how many tokens that is) -> logits
LogitsFunction = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

INDEX = jax.ShapeDtypeStruct((), jnp.int32)


@dataclass(frozen=True)
class _Code:
    fingerprint: Hashable
    jaxpr: Jaxpr = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hook:
    """A caller's function, traced at one call: its code is static, and its values are data.

    `jax.jit` would know the function by its identity, and so keep the values that it closed over at
    its first call.
    """

    code: _Code = field(metadata={"static": True})
    consts: list[Any]  # the arrays that it closes over
    scalars: list[Any]
    bound: list[Any]  # a Partial's arrays

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        result = evaluate(self.code.jaxpr, self.consts, self.scalars, [*self.bound, *arguments])
        return jnp.asarray(result, jnp.float32)


def trace_steer(model: Decoder, steer: Steer | None) -> list[Hook]:
    """Returns one hook for each layer, or an empty list without `steer`."""
    if steer is None:
        return []
    residual = jax.ShapeDtypeStruct((model.config.hidden_size,), jnp.float32)
    layers = range(model.config.num_hidden_layers)
    return [trace("steer", steer, (layer,), residual, INDEX) for layer in layers]


def trace_logits_fn(
    model: Decoder, logits_fn: LogitsFunction | None, max_tokens: int
) -> Hook | None:
    if logits_fn is None:
        return None
    logits = jax.ShapeDtypeStruct((model.config.vocab_size,), jnp.float32)
    tokens = jax.ShapeDtypeStruct((max_tokens,), jnp.int32)
    return trace("logits_fn", logits_fn, (), logits, tokens, INDEX)


def trace(
    name: str, function: Any, static: tuple[int, ...], *examples: jax.ShapeDtypeStruct
) -> Hook:
    """Traces a function on the examples. Its result must have the shape of the first one."""
    if not callable(function):
        raise ArgumentError(f"{name} is a {type(function).__name__}; expected a function")
    bound, tree = jax.tree.flatten(function if isinstance(function, Partial) else Partial(function))

    def call(bound: list[Any], *arguments: jax.Array) -> Any:  # new, so JAX has no trace of it
        return jax.tree.unflatten(tree, bound)(*static, *arguments)

    with outside_any_mesh():  # it will run on one device's rows
        traced, result = jax.make_jaxpr(call, return_shape=True)(bound, *examples)
        if getattr(result, "shape", None) != examples[0].shape:
            raise ArgumentError(f"{name} returned {result}; expected shape {examples[0].shape}")
        jaxpr, consts, scalars = take_apart(traced)
        code = _Code(fingerprint(jaxpr), jaxpr)
    return Hook(code, _snapshot(consts), scalars, _snapshot(bound))


def _snapshot(values: Sequence[Any]) -> list[Any]:
    """Copies numpy arrays, which the caller may write to while the computation reads them."""
    return [np.array(x) if isinstance(x, np.ndarray) else x for x in values]


class Tap:
    """Is called after each layer of a forward pass, to steer and record the residual stream."""

    def __init__(self, steers: Sequence[Hook], layers: Sequence[int], positions: Any) -> None:
        self._steers, self._layers, self._positions = steers, layers, positions
        self._seen: dict[int, jax.Array] = {}

    def __call__(self, layer: int, x: jax.Array) -> jax.Array:
        self._seen[layer] = jax.vmap(self._steers[layer])(x, self._positions) if self._steers else x
        return self._seen[layer]

    def activations(self) -> jax.Array:
        """Returns the chosen layers' residual streams as [tokens, layers, hidden]."""
        if not self._layers:
            return self._seen[0][:, None][:, :0]
        return jnp.stack([self._seen[layer] for layer in self._layers], axis=1)
