"""Linear layers and embedding tables, with their LoRA adapters and their sharding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.distributed.sharding import Axes
from jaxllm.layers.context import Step
from jaxllm.ops.backend import Weight
from jaxllm.ops.gradients import take


@jax.tree_util.register_static
@dataclass(frozen=True)
class Named:
    """A parameter's entry in the collection "axes", which only `init` has."""

    axes: Axes


def parameter(
    module: nn.Module, name: str, init: Callable[..., Any], *args: Any, axes: Axes = ()
) -> Any:
    """Like `module.param`, but accepts a stored value in any form, such as a packed weight.

    With no `axes`, every device of a mesh has all of it.
    """
    if module.is_initializing() and not module.has_variable("params", name):
        module.put_variable("axes", name, Named(axes))
        return module.param(name, init, *args)
    return module.get_variable("params", name)


class Linear(nn.Module):
    in_features: int
    out_features: int
    use_bias: bool = False
    axes: Axes = (None, None)  # of its outputs and its inputs

    @nn.compact
    def weights(self) -> tuple[Weight, jax.Array | None]:
        shape, axes = (self.out_features, self.in_features), self.axes
        weight = parameter(self, "weight", nn.initializers.normal(0.02), shape, axes=axes)
        if not self.use_bias:
            return weight, None
        return weight, parameter(self, "bias", nn.initializers.zeros, shape[:1], axes=axes[:1])

    def stacks(self) -> dict[str, jax.Array] | None:
        """Its adapters' matrices, if any adapter targets it."""
        if not self.has_variable("adapters", "down"):
            return None
        return {name: self.get_variable("adapters", name) for name in ("down", "up")}

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        """Where devices have some of the inputs each, their products are added up."""
        if not step.split.divides(self.axes[1]):
            return project(x, step, self)[0]
        (weight, bias), stacks = self.weights(), self.stacks()
        (y,) = step.backend.linear(step.split.align(x, self.axes[1], weight), [weight], step.live)
        y = step.split.sum(step.add_lora(x, y, stacks) if stacks else y)
        return y if bias is None else (y + bias.astype(jnp.float32)).astype(y.dtype)

    def rows(self, ids: Ints, step: Step) -> jax.Array:
        """Uses the weight as a table of embeddings."""
        table = self.weights()[0]
        if step.split.divides(self.axes[0]):
            places = ids - step.split.first(self.axes[0], table.shape[0])
            own = places.clip(0, table.shape[0] - 1)
            rows = step.backend.embed(table, own, step.live)
            rows = step.split.sum(jnp.where((own == places)[:, None], rows, 0))
        else:
            rows = step.backend.embed(table, ids, step.live)
        if (stacks := self.stacks()) is None:
            return rows
        # A token picks its column of `down`, which then needs only the product with `up`.
        down = jnp.asarray(stacks["down"])
        count, rank, _ = down.shape
        columns = take(down, step.adapter_ids(len(ids)).clip(0, count - 1), None, ids)
        identity = jnp.broadcast_to(jnp.eye(rank, dtype=down.dtype), (count, rank, rank))
        return step.add_lora(columns, rows, stacks | {"down": identity})

    def table(self, step: Step) -> jax.Array:
        """A small weight in float32, in whatever form it is kept."""
        count = self.out_features
        return self.rows(jnp.arange(count, dtype=jnp.int32), Step(step.backend, jnp.int32(count)))


def project(x: jax.Array, step: Step, *layers: Linear) -> list[jax.Array]:
    """Applies several linear layers to one input, as a single operation of the backend."""
    weights, biases = zip(*(layer.weights() for layer in layers), strict=True)
    outputs = step.backend.linear(x, weights, step.live, biases)
    pairs = zip(outputs, (layer.stacks() for layer in layers), strict=True)
    return [step.add_lora(x, y, stacks) if stacks else y for y, stacks in pairs]
