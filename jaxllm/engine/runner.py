"""Runs steps on the device. It owns the cache, and is the only code that donates it.

A step is two programs: the forward pass, compiled for each token bucket, then the head and the
sampler, compiled for each row bucket. All are compiled ahead of time, so serving cannot compile.
"""

import bisect
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxllm import host
from jaxllm.batch import Batch, Ints
from jaxllm.cache import PagedKVCache
from jaxllm.engine.memory import Plan
from jaxllm.models.decoder import Decoder, Params
from jaxllm.progress import progress
from jaxllm.sampling import RowSettings, sample
from jaxllm.scheduler.sequence import Chunk

COMPILE_THREADS = 4  # each holds a whole program in memory


class Runner:
    def __init__(self, model: Decoder, params: Params, plan: Plan) -> None:
        # Flattened once: walking the tree on every call would cost a small model dearly.
        self._weights, self._tree = jax.tree.flatten(params)
        self._head_params = {model.head_name: params[model.head_name]}
        self.plan = plan
        self.cache = PagedKVCache.create(model.backend, plan.block_specs, plan.num_blocks + 1)
        growth = 4 if model.backend.skips_padding else 2
        self.token_buckets = buckets(plan.max_num_batched_tokens, growth)
        self.row_buckets = buckets(plan.max_num_seqs, growth)
        self.forwards: dict[int, jax.stages.Compiled] = {}
        self.samplers: dict[int, jax.stages.Compiled] = {}
        self._warm_up(model)

    def run(self, chunks: Sequence[Chunk]) -> tuple[list[int], list[float]]:
        """Computes a step. Returns a token and its logprob for each chunk that samples."""
        tokens = _fit(self.token_buckets, sum(len(chunk.tokens) for chunk in chunks))
        hidden, self.cache = self.forwards[tokens](
            self._weights, self.cache, *self._forward_inputs(chunks, tokens)
        )
        sampling = [chunk for chunk in chunks if chunk.samples]
        if not sampling:
            jax.block_until_ready(hidden)
            return [], []
        live, rows = len(sampling), _fit(self.row_buckets, len(sampling))
        ids, logprobs = self.samplers[rows](
            self._head_params, hidden[rows], _row_settings(sampling, rows), np.int32(live)
        )
        return np.asarray(ids)[:live].tolist(), np.asarray(logprobs)[:live].tolist()

    def _forward_inputs(self, chunks: Sequence[Chunk], tokens: int) -> tuple[Batch, Ints]:
        """The batch, and the rows of it whose next token is wanted."""
        plan = self.plan
        seqs = _fit(self.row_buckets, min(tokens, plan.max_num_seqs))
        max_blocks = -(-plan.max_model_len // plan.block_size)
        batch = Batch.from_chunks(
            chunks, block_size=plan.block_size, tokens=tokens, seqs=seqs, max_blocks=max_blocks
        )
        wanted = [batch.query_starts[i + 1] - 1 for i, chunk in enumerate(chunks) if chunk.samples]
        rows = np.zeros(seqs, np.int32)
        rows[: len(wanted)] = wanted
        return batch, rows

    def _warm_up(self, model: Decoder) -> None:
        """Compiles the buckets side by side, and runs each program once on an empty batch."""
        bound = functools.partial(_forward, model, self._tree, self.row_buckets)
        forward = jax.jit(bound, donate_argnums=1)
        head = jax.jit(functools.partial(_head, model))
        inputs = {tokens: self._forward_inputs([], tokens) for tokens in self.token_buckets}
        pool = ThreadPoolExecutor(min(host.available_cores(), COMPILE_THREADS))
        try:
            compiling = {
                tokens: pool.submit(forward.lower(self._weights, self.cache, *empty).compile)
                for tokens, empty in inputs.items()
            }
            for tokens in progress(self.token_buckets, "Warming up"):
                run = self.forwards[tokens] = compiling[tokens].result()
                hidden, self.cache = run(self._weights, self.cache, *inputs[tokens])
                for rows in hidden.keys() - self.samplers.keys():
                    empty = self._head_params, hidden[rows], _row_settings([], rows), np.int32(0)
                    self.samplers[rows] = head.lower(*empty).compile()
                    jax.block_until_ready(self.samplers[rows](*empty))
        finally:
            pool.shutdown(cancel_futures=True)


def buckets(largest: int, growth: int) -> list[int]:
    """The powers of `growth` below `largest`, and `largest` itself."""
    sizes = [1]
    while sizes[-1] < largest:
        sizes.append(min(sizes[-1] * growth, largest))
    return sizes


def _fit(sizes: list[int], count: int) -> int:
    return sizes[bisect.bisect_left(sizes, count)]


def _forward(
    model: Decoder,
    tree: Any,
    row_buckets: list[int],
    weights: list[jax.Array],
    cache: PagedKVCache,
    batch: Batch,
    rows: jax.Array,
) -> tuple[dict[int, jax.Array], PagedKVCache]:
    """Gives the wanted hidden states cut to each row bucket, so that any head can follow."""
    outputs: Any = model.apply({"params": tree.unflatten(weights)}, batch, cache)
    hidden, cache = outputs
    wanted = hidden[rows]
    return {size: wanted[:size] for size in row_buckets if size <= len(rows)}, cache


def _head(
    model: Decoder, params: Params, hidden: jax.Array, settings: RowSettings, live: jax.Array
) -> tuple[jax.Array, jax.Array]:
    logits: Any = model.apply({"params": params}, hidden, live, method=Decoder.logits)
    return sample(model.backend, logits, settings, live)


def _row_settings(chunks: Sequence[Chunk], rows: int) -> RowSettings:
    floats, ints = np.zeros((2, rows), np.float32), np.zeros((2, rows), np.int32)
    seeds = np.zeros((rows, 2), np.uint32)
    for row, chunk in enumerate(chunks):
        sampler = chunk.sequence.sampler
        floats[:, row] = sampler.temperature, sampler.top_p
        ints[:, row] = sampler.top_k, chunk.start + len(chunk.tokens)
        seeds[row] = divmod(sampler.seed, 2**32)
    return RowSettings(floats[0], ints[0], floats[1], seeds, ints[1])
