"""A forward pass over whole sequences, which has a gradient.

It runs the same layers as `generate`, on plain JAX operations and with attention that needs no
cache, since neither kernels nor paged loops have a gradient.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxllm.checkpoint.preparing import is_plain, map_weights
from jaxllm.distributed.mesh import by_rows
from jaxllm.functional.sequences.layout import Layout
from jaxllm.layers.context import Step
from jaxllm.layers.past import Past
from jaxllm.models import interceptors
from jaxllm.models.adapters import HEAD, Adapter, stack_adapters
from jaxllm.models.decoder import Decoder, Params, Tap
from jaxllm.ops.gradients import Reused, with_derivative_of

Array = jax.Array
T = TypeVar("T")
LOGIT_ROWS = 128  # positions whose logits exist at one time, in the backward pass too


def with_stable_gradient(
    function: Callable[[Decoder, Params, Any], T], model: Decoder, params: Params, inputs: Any
) -> T:
    """Calls the function. In two cases, its gradient is that of the same weights in float32.

    A token's share of a mean loss's gradient is too small for float16, and would be lost. And on
    some backends the float32 gradient is the faster one.
    """
    weights = traverse_util.flatten_dict(map_weights(lambda weight: weight, params)).values()
    underflows = "float16" in (model.dtype, *(weight.dtype.name for weight in weights))
    dtypes = {weight.dtype for weight in weights if is_plain(weight) and weight.ndim > 1}
    prefers_wide = any(model.backend.gradient_dtype(dtype) != dtype for dtype in dtypes)
    plain = functools.partial(function, model)

    def wide(params: Params, inputs: Any) -> T:
        return function(model.clone(dtype="float32"), map_weights(_in_float32, params), inputs)

    if interceptors.active():  # a custom derivative cannot see what an interceptor closes over
        return (wide if underflows else plain)(params, inputs)
    if underflows or prefers_wide:
        both = with_derivative_of(interceptors.pinned(wide), interceptors.pinned(plain))
        result: T = both(params, inputs)
        return result
    return plain(params, inputs)


def _in_float32(weight: Any) -> Any:
    wide = jnp.dtype("float32")
    return jnp.asarray(weight, wide) if is_plain(weight) else replace(weight, dtype=wide)


def on_each_device(
    function: Callable[[Decoder, Any, Any, Any], T],
    model: Decoder,
    params: Params,
    adapter: Adapter | None,
    shared: Any,
    rows: Any,
) -> T:
    """Calls function(model, variables, shared, rows) with each device's part of the rows."""
    adapters = stack_adapters(model, [adapter]) if adapter else {}
    variables = model.share({"params": params, "adapters": adapters})
    own = model.shard.clone(backend=model.backend.differentiable())
    if model.mesh is None:
        return function(own, variables, shared, rows)

    def on_device(both: tuple[Reused, Any], rows: Any) -> T:  # each adds to the gradient
        return function(own, both[0].read(), both[1], rows)

    on_mesh = jax.jit(functools.partial(by_rows, model.mesh, on_device))
    result: T = on_mesh((Reused.of(variables), shared), rows)
    return result


def hidden_states(
    model: Decoder, variables: Any, layout: Layout, tap: Tap | None, remat: bool, **step: Any
) -> Array:
    """Returns [tokens, hidden], in the layout's order. `step` has fields of a Step."""
    live = jnp.int32(len(layout.tokens))
    own = Step(model.backend, live, layout.context, split=model.split, **step)
    past = Past.without_cache(model.cache_specs(), layout.context)
    inputs = layout.tokens, layout.positions, own, past, tap, remat
    outputs: Any = model.apply(variables, *inputs, method="run")
    hidden: Array = outputs[0]
    return hidden


def head_of(model: Decoder, variables: Any) -> Params:
    """The variables that the model's `logits` reads."""
    return {
        "params": {model.head_name: variables["params"][model.head_name]},
        "adapters": {HEAD: variables.get("adapters", {}).get(HEAD, {})},
    }


def mask(x: Array, kept: Array, invalid: Array) -> Array:
    """Zeroes x [B, L, ...] where it is not `kept`, and gives invalid rows' values NaN.

    A gradient that depends on such a value overflows to NaN as well, rather than leaving the row
    out unnoticed. One that does not is multiplied as zero, and so stays right.
    """
    kept, invalid = (y.reshape(*y.shape, *[1] * (x.ndim - y.ndim)) for y in (kept, kept & invalid))
    huge = jnp.where(invalid, jnp.finfo(jnp.float32).max, 1)
    return jnp.where(kept, x * huge, 0) * huge + jnp.where(invalid, jnp.nan, 0)
