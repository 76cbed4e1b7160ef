"""A ragged attention problem on a scrambled pool, and its answer in float64."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.batch import Batch
from jaxllm.ops.backend import BlockSpec
from tests.helpers import chunk


class Problem:
    """Sequences have `lengths` tokens. Every slot that none of them owns holds NaN."""

    def __init__(self, backend, lengths, heads, kv_heads, head_dim, block_size, dtype):
        rng = np.random.default_rng(0)
        self.backend, self.block_size, self.dtype = backend, block_size, dtype
        self.scale = head_dim**-0.5
        self.q, self.k, self.v = (
            [rng.standard_normal((n, count, head_dim), np.float32) * size for n in lengths]
            for count, size in ((heads, 2), (kv_heads, 1), (kv_heads, 1))
        )
        counts = [-(-n // block_size) for n in lengths]
        num_blocks = sum(counts) + 3
        self.tables = np.split(1 + rng.permutation(num_blocks - 1), np.cumsum(counts))[:-1]

        layout = backend.block_layout(BlockSpec(block_size, kv_heads, head_dim, dtype))
        self.blocks = backend.allocate((num_blocks, *layout.shape), layout.dtype)
        nans = np.full((num_blocks * block_size, kv_heads, head_dim), np.nan, np.float32)
        self.write(nans, nans, np.arange(len(nans), dtype=np.int32))
        batch = self.batch([(seq, 0, n) for seq, n in enumerate(lengths)], padding=0)
        self.write(np.concatenate(self.k), np.concatenate(self.v), batch.slots)

    def write(self, keys, values, slots):
        live = np.int32(len(slots))
        self.blocks = jax.jit(self.backend.reshape_and_cache)(
            self.blocks, keys, values, slots, live
        )

    def batch(self, spans, padding):
        return Batch.from_chunks(
            [chunk([0] * (end - start), start, self.tables[seq]) for seq, start, end in spans],
            block_size=self.block_size,
            tokens=sum(end - start for _, start, end in spans) + padding,
            seqs=len(spans) + padding,
            max_blocks=max(map(len, self.tables)) + padding,
        )

    def attend(self, spans, padding=0):
        """The output for the queries from `start` to `end` of each (seq, start, end)."""
        queries = np.concatenate([self.q[seq][start:end] for seq, start, end in spans])
        queries = jnp.pad(queries, ((0, padding), (0, 0), (0, 0)), constant_values=1)
        attend = jax.jit(self.backend.paged_attention, static_argnums=3)
        return np.asarray(attend(queries, self.blocks, self.batch(spans, padding), self.scale))

    def expected(self, seq, start, end):
        q = self.q[seq][start:end].astype(float)
        k, v = (
            x[seq].astype(self.dtype).astype(float).repeat(q.shape[1] // x[seq].shape[1], axis=1)
            for x in (self.k, self.v)
        )
        scores = np.einsum("qhd,khd->hqk", q, k, optimize=True) * self.scale
        scores[:, np.arange(len(k)) > np.arange(start, end)[:, None]] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v, optimize=True)
