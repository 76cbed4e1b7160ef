"""Linear layers and embedding tables, with their LoRA adapters and their sharding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.distributed.sharding import Axes, mesh_axis
from jaxllm.errors import ArgumentError
from jaxllm.layers.context import Step
from jaxllm.ops.backend import Activation, Weight
from jaxllm.ops.gradients import take
from jaxllm.quantized import is_reordered, split_order

# A weight's role decides whether it is quantized, and whether a LoRA adapter may target it.
Role = Literal[
    "projection",  # quantized, and takes an adapter
    "per_head",  # the same, held as a stack with one matrix for each head
    "small_projection",  # takes an adapter, but is too small or too sensitive to quantize
    "embedding",  # the token embeddings: quantized, and takes an adapter
    "head",  # quantized with more bits, and takes an adapter
    "expert",  # one matrix of every expert, stacked: quantized
    "router",  # chooses the experts. This role and those below are kept as they are.
    "table",  # rows that are looked up, such as learned positions
    "float32",  # a small vector that is held in float32, whatever the model's type
    "cache_scale",  # the same, and only a quantized checkpoint has it
    "other",  # a gain, a bias, or anything else
]

NORMAL = nn.initializers.normal(
    0.02
)  # `jaxllm.init` puts the config's initializer_range in its place


@jax.tree_util.register_static
@dataclass(frozen=True)
class ParamInfo:
    """What a layer declares about a parameter. `init` collects it under "param_info"."""

    axes: Axes = ()
    role: Role = "other"
    group: tuple[str, ...] = ()  # the names of the sibling Linears that `project` applies together
    init: Any = field(default=None, compare=False)  # (key, shape) -> its first values

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise ArgumentError(f"role is {self.role!r}; expected one of {get_args(Role)}")


def parameter(
    module: nn.Module,
    name: str,
    init: Callable[..., Any],
    *args: Any,
    axes: Axes = (),
    role: Role = "other",
    group: tuple[str, ...] = (),
) -> Any:
    """Like `module.param`, but the value may also be a quantized or packed weight.

    Without `axes`, the parameter is replicated on every device of a mesh.
    """
    if module.is_initializing() and not module.has_variable("params", name):
        module.put_variable("param_info", name, ParamInfo(axes, role, group, init))
        return module.param(name, init, *args)
    return module.get_variable("params", name)


def adapter_stacks(module: nn.Module) -> dict[str, jax.Array] | None:
    """Returns a module's stacked LoRA matrices, or None if no adapter targets it."""
    if not module.has_variable("adapters", "down"):
        return None
    return {name: module.get_variable("adapters", name) for name in ("down", "up")}


