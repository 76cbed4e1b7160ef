"""The pooler: a head that turns a sequence's hidden states into an embedding or class logits."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.arrays import owners, reduce_runs
from jaxllm.batch import Ints
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import unit_norm
from jaxllm.layers.pooling import Mode, Pooling


class PooledRows(NamedTuple):
    """Where the sequences lie among the hidden states. Each is [seqs]."""

    ends: Ints  # just past a sequence's last token, in ascending order
    lengths: Ints
    skipped: Ints  # how many leading tokens are left out, because they are a prompt's


class Pooler(nn.Module):
    pooling: Pooling

    @nn.compact
    def __call__(self, hidden: jax.Array, rows: PooledRows, step: Step) -> jax.Array:
        """Returns float32 [seqs, width]. `step.live` counts the sequences."""
        hidden, rows = hidden.astype(jnp.float32), jax.tree.map(jnp.asarray, rows)
        x = jnp.concatenate([_pool(mode, hidden, rows) for mode in self.pooling.modes], axis=1)
        for index, (_, size, use_bias, activation) in enumerate(self.pooling.dense):
            weight, bias = Linear(x.shape[1], size, use_bias, name=f"dense_{index}").weights()
            x = step.backend.logits(x, weight, step.live, bias)
            if activation == "tanh":
                x = step.backend.soft_cap(x, 1.0, step.live)
            elif activation != "identity":
                x = step.backend.activate(activation, x, None, step.live)
        if self.pooling.normalize:
            x = unit_norm(x, x.shape[1], 1e-24, step) * x.shape[1] ** -0.5
        return x


def _pool(mode: Mode, hidden: jax.Array, rows: PooledRows) -> jax.Array:
    lasts = jnp.maximum(rows.ends - 1, 0)
    counts = jnp.maximum(rows.lengths - rows.skipped, 1)
    if mode == "lasttoken":
        return hidden[lasts]
    if mode == "cls":
        return hidden[lasts + 1 - counts]
    if mode == "max":
        return reduce_runs(jnp.maximum, hidden, lasts, counts)
    total = counts.astype(jnp.float32)
    if mode == "weightedmean":  # the n-th token of a sequence has the weight n
        starts = jnp.asarray(rows.ends - rows.lengths)[owners(jnp.asarray(rows.ends), len(hidden))]
        hidden *= (jnp.arange(1, len(hidden) + 1) - starts).astype(jnp.float32)[:, None]
        total *= (2 * rows.lengths - counts + 1).clip(2) / 2
    elif mode == "mean_sqrt_len_tokens":
        total = jnp.sqrt(total)
    return reduce_runs(jnp.add, hidden, lasts, counts) / total[:, None]
