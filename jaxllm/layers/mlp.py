"""The feed-forward branch of a layer."""

import flax.linen as nn
import jax

from jaxllm.layers.config import Config
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear, project


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        c = self.config
        names = ["gate_proj", "up_proj"] if c.gated else ["up_proj"]
        sizes, bias = (c.hidden_size, c.inner_size), c.mlp_bias
        inputs = [Linear(*sizes, bias, ("mlp", "embed"), name=name) for name in names]
        first, *up = project(x, step, *inputs)
        y = step.backend.activate(c.activation, first, up[0] if up else None, step.live)
        return Linear(*sizes[::-1], bias, ("embed", "mlp"), name="down_proj")(y, step)
