"""A mixture of experts, in place of a layer's MLP."""

import flax.linen as nn
import jax

from jaxllm.distributed.sharding import Axes
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear, parameter
from jaxllm.ops.backend import Routing, Weight


class Stacked(nn.Module):
    """One matrix of each expert."""

    shape: tuple[int, int, int]
    axes: Axes

    @nn.compact
    def __call__(self) -> Weight:
        return parameter(self, "weight", nn.initializers.normal(0.02), self.shape, axes=self.axes)


class Experts(nn.Module):
    count: int
    inner_size: int
    routing: Routing

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        count, inner, width = self.count, self.inner_size, x.shape[1]
        router, _ = Linear(width, count, name="gate").weights()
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
