"""Grouped-query self-attention."""

from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.distributed.sharding import Axis, KvHeads
from jaxllm.layers.config import Config, LayerSpec
from jaxllm.layers.context import State, Step
from jaxllm.layers.linear import Linear, parameter, project
from jaxllm.layers.norm import Norm
from jaxllm.ops.backend import AttentionParams


def attention_projections(c: Config) -> list[Linear]:
    """Returns the query, key, value and output projections."""
    axes: list[Axis] = ["heads", KvHeads(c.kv_heads), KvHeads(c.kv_heads)]
    inputs = [
        Linear(c.hidden_size, size, c.attention_bias, (axis, "embed"), name=name)
        for (name, size), axis in zip(c.qkv_sizes.items(), axes, strict=True)
    ]
    sizes = c.qkv_sizes["q_proj"], c.hidden_size
    return [*inputs, Linear(*sizes, c.output_bias, ("embed", "heads"), name="o_proj")]


def join_heads(output: Linear, heads: jax.Array, step: Step) -> jax.Array:
    """Applies the output projection to the heads' results [tokens, heads, head_dim]."""
    heads = step.probe("attn.hook_z", heads)
    tokens, count, _ = heads.shape
    if not step.is_probed("attn.hook_result"):
        return output(heads.reshape(tokens, -1), step)
    # Each head goes through the projection alone, and a last row of zeros gives its bias.
    alone = jnp.where(jnp.eye(count + 1, count, dtype=bool)[..., None], heads[:, None], 0)
    each = Step(step.backend, step.live * (count + 1))
    results = output(alone.reshape(tokens * (count + 1), -1), each).reshape(tokens, count + 1, -1)
    bias = results[:, count]
    return step.probe("attn.hook_result", results[:, :count] - bias[:, None]).sum(axis=1) + bias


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
        q, k, v, *gate = self.project(x, step, inputs)
        if c.QK_NORM in ("whole", "heads"):
            q, k = self._normalise(q, "q", step), self._normalise(k, "k", step)
        q, k, v = jax.tree.map(lambda y: y.reshape(len(x), -1, c.head_size), (q, k, v))
        q = step.probe("attn.hook_q", q)
        if k is not None:
            k, v = step.probe("attn.hook_k", k), step.probe("attn.hook_v", v)
        if (angles := step.angles) and c.ROTARY == "pairs":
            q, k = pairs_to_halves(q, c.rotary_size), pairs_to_halves(k, c.rotary_size)
        if angles and k is None:  # the layer whose keys it shares has turned those
            (q, _), angles = step.backend.apply_rope(q, q[:, :1], *angles, step.live), None
        if c.QK_NORM == "rotated heads":
            if angles:
                (q, k), angles = step.backend.apply_rope(q, k, *angles, step.live), None
            q = self._normalise(q.reshape(len(x), -1), "q", step).reshape(q.shape)
            k = self._normalise(k.reshape(len(x), -1), "k", step).reshape(k.shape)
        attention = self._attention_params(step)
        if scales := self._cache_scales(step):
            q, k, v = _times(q, scales[0]), _times(k, 1 / scales[0]), _times(v, 1 / scales[1])
        mixed, state = step.attend(q, k, v, state, attention, angles)
        mixed = (_times(mixed, scales[1]) if scales else mixed).reshape(len(x), -1)
        if gate:
            mixed = step.backend.activate("sigmoid", gate[0], mixed, step.live)
        return join_heads(output, mixed.reshape(len(x), -1, c.head_size), step), state

    @nn.nowrap
    def project(self, x: jax.Array, step: Step, layers: list[Linear]) -> list[Any]:
        """Returns the queries, keys, values and any gate. Keys and values may be None if shared."""
        return project(x, step, *layers)

    @nn.nowrap
    def _normalise(self, x: jax.Array | None, name: str, step: Step) -> Any:
        c, split = self.config, step.split
        if x is None:
            return None
        if c.QK_NORM != "whole":
            return Norm(c, c.head_size, name=f"{name}_norm")(x, step)
        axis: Axis = "heads" if name == "q" else KvHeads(c.kv_heads)
        whole = split.gather(x, axis, c.qkv_sizes[f"{name}_proj"])
        return split.own(Norm(c, name=f"{name}_norm")(whole, step), axis, dim=1)

    @nn.nowrap
    def _cache_scales(self, step: Step) -> list[jax.Array]:
        """What keys and values are divided by for an FP8 cache, if the checkpoint says so."""
        c = self.config
        if not c.has_cache_scales or any(kind.shares is not None for kind in c.kinds):
            return []  # a layer that reads another's keys would need its scales too
        exponents = [
            parameter(self, f"{name}_log2_scale", nn.initializers.zeros, (1,), role="cache_scale")
            for name in "kv"
        ]
        return list(map(jnp.exp2, exponents)) if step.context.is_float8 else []

    @nn.nowrap
    def _attention_params(self, step: Step) -> AttentionParams:
        """Returns the layer's attention parameters, for this device's heads."""
        whole = replace(self.kind.attention, biases=step.relative_biases)
        if whole.sinks is not None:  # they are learned, and the config's only stand in for them
            shape = (self.config.num_attention_heads,)
            sinks = parameter(self, "sinks", nn.initializers.zeros, shape, role="float32")
            whole = replace(whole, sinks=sinks)
        return whole.map_arrays(lambda x: step.split.own(jnp.asarray(x), "heads"))


def _times(x: jax.Array, factor: jax.Array) -> jax.Array:
    return (x * factor).astype(x.dtype)


def pairs_to_halves(x: jax.Array, size: int) -> jax.Array:
    """Reorders the first `size` features of each head from RoPE's pairs into two halves.

    The scores do not change, if queries and keys are reordered alike.
    """
    halves = (lax.slice_in_dim(x, first, size, 2, axis=2) for first in (0, 1))
    return jnp.concatenate([*halves, x[..., size:]], axis=-1)