class Linear(nn.Module):
    """A matrix [out_features, in_features], which is multiplied by or whose rows are looked up.

    Without a `role`, one that is called is a projection, and one that is looked up is a table.
    """

    in_features: int
    out_features: int
    use_bias: bool = False
    axes: Axes = (None, None)  # of its outputs and its inputs
    role: Role | None = None
    init_weight: Callable[..., Any] | None = None

    @nn.compact
    def weights(
        self, default_role: Role = "other", group: tuple[str, ...] = ()
    ) -> tuple[Weight, jax.Array | None]:
        """Returns the weight and the bias."""
        shape, axes = (self.out_features, self.in_features), self.axes
        init, role = self.init_weight or NORMAL, self.role or default_role
        weight = parameter(self, "weight", init, shape, axes=axes, role=role, group=group)
        if not self.use_bias:
            return weight, None
        return weight, parameter(self, "bias", nn.initializers.zeros, shape[:1], axes=axes[:1])

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        """If the input features are sharded (row parallelism), the devices' results are summed."""
        is_sharded = step.split.divides(self.axes[1])
        if not is_sharded and self.axes[0] != "embed":
            return project(x, step, self)[0]
        (weight, bias), stacks = self.weights("projection"), adapter_stacks(self)
        if not is_sharded:
            y = step.backend.output_linear(*_in_stored_order(x, weight), step.live, bias)
            return step.add_lora(x, y, stacks) if stacks else y
        own, weight = _in_stored_order(step.split.align(x, self.axes[1], weight), weight)
        (y,) = step.backend.linear(own, [weight], step.live)
        y = step.split.sum(step.add_lora(x, y, stacks) if stacks else y)
        return y if bias is None else (y + bias.astype(jnp.float32)).astype(y.dtype)

    def rows(self, ids: Ints, step: Step) -> jax.Array:
        """Uses the weight as a table of embeddings."""
        table = self.weights("table")[0]
        if step.split.divides(self.axes[0]):
            places = ids - step.split.first(self.axes[0], table.shape[0])
            own = places.clip(0, table.shape[0] - 1)
            rows = step.backend.embed(table, own, step.live)
            rows = step.split.sum(jnp.where((own == places)[:, None], rows, 0))
        else:
            rows = step.backend.embed(table, ids, step.live)
        if (stacks := adapter_stacks(self)) is None:
            return rows
        # A token picks its column of `down`, which then needs only the matmul with `up`.
        down = jnp.asarray(stacks["down"])
        count, rank, _ = down.shape
        columns = take(down, step.adapter_ids(len(ids)).clip(0, count - 1), None, ids)
        identity = jnp.broadcast_to(jnp.eye(rank, dtype=down.dtype), (count, rank, rank))
        return step.add_lora(columns, rows, stacks | {"down": identity})

    def table(self, step: Step) -> jax.Array:
        """Returns the whole of a small weight in float32, even if it is held packed."""
        count = self.out_features
        return self.rows(jnp.arange(count, dtype=jnp.int32), Step(step.backend, jnp.int32(count)))


def project(x: jax.Array, step: Step, *layers: Linear) -> list[jax.Array]:
    """Applies several linear layers to one input, as a single operation of the backend.

    A backend may fuse their weights, so these layers must always be applied together.
    """
    weights, biases = _weights(layers)
    if any(map(is_reordered, weights)):  # each may have an order of its own
        inputs = zip((_in_stored_order(x, weight) for weight in weights), biases, strict=True)
        outputs = [step.backend.linear(y, [w], step.live, [bias])[0] for (y, w), bias in inputs]
    else:
        outputs = step.backend.linear(x, weights, step.live, biases)
    pairs = zip(outputs, map(adapter_stacks, layers), strict=True)
    return [step.add_lora(x, y, stacks) if stacks else y for y, stacks in pairs]


def project_gated(x: jax.Array, step: Step, kind: Activation, *layers: Linear) -> jax.Array:
    """The activation of the first of two projections, times the second."""
    weights, biases = _weights(layers)
    # An adapter comes before the activation.
    if any(map(adapter_stacks, layers)) or any(map(is_reordered, weights)):
        gate, up = project(x, step, *layers)
        return step.backend.activate(kind, gate, up, step.live)
    return step.backend.gated_linear(x, weights, step.live, biases, kind)


def _in_stored_order(x: jax.Array, weight: Weight) -> tuple[jax.Array, Weight]:
    """GPTQ's activation order stores a matrix's columns by group, so its input has to follow."""
    weight, order = split_order(weight)
    return x if order is None else jnp.asarray(x)[:, order[0]], weight


def _weights(layers: Sequence[Linear]) -> tuple[Sequence[Weight], Sequence[jax.Array | None]]:
    group = _group(layers) if layers[0].is_initializing() else ()
    weights, biases = zip(*(layer.weights("projection", group) for layer in layers), strict=True)
    return weights, biases


def _group(layers: Sequence[Linear]) -> tuple[str, ...]:
    """Returns the layers' names if they can be fused: they are siblings, and are sharded alike."""
    places = {(id(layer.parent), mesh_axis(layer.axes[0])) for layer in layers}
    return tuple(str(layer.name) for layer in layers) if len(places) == 1 else ()
