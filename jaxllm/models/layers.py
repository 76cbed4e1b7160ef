"""The layers that model families are built from. Activations are [tokens, features].

In every family, modules and parameters have the names that they have in Llama's checkpoints.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.batch import Ints
from jaxllm.models.config import Config, Kind
from jaxllm.models.step import State, Step
from jaxllm.ops.backend import BlockSpec, StateSpec, Weight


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

    def stacks(self) -> dict[str, jax.Array] | None:
        """Its adapters' matrices, if any adapter targets it."""
        if not self.has_variable("adapters", "down"):
            return None
        return {name: self.get_variable("adapters", name) for name in ("down", "up")}

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        return project(x, step, self)[0]

    def rows(self, ids: Ints, step: Step) -> jax.Array:
        """Uses the weight as a table of embeddings."""
        rows = step.backend.embed(self.weights()[0], ids, step.live)
        if (stacks := self.stacks()) is None:
            return rows
        # A token picks its column of `down`, which then needs only the product with `up`.
        down = jnp.asarray(stacks["down"])
        count, rank, _ = down.shape
        columns = down[step.adapter_ids(len(ids)).clip(0, count - 1), :, ids]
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
        inputs = [Linear(c.hidden_size, c.inner_size, c.mlp_bias, name=name) for name in names]
        first, *up = project(x, step, *inputs)
        y = step.backend.activate(c.activation, first, up[0] if up else None, step.live)
        return Linear(c.inner_size, c.hidden_size, c.mlp_bias, name="down_proj")(y, step)


class SelfAttention(nn.Module):
    """Grouped-query attention, with any rotary positions."""

    config: Config
    kind: Kind

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        sizes, bias = c.qkv_sizes, c.attention_bias
        inputs = [Linear(c.hidden_size, size, bias, name=name) for name, size in sizes.items()]
        q, k, v = project(x, step, *inputs)
        if c.QK_NORM in ("whole", "heads"):
            q, k = self._normalise(q, k, step)
        if step.angles:
            q, k = step.backend.rotate(self._halves(q), self._halves(k), *step.angles, step.live)
        if c.QK_NORM == "rotated heads":
            q, k = self._normalise(q.reshape(len(x), -1), k.reshape(len(x), -1), step)
        q, k, v = (y.reshape(len(x), -1, c.head_size) for y in (q, k, v))
        mixed, state = step.context.attend(q, k, v, state, self.kind.scoring)
        output = Linear(sizes["q_proj"], c.hidden_size, c.output_bias, name="o_proj")
        return output(mixed.reshape(len(x), -1), step), state

    @nn.nowrap
    def _normalise(self, q: jax.Array, k: jax.Array, step: Step) -> tuple[jax.Array, jax.Array]:
        c = self.config
        width = None if c.QK_NORM == "whole" else c.head_size
        return Norm(c, width, name="q_norm")(q, step), Norm(c, width, name="k_norm")(k, step)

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
