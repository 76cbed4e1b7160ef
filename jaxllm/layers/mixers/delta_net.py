"""Gated DeltaNet: linear attention whose past is a state of fixed size, not a growing cache."""

from dataclasses import dataclass
from typing import Annotated

import flax.linen as nn
import jax
import msgspec

from jaxllm.cache.specs import Recurrent, StateArray
from jaxllm.layers.config import Config, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.linear import Linear, parameter, project
from jaxllm.layers.mixers.convolution import conv_state, conv_taps, first_decay, first_step_bias
from jaxllm.ops.backend import DeltaInputs

ROWS = ("channels", "embed")  # a mesh gives each device some key heads, with their value heads


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(Config):
    """For families that have Gated DeltaNet layers."""

    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2)] = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_value_heads ({self.linear_num_value_heads}) is not a multiple of "
                f"linear_num_key_heads ({self.linear_num_key_heads})"
            )

    @property
    def divided_counts(self) -> dict[str, int]:
        return super().divided_counts | {"key heads of linear attention": self.linear_num_key_heads}

    @property
    def delta_sizes(self) -> dict[str, int]:
        """The widths of the queries, the keys and the values."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return {"q": keys, "k": keys, "v": self.linear_num_value_heads * self.linear_value_head_dim}

    @property
    def delta_state(self) -> Recurrent:
        """A layer keeps the inputs of its three convolutions, and a matrix for each value head."""
        count, heads = self.linear_conv_kernel_dim, self.linear_num_value_heads
        shape = heads, self.linear_key_head_dim, self.linear_value_head_dim
        inputs = (conv_state(size, count) for size in self.delta_sizes.values())
        return Recurrent((*inputs, StateArray(shape, ("channels", None, None))))


class GatedDeltaNet(nn.Module):
    """Queries, keys and values each pass a short convolution, and then meet in the delta rule."""

    config: DeltaNetConfig

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c, (tokens, width) = self.config, x.shape
        sizes, heads = c.delta_sizes, c.linear_num_value_heads
        *qkv, z, a, b = project(
            x,
            step,
            *(Linear(width, size, axes=ROWS, name=f"{name}_proj") for name, size in sizes.items()),
            Linear(width, sizes["v"], axes=ROWS, name="z_proj"),
            Linear(width, heads, axes=ROWS, role="small_projection", name="a_proj"),
            Linear(width, heads, axes=ROWS, role="small_projection", name="b_proj"),
        )
        *inputs, matrices = state
        for i, (name, size) in enumerate(sizes.items()):
            taps = conv_taps(size, c.linear_conv_kernel_dim, step, f"{name}_conv")
            qkv[i], inputs[i] = step.context.convolve(qkv[i], taps, None, inputs[i], silu=True)

        q, k = (y.reshape(tokens, -1, c.linear_key_head_dim) for y in qkv[:2])
        v = qkv[2].reshape(tokens, -1, c.linear_value_head_dim)
        a_log, dt_bias = (
            parameter(self, name, init, (heads,), axes=ROWS[:1], role="float32")
            for name, init in (("A_log", first_decay), ("dt_bias", first_step_bias))
        )
        y, matrices = step.context.delta_rule(DeltaInputs(q, k, v, a, b, a_log, dt_bias), matrices)

        gain = parameter(self, "gain", nn.initializers.ones, v.shape[2:], role="float32")
        y = step.backend.norm(y.reshape(tokens, -1), gain, None, c.rms_norm_eps, step.live)
        y = step.backend.activate("silu", z, y, step.live)
        output = Linear(sizes["v"], width, axes=ROWS[::-1], name="out_proj")
        return output(y, step), (*inputs, matrices)
