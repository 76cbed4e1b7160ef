"""The layers that model families are built from. Activations are [tokens, features].

Modules and parameters carry their Hugging Face names, so a parameter's path is its tensor's name.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxllm.models.config import Config
from jaxllm.models.step import State, Step
from jaxllm.ops.backend import Weight


def parameter(module: nn.Module, name: str, init: Callable[..., Any], *args: Any) -> Any:
    """Like `module.param`, but accepts a stored value in any form, such as a packed weight."""
    if module.is_initializing() and not module.has_variable("params", name):
        return module.param(name, init, *args)
    return module.get_variable("params", name)


class Linear(nn.Module):
    in_features: int
    out_features: int
    use_bias: bool = False

    @nn.compact
    def weights(self) -> tuple[Weight, jax.Array | None]:
        shape = (self.out_features, self.in_features)
        weight = parameter(self, "weight", nn.initializers.normal(0.02), shape)
        bias = parameter(self, "bias", nn.initializers.zeros, shape[:1]) if self.use_bias else None
        return weight, bias

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        return project(x, step, self)[0]


def project(x: jax.Array, step: Step, *layers: Linear) -> list[jax.Array]:
    """Applies several linear layers to one input, as a single operation of the backend."""
    weights, biases = zip(*(layer.weights() for layer in layers), strict=True)
    outs = step.backend.linear(x, weights, step.live)
    return [y if b is None else y + b.astype(y.dtype) for y, b in zip(outs, biases, strict=True)]


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        gain = parameter(self, "weight", nn.initializers.ones, x.shape[-1:])
        return step.backend.rms_norm(x, gain, self.eps, step.live)


class GatedMLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        c = self.config
        gate, up = project(
            x,
            step,
            Linear(c.hidden_size, c.intermediate_size, c.mlp_bias, name="gate_proj"),
            Linear(c.hidden_size, c.intermediate_size, c.mlp_bias, name="up_proj"),
        )
        down = Linear(c.intermediate_size, c.hidden_size, c.mlp_bias, name="down_proj")
        return down(step.backend.swiglu(gate, up, step.live), step)


class SelfAttention(nn.Module):
    """Grouped-query attention with rotary positions."""

    config: Config
    qk_norm: bool = False  # normalise queries and keys, over all heads together

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        q_width, kv_width = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        q, k, v = project(
            x,
            step,
            Linear(c.hidden_size, q_width, c.attention_bias, name="q_proj"),
            Linear(c.hidden_size, kv_width, c.attention_bias, name="k_proj"),
            Linear(c.hidden_size, kv_width, c.attention_bias, name="v_proj"),
        )
        if self.qk_norm:
            q = RMSNorm(c.rms_norm_eps, name="q_norm")(q, step)
            k = RMSNorm(c.rms_norm_eps, name="k_norm")(k, step)
        q, k, v = (y.reshape(len(x), -1, c.head_size) for y in (q, k, v))
        q, k = step.backend.rotate(q, k, step.cos, step.sin, step.live)
        mixed, state = step.attend(q, k, v, state, c.scoring)
        output = Linear(q_width, c.hidden_size, c.attention_bias, name="o_proj")
        return output(mixed.reshape(len(x), q_width), step), state
