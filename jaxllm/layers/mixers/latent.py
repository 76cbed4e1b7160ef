"""Multi-head latent attention (MLA): all heads share one cached vector for each token.

A head's keys and values are linear in that vector. So the keys' matrix is absorbed into the
queries, the values' matrix is applied after attention, and neither keys nor values are ever made.
"""

import math
from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.layers.config import Config, LayerSpec, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.linear import NORMAL, Linear, adapter_stacks, parameter, project
from jaxllm.layers.mixers.attention import join_heads, pairs_to_halves
from jaxllm.layers.norm import Norm
from jaxllm.layers.rope import YarnRope
from jaxllm.ops.backend import AttentionParams

INNER_EPS = 1e-6  # of the two norms inside the layer, whatever the config says of the others


@dataclass(frozen=True, kw_only=True)
class LatentConfig(Config):
    """For families with latent attention. To the cache, it has one KV head."""

    kv_lora_rank: Size = 512
    q_lora_rank: Size | None = 1536
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_lora_rank % 2:
            raise ValueError(f"kv_lora_rank is {self.kv_lora_rank}; it must be even")

    def kind(self, index: int) -> LayerSpec:
        """YaRN sharpens the whole score here, and not only the part that RoPE turns."""
        scale, rope = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5, self.rope
        if isinstance(rope, YarnRope):
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.stretch, 1))) ** 2
        attention = AttentionParams(scale, latent_dim=self.kv_lora_rank)
        return replace(super().kind(index), attention=attention)

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim


class LatentAttention(nn.Module):
    config: LatentConfig
    kind: LayerSpec

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c, (tokens, width) = self.config, x.shape
        heads, rank, plain = c.num_attention_heads, c.kv_lora_rank, c.qk_nope_head_dim
        query_size, rows = plain + c.rotary_size, ("heads", "embed")
        compress = Linear(width, c.head_size, c.attention_bias, name="kv_a_proj_with_mqa")
        if c.q_lora_rank:
            narrow = Linear(width, c.q_lora_rank, c.attention_bias, name="q_a_proj")
            q, compressed = project(x, step, narrow, compress)
            q = Norm(c, eps=INNER_EPS, name="q_a_layernorm")(q, step)
            q = Linear(c.q_lora_rank, heads * query_size, axes=rows, name="q_b_proj")(q, step)
        else:
            wide = Linear(width, heads * query_size, axes=rows, name="q_proj")
            q, compressed = project(x, step, wide, compress)
        latent = Norm(c, eps=INNER_EPS, name="kv_a_layernorm")(compressed[:, :rank], step)

        q = q.reshape(tokens, -1, query_size)
        turning = [q[..., plain:], compressed[:, None, rank:]]
        if c.rope_interleave:
            turning = [pairs_to_halves(y, c.rotary_size) for y in turning]
        assert step.angles
        q_rope, k_rope = step.backend.apply_rope(turning[0], turning[1], *step.angles, step.live)
        q = PerHead((heads, rank, plain), absorbed=True, name="k_b_proj")(q[..., :plain], step)
        queries = jnp.concatenate([q, q_rope], axis=-1)
        keys = jnp.concatenate([latent[:, None], k_rope], axis=-1)
        mixed, state = step.attend(queries, keys, None, state, self.kind.attention)

        mixed = PerHead((heads, c.v_head_dim, rank), name="v_b_proj")(mixed, step)
        output = Linear(heads * c.v_head_dim, width, c.attention_bias, rows[::-1], name="o_proj")
        return join_heads(output, mixed, step), state


class PerHead(nn.Module):
    """A projection from the latent vector to all heads, as [heads, out_features, in_features].

    If it is `absorbed`, each head's matrix is transposed, and goes from that head to the latent.
    """

    shape: tuple[int, int, int]
    absorbed: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        init, axes = NORMAL, ("heads", None, None)
        weight = parameter(self, "weight", init, self.shape, axes=axes, role="per_head")
        y = step.backend.head_linear(x, weight, step.live)
        if (stacks := adapter_stacks(self)) is None:
            return y
        # Each token goes through all adapters side by side, and keeps only the part of its own.
        (tokens, heads, _), (count, rank, _) = x.shape, stacks["down"].shape
        up = stacks["up"].reshape(count * rank, heads, -1).swapaxes(0, 1)
        down = stacks["down"].reshape(count * rank, -1)
        down = jnp.broadcast_to(down, (heads, *down.shape))
        first, second = (up, down) if self.absorbed else (down, up)
        is_own = jnp.arange(count * rank) // rank == step.adapter_ids(tokens)[:, None, None]
        inner = jnp.where(is_own, step.backend.head_linear(x, first, step.live), 0)
        return y + step.backend.head_linear(inner, second.swapaxes(1, 2), step.live)
