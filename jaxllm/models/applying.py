"""Applies a layer under a jit of its own, with the variables that its model has for it."""

import functools
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxllm.layers.context import State, Step
from jaxllm.layers.contexts.paged import Paged
from jaxllm.layers.layer import Layer
from jaxllm.models import interceptors


def apply_layer(
    owner: nn.Module, name: str, layer: Layer, x: jax.Array, state: State, step: Step, remat: bool
) -> tuple[jax.Array, State]:
    if owner.is_initializing() and not owner.has_variable("params", name):
        init = type(layer).init if interceptors.active() else _init_layer
        for kind, tree in init(layer, owner.make_rng("params"), x, state, step).items():
            owner.put_variable(kind, name, tree)
    params: Any = owner.get_variable("params", name)
    all_probes = step.probes
    step = replace(step, probes=all_probes.of_layer(name) if all_probes else None)
    variables = {"params": params, "adapters": owner.get_variable("adapters", name, {})}
    run: Any = functools.partial(_recompute_layer if remat else _apply_layer, layer)
    if interceptors.active():  # a new function each time, so that JAX reuses no trace
        run = functools.partial(_run_layer, layer)
        run = jax.checkpoint(run) if remat else run
    elif step.probes is None:
        step = replace(step, weight_dtype=_widest_dtype(params))
    x, state, seen = run(variables, x, state, step)
    if all_probes and seen:
        all_probes.collect(name, seen)
    return x, state


def _run_layer(layer: Layer, variables: Any, x: jax.Array, state: State, step: Step) -> Any:
    outputs: Any = layer.apply(variables, step.probe("hook_resid_pre", x), state, step)
    x, state = outputs
    return step.probe("hook_resid_post", x), state, step.probes and step.probes.seen


def _widest_dtype(params: Any) -> Any:
    matrices = (weight for weight in flatten_dict(params).values() if len(weight.shape) > 1)
    return jnp.result_type(*{weight.dtype for weight in matrices} or [jnp.float32])


def apply_last_layer(
    owner: nn.Module, name: str, layer: Layer, x: jax.Array, state: State, step: Step, remat: bool
) -> tuple[jax.Array, State]:
    """For the last layer that writes to the cache, and any after it.

    Of tokens that are `Batch.unread`, only the keys and values are needed. So the layer is applied
    to all tokens for its state, which lets the compiler drop the rest of it, and then to the tokens
    that are read.
    """
    y, state = apply_layer(owner, name, layer, x, state, step, remat)
    paged = step.context
    if not isinstance(paged, Paged) or paged.batch.unread is None:
        return y, state
    if paged.state_slots:  # a recurrent state has moved on
        return y, state
    read, places = paged.read()
    y, state = apply_layer(owner, name, layer, x[read.rows], state, step.for_half(read), remat)
    return y[places], state


# The layers are unrolled, but those of a kind are traced once rather than once each.
@functools.partial(jax.jit, static_argnums=0)
def _apply_layer(layer: Layer, variables: Any, *args: Any) -> Any:
    with interceptors.only():  # a backward pass may get here inside a later block
        return _run_layer(layer, variables, *args)


# Like jax.checkpoint, under which XLA:CPU would recompute all layers early and save little.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recompute_layer(layer: Layer, variables: Any, x: jax.Array, *args: Any) -> Any:
    return _apply_layer(layer, variables, x, *args)


def _keep_inputs(layer: Layer, *inputs: Any) -> Any:
    return _apply_layer(layer, *inputs), inputs


def _recompute(layer: Layer, inputs: Any, cotangents: Any) -> Any:
    variables, x, *args = inputs
    x = jnp.where(jnp.isnan(cotangents[0]), cotangents[0], x)  # the same x, but not ready sooner
    return jax.vjp(functools.partial(_apply_layer, layer), variables, x, *args)[1](cotangents)


_recompute_layer.defvjp(_keep_inputs, _recompute)


@functools.partial(jax.jit, static_argnums=0)
def _init_layer(layer: Layer, key: jax.Array, *args: Any) -> Any:
    return layer.init(key, *args)
