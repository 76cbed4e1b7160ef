"""The layers that model families are built from. Activations are [tokens, features].

In every family, modules and parameters have the names that they have in Llama's checkpoints.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.batch import Ints
from jaxllm.models.config import Config, Kind
from jaxllm.models.split import Axes
from jaxllm.models.step import State, Step
from jaxllm.ops.backend import BlockSpec, Scoring, StateSpec, Weight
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
        y = step.split.sum(step.adapt(x, y, stacks) if stacks else y)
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
        return step.adapt(columns, rows, stacks | {"down": identity})

    def table(self, step: Step) -> jax.Array:
        """A small weight in float32, in whatever form it is kept."""
        count = self.out_features
        return self.rows(jnp.arange(count, dtype=jnp.int32), Step(step.backend, jnp.int32(count)))


def project(x: jax.Array, step: Step, *layers: Linear) -> list[jax.Array]:
    """Applies several linear layers to one input, as a single operation of the backend."""
    weights, biases = zip(*(layer.weights() for layer in layers), strict=True)
    outputs = step.backend.linear(x, weights, step.live, biases)
    pairs = zip(outputs, (layer.stacks() for layer in layers), strict=True)
    return [step.adapt(x, y, stacks) if stacks else y for y, stacks in pairs]


class Norm(nn.Module):
    """Of the family's kind. With a `width`, each part of a row is normalised by itself."""

    config: Config
    width: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        c, shape = self.config, (self.width or x.shape[1],)
        gain = parameter(self, "weight", nn.initializers.ones, shape)
        bias = parameter(self, "bias", nn.initializers.zeros, shape) if c.NORM == "layer" else None
        if c.NORM == "rms+1":
            gain = 1 + gain.astype(jnp.float32)
        return step.backend.norm(x, gain, bias, c.rms_norm_eps, step.live)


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


def attention_projections(c: Config) -> list[Linear]:
    """To queries, keys and values, and from the heads' outputs."""
    axes = "heads", "kv_heads", "kv_heads"
    inputs = [
        Linear(c.hidden_size, size, c.attention_bias, (axis, "embed"), name=name)
        for (name, size), axis in zip(c.qkv_sizes.items(), axes, strict=True)
    ]
    sizes = c.qkv_sizes["q_proj"], c.hidden_size
    return [*inputs, Linear(*sizes, c.output_bias, ("embed", "heads"), name="o_proj")]


class SelfAttention(nn.Module):
    """Grouped-query attention, with any rotary positions."""

    config: Config
    kind: Kind

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        *inputs, output = attention_projections(c)
        q, k, v = project(x, step, *inputs)
        if c.QK_NORM in ("whole", "heads"):
            q, k = self._normalise(q, k, step)
        if step.angles:
            q, k = step.backend.rotate(self._halves(q), self._halves(k), *step.angles, step.live)
        if c.QK_NORM == "rotated heads":
            q, k = self._normalise(q.reshape(len(x), -1), k.reshape(len(x), -1), step)
        q, k, v = (y.reshape(len(x), -1, c.head_size) for y in (q, k, v))
        mixed, state = step.context.attend(q, k, v, state, self._scoring(step))
        return output(mixed.reshape(len(x), -1), step), state

    @nn.nowrap
    def _normalise(self, q: jax.Array, k: jax.Array, step: Step) -> tuple[jax.Array, jax.Array]:
        c, split = self.config, step.split

        def normalise(x: jax.Array, name: str, axis: str) -> jax.Array:
            if c.QK_NORM != "whole":
                return Norm(c, c.head_size, name=f"{name}_norm")(x, step)
            whole = split.gather(x, axis, c.qkv_sizes[f"{name}_proj"])
            return split.own(Norm(c, name=f"{name}_norm")(whole, step), axis, dim=1)

        return normalise(q, "q", "heads"), normalise(k, "k", "kv_heads")

    @nn.nowrap
    def _scoring(self, step: Step) -> Scoring:
        scoring = self.kind.scoring
        if scoring.slopes is None or not step.split.divides("heads"):
            return scoring
        return replace(scoring, slopes=step.split.own(jnp.asarray(scoring.slopes), "heads"))

    @nn.nowrap
    def _halves(self, x: jax.Array) -> jax.Array:
        """Heads, with pairs moved apart. Scores stay the same, as queries and keys move alike."""
        x, size = x.reshape(len(x), -1, self.config.head_size), self.config.rotary_size
        if self.config.ROTARY == "pairs":
            halves = (lax.slice_in_dim(x, first, size, 2, axis=2) for first in (0, 1))
            return jnp.concatenate([*halves, x[..., size:]], axis=-1)
        return x


class Layer(nn.Module):
    """The usual layer, in which each branch reads a normalised input."""

    config: Config
    kind: Kind

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y = Norm(self.config, name="input_layernorm")(x, step)
        y, state = self.mixer()(y, state, step)
        x = step.add(x, y)
        y = Norm(self.config, name="post_attention_layernorm")(x, step)
        return step.add(x, self.feed_forward()(y, step)), state

    @nn.nowrap
    def mixer(self) -> nn.Module:
        return SelfAttention(self.config, self.kind, name="self_attn")

    @nn.nowrap
    def feed_forward(self) -> nn.Module:
        return MLP(self.config, name="mlp")

    @nn.nowrap
    def keeps(self, keys_and_values: BlockSpec) -> BlockSpec | StateSpec:
        """What it has in each block of the cache."""
        return keys_and_values
