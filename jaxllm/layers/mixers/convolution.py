"""The short depthwise convolutions that recurrent layers start with."""

import jax

from jaxllm.cache.specs import StateArray
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear


def conv_taps(channels: int, count: int, step: Step, name: str) -> jax.Array:
    """The weights [count, channels] of a depthwise convolution. Call it in a compact method."""
    return Linear(channels, count, axes=(None, "channels"), name=name).table(step)


def conv_state(channels: int, count: int) -> StateArray:
    """A convolution with `count` taps keeps the inputs that its next token will need."""
    return StateArray((count - 1, channels), (None, "channels"))
