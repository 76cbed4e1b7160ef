"""Checks the arguments of `generate` and `score`: shapes always, and values unless traced.

A traced value cannot raise an error, so each check of values also returns a mask of the valid ones.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllm.arrays import is_traced
from jaxllm.checkpoint.settings import DTYPES
from jaxllm.distributed.sharding import DATA, MODEL
from jaxllm.errors import ArgumentError
from jaxllm.models.decoder import Decoder


def mesh(value: Any) -> Mesh | None:
    if value is not None and not isinstance(value, Mesh):
        raise ArgumentError(f"mesh is a {type(value).__name__}; expected one from jax.make_mesh")
    if value is not None and not {MODEL, DATA} & {*value.axis_names}:
        raise ArgumentError(
            f"mesh has the axes {value.axis_names}; name one {MODEL!r} to shard the weights, or "
            f"{DATA!r} to divide the rows"
        )
    return value


def dtype(value: Any) -> str:
    name = value if isinstance(value, str) else jnp.dtype(value).name
    if name not in ("auto", *DTYPES):
        raise ArgumentError(f"dtype is {name!r}; it must be auto or one of {', '.join(DTYPES)}")
    return name


def array(name: str, value: Any, integers: bool) -> Any:
    """Converts an argument to an array.

    It is a numpy array unless traced, so that checking it starts no computation.
    """
    try:
        result = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError):
        raise ArgumentError(f"{name} is not a rectangular array of numbers") from None
    kinds = (jnp.integer,) if integers else (jnp.integer, jnp.floating)
    if result.size and not any(jnp.issubdtype(result.dtype, kind) for kind in kinds):
        wanted = "integers (tokenizer.batch makes them from text)" if name == "ids" else "integers"
        raise ArgumentError(
            f"{name} has type {result.dtype}; expected {wanted if integers else 'numbers'}"
        )
    return result


def require(name: str, values: Any, valid: Callable[[Any], Any], expected: str) -> Any:
    """Raises an error for the first invalid value, or returns the mask of valid ones if traced."""
    good = valid(values)
    if is_traced(good) or (good := np.asarray(good)).all():
        return good
    place = np.unravel_index(good.argmin(), good.shape)
    where = f"[{', '.join(map(str, place))}]" if place else ""
    raise ArgumentError(f"{name}{where} is {values[place]}; it must be {expected}")


def count(name: str, value: Any) -> int:
    """Checks a positive integer that decides a shape, and so cannot be traced."""
    if is_traced(value):
        raise ArgumentError(f"{name} decides a shape, so it cannot be traced; make it static")
    if not isinstance(value, int | np.integer) or value < 1:
        raise ArgumentError(f"{name} is {value!r}; it must be a positive integer")
    return int(value)


def key(value: Any, shape: tuple[int, ...] = ()) -> jax.Array:
    """Checks that `value` is one random key, or an array of keys with this shape."""
    if getattr(value, "dtype", None) == jnp.uint32 and value.shape[-1:] == (2,):  # a PRNGKey
        value = jax.random.wrap_key_data(value)
    if not isinstance(value, jax.Array) or not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise ArgumentError(f"key is {value!r}; expected a JAX key, such as jax.random.key(0)")
    if value.shape not in ((), shape):
        more = f", or {shape}" if shape else ""
        raise ArgumentError(f"key has shape {value.shape}; expected one key{more}")
    return value


class Prompts(NamedTuple):
    ids: Any  # int32 [..., L]; padding may hold any id
    lengths: Any  # int32 [...], from 0 to L
    valid: Any  # [...] whether the given length fitted, and the ids are in the vocabulary


def apart(**used: bool) -> None:
    """Refuses two arguments that are both in use."""
    if all(used.values()):
        raise ArgumentError(f"{' and '.join(used)} cannot be used together")


def prompts(
    model: Decoder,
    ids: Any,
    lengths: Any,
    max_tokens: int = 0,
    *,
    is_packed: bool = False,
    may_be_empty: bool = False,
) -> Prompts:
    """A row that `is_packed` with several sequences may be longer than the model's context."""
    ids, lengths = array("ids", ids, True), array("lengths", lengths, True)
    if ids.ndim == 0 or ids.size == 0 or lengths.shape != ids.shape[:-1]:
        raise ArgumentError(
            f"ids has shape {ids.shape} and lengths {lengths.shape}; expected [B, L] and [B], with "
            "at least one token"
        )
    width, vocab, context = ids.shape[-1], model.config.vocab_size, model.config.context_length
    if width + max_tokens > context and not is_packed:
        more = f" and max_tokens is {max_tokens:,}" if max_tokens else ""
        raise ArgumentError(
            f"ids has {width:,} positions{more}; the model's context is {context:,}"
        )
    least = 0 if may_be_empty else 1
    require("lengths", lengths, lambda n: (n >= least) & (n <= width), f"from {least} to {width}")
    if is_traced((ids, lengths)):
        return _traced_prompts(_int32(ids), _int32(lengths), vocab)
    padding = np.arange(width) >= lengths[..., None]
    require("ids", ids, lambda i: padding | (i >= 0) & (i < vocab), f"from 0 to {vocab - 1}")
    return Prompts(ids.astype(np.int32), lengths.astype(np.int32), np.ones(lengths.shape, bool))


def _traced_prompts(ids: Any, lengths: Any, vocab: int) -> Prompts:
    """Marks invalid rows.

    A row may be empty, and one whose length is out of range is treated as full.
    """
    width = ids.shape[-1]
    fits = (lengths >= 0) & (lengths <= width)
    padding = jnp.arange(width) >= lengths[..., None]
    known = (padding | (ids >= 0) & (ids < vocab)).all(axis=-1)
    return Prompts(ids, jnp.where(fits, lengths, width), fits & known)


def _int32(values: Any) -> Any:
    """Converts to int32.

    A value that does not fit becomes -1, so that it cannot wrap around to a valid one.
    """
    narrow = values.astype(np.int32)
    if values.dtype.itemsize <= 4:
        return narrow
    return (jnp if is_traced(values) else np).where(narrow == values, narrow, np.int32(-1))


def layers(model: Decoder, chosen: Sequence[int]) -> tuple[int, ...]:
    """Checks layer indices, and counts negative ones from the end."""
    depth = model.config.num_hidden_layers
    try:
        return tuple(range(depth)[operator.index(layer)] for layer in chosen)
    except (TypeError, IndexError):
        raise ArgumentError(
            f"layers is {chosen!r}; expected a list of integers from {-depth} to {depth - 1}"
        ) from None
