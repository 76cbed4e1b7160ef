"""What recurrent layers share: their short depthwise convolutions, and their first values."""

import math

import jax
import jax.numpy as jnp

from jaxllm.cache.specs import StateArray
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear


def conv_taps(channels: int, count: int, step: Step, name: str) -> jax.Array:
    """The weights [count, channels] of a depthwise convolution. Call it in a compact method."""
    axes = None, "channels"
    return Linear(channels, count, axes=axes, init_weight=_first_taps, name=name).table(step)


def conv_state(channels: int, count: int) -> StateArray:
    """A convolution with `count` taps keeps the inputs that its next token will need."""
    return StateArray((count - 1, channels), (None, "channels"))


def first_decay(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A_log, for decay rates from 1 to 16, as in the Mamba-2 paper."""
    return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))


def first_step_bias(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """dt_bias, whose softplus is a step from 0.001 to 0.1."""
    return jnp.log(jnp.expm1(10 ** jax.random.uniform(key, shape, minval=-3, maxval=-1)))


def _first_taps(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, minval=-1) / math.sqrt(shape[0])
