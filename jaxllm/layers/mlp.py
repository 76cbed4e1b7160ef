"""The feed-forward branch of a layer."""

import flax.linen as nn
import jax

from jaxllm.layers.config import Config
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear, project, project_gated


class MLP(nn.Module):
    config: Config
    inner_size: int | None = None  # in place of the config's

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        c = self.config
        names = ["gate_proj", "up_proj"] if c.gated else ["up_proj"]
        sizes, bias = (c.hidden_size, self.inner_size or c.inner_size), c.mlp_bias
        inputs = [Linear(*sizes, bias, ("mlp", "embed"), name=name) for name in names]
        if c.gated and not step.is_probed("mlp.hook_pre", "mlp.hook_pre_linear"):
            y = project_gated(x, step, c.activation, *inputs)
        else:
            first, *rest = project(x, step, *inputs)
            up = step.probe("mlp.hook_pre_linear", rest[0]) if rest else None
            y = step.backend.activate(
                c.activation, step.probe("mlp.hook_pre", first), up, step.live
            )
        y = step.probe("mlp.hook_post", y)
        return Linear(*sizes[::-1], bias, ("embed", "mlp"), name="down_proj")(y, step)
