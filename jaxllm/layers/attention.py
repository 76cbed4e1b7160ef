"""Grouped-query self-attention."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.layers.config import Config, LayerSpec
from jaxllm.layers.context import State, Step
from jaxllm.layers.linear import Linear, project
from jaxllm.layers.norm import Norm
from jaxllm.ops.backend import AttentionParams


def attention_projections(c: Config) -> list[Linear]:
    """Returns the query, key, value and output projections."""
    axes = "heads", "kv_heads", "kv_heads"
    inputs = [
        Linear(c.hidden_size, size, c.attention_bias, (axis, "embed"), name=name)
        for (name, size), axis in zip(c.qkv_sizes.items(), axes, strict=True)
    ]
    sizes = c.qkv_sizes["q_proj"], c.hidden_size
    return [*inputs, Linear(*sizes, c.output_bias, ("embed", "heads"), name="o_proj")]


class SelfAttention(nn.Module):
    """Grouped-query attention, with RoPE if the layer has one."""

    config: Config
    kind: LayerSpec

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        *inputs, output = attention_projections(c)
        if c.GATED_ATTENTION:
            sizes, axes = (c.hidden_size, c.qkv_sizes["q_proj"]), ("heads", "embed")
            inputs.append(Linear(*sizes, c.attention_bias, axes, name="gate_proj"))
        q, k, v, *gate = project(x, step, *inputs)
        if c.QK_NORM in ("whole", "heads"):
            q, k = self._normalise(q, k, step)
        if angles := step.angles:
            q, k = self._halves(q), self._halves(k)
        if c.QK_NORM == "rotated heads":
            if angles:
                (q, k), angles = step.backend.apply_rope(q, k, *angles, step.live), None
            q, k = self._normalise(q.reshape(len(x), -1), k.reshape(len(x), -1), step)
        q, k, v = (y.reshape(len(x), -1, c.head_size) for y in (q, k, v))
        mixed, state = step.context.attend(q, k, v, state, self._attention_params(step), angles)
        mixed = mixed.reshape(len(x), -1)
        if gate:
            mixed = step.backend.activate("sigmoid", gate[0], mixed, step.live)
        return output(mixed, step), state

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
    def _attention_params(self, step: Step) -> AttentionParams:
        """Returns the layer's attention parameters, for this device's heads."""
        whole = replace(self.kind.attention, biases=step.relative_biases)
        return whole.map_arrays(lambda x: step.split.own(jnp.asarray(x), "heads"))

    @nn.nowrap
    def _halves(self, x: jax.Array) -> jax.Array:
        """Splits x into heads, and reorders interleaved RoPE pairs into two halves.

        The scores do not change, since queries and keys are reordered alike.
        """
        x, size = x.reshape(len(x), -1, self.config.head_size), self.config.rotary_size
        if self.config.ROTARY == "pairs":
            halves = (lax.slice_in_dim(x, first, size, 2, axis=2) for first in (0, 1))
            return jnp.concatenate([*halves, x[..., size:]], axis=-1)
        return x
