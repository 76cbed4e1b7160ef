"""A mixture of experts, in place of a layer's MLP."""

import flax.linen as nn
import jax

from jaxllm.distributed.sharding import Axes
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear, parameter
from jaxllm.ops.backend import Routing, Weight


class Stacked(nn.Module):
    """The same matrix of every expert, as one array [experts, out_features, in_features]."""

    shape: tuple[int, int, int]
    axes: Axes

    @nn.compact
    def __call__(self) -> Weight:
        init = nn.initializers.normal(0.02)
        return parameter(self, "weight", init, self.shape, axes=self.axes, role="expert")


class Experts(nn.Module):
    count: int
    inner_size: int
    routing: Routing

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        count, inner, width = self.count, self.inner_size, x.shape[1]
        router, _ = Linear(width, count, role="router", name="gate").weights()
        weights = [
            Stacked((count, inner, width), ("experts", "mlp", "embed"), name="experts_gate")(),
            Stacked((count, inner, width), ("experts", "mlp", "embed"), name="experts_up")(),
            Stacked((count, width, inner), ("experts", "embed", "mlp"), name="experts_down")(),
        ]
        logits = step.backend.logits(x, router, step.live)
        return step.split.sum(step.backend.experts(x, logits, weights, self.routing, step.live))


def check_choice(chosen: int, count: int) -> None:
    if chosen > count:
        raise ValueError(f"num_experts_per_tok is {chosen}, and there are only {count} experts")
