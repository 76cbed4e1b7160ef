"""Mamba-2: a state-space layer, whose past is one matrix for each head."""

from dataclasses import dataclass
from typing import Annotated, Any

import flax.linen as nn
import jax
import msgspec

from jaxllm.cache.specs import Recurrent, StateArray
from jaxllm.layers.config import Config, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.linear import Linear, Role, parameter, project
from jaxllm.layers.mixers.convolution import conv_state, conv_taps, first_decay, first_step_bias
from jaxllm.layers.norm import unit_norm
from jaxllm.ops.backend import ScanInputs

ROWS = ("channels", "embed")  # a mesh gives each device some groups, with their heads
FIRST_VALUES: dict[str, Any] = {
    "A_log": first_decay,
    "dt_bias": first_step_bias,
    "D": nn.initializers.ones,
    "gain": nn.initializers.ones,
}


@dataclass(frozen=True, kw_only=True)
class MambaConfig(Config):
    """For families that have Mamba-2 layers."""

    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Annotated[int, msgspec.Meta(ge=2)] = 4
    use_conv_bias: bool = True
    use_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mamba_num_heads % self.n_groups:
            raise ValueError(
                f"mamba_num_heads ({self.mamba_num_heads}) is not a multiple of n_groups "
                f"({self.n_groups})"
            )

    @property
    def divided_counts(self) -> dict[str, int]:
        return super().divided_counts | {"groups of Mamba heads": self.n_groups}

    @property
    def convolved_sizes(self) -> dict[str, int]:
        """The widths of the values, the keys and the queries, by Mamba's names for them."""
        keys = self.n_groups * self.ssm_state_size
        return {"x": self.mamba_num_heads * self.mamba_head_dim, "b": keys, "c": keys}

    @property
    def mamba_inputs(self) -> dict[str, int]:
        """The widths of all that the input is projected to, in the order of a checkpoint's."""
        sizes = self.convolved_sizes
        return {"z": sizes["x"], **sizes, "dt": self.mamba_num_heads}

    @property
    def mamba_state(self) -> Recurrent:
        """A layer keeps the inputs of its three convolutions, and a matrix for each head."""
        inputs = (conv_state(size, self.conv_kernel) for size in self.convolved_sizes.values())
        shape = self.mamba_num_heads, self.ssm_state_size, self.mamba_head_dim
        return Recurrent((*inputs, StateArray(shape, ("channels", None, None))))


class Mamba(nn.Module):
    config: MambaConfig

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c, (tokens, width) = self.config, x.shape
        inner, heads = c.convolved_sizes["x"], c.mamba_num_heads

        def projection(name: str, size: int) -> Linear:
            role: Role = "small_projection" if name == "dt" else "projection"
            return Linear(width, size, c.use_bias, ROWS, role, name=f"{name}_proj")

        def vector(name: str, size: int) -> jax.Array:
            init = FIRST_VALUES.get(name, nn.initializers.zeros)
            own: jax.Array = parameter(self, name, init, (size,), axes=ROWS[:1], role="float32")
            return own

        z, *parts, dt = project(x, step, *(projection(*own) for own in c.mamba_inputs.items()))
        *inputs, matrices = state
        for i, (name, size) in enumerate(c.convolved_sizes.items()):
            taps = conv_taps(size, c.conv_kernel, step, f"{name}_conv")
            bias = vector(f"{name}_conv_bias", size) if c.use_conv_bias else None
            parts[i], inputs[i] = step.context.convolve(parts[i], taps, bias, inputs[i], silu=True)

        values = parts[0].reshape(tokens, -1, c.mamba_head_dim)
        keys, queries = (y.reshape(tokens, -1, c.ssm_state_size) for y in parts[1:])
        constants = [vector(name, heads) for name in ("A_log", "dt_bias", "D")]
        scanned = ScanInputs(queries, keys, values, dt, *constants)
        y, matrices = step.context.selective_scan(scanned, matrices)

        y = step.backend.activate("silu", z, y.reshape(tokens, -1), step.live)
        y = unit_norm(y, inner // c.n_groups, c.rms_norm_eps, step) * vector("gain", inner)
        output = Linear(inner, width, c.use_bias, ROWS[::-1], name="out_proj")
        return output(y, step), (*inputs, matrices)
