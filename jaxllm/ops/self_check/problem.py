"""A ragged attention problem on a scrambled pool, with its answer worked out in float64."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.batch import Batch
from jaxllm.ops.backend import AttentionShape, Backend

Floats = NDArray[Any]
Span = tuple[int, int, int]  # a sequence, and the positions where its queries start and end


class _Chunk(NamedTuple):
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]


class AttentionProblem:
    """Sequences of random keys and values, written by the backend. All other slots hold NaN."""

    def __init__(self, backend: Backend, shape: AttentionShape, lengths: Sequence[int]) -> None:
        rng, spec = np.random.default_rng(0), shape.block
        self.backend, self.shape = backend, shape
        self.dtype = jnp.dtype(backend.activation_dtype(shape.weight_dtype))

        def normal(heads: int, size: float) -> list[Floats]:
            draws = (rng.standard_normal((n, heads, spec.head_dim), np.float32) for n in lengths)
            return [(draw * size).astype(self.dtype) for draw in draws]

        self.q = normal(shape.heads, 2)
        self.precision = jnp.dtype(backend.attention_dtype(shape.weight_dtype, spec.dtype))
        if self.precision != self.dtype:
            scale = shape.params.scale
            self.q = [(q * scale).astype(self.precision).astype(self.dtype) / scale for q in self.q]
        self.k, self.v = normal(spec.kv_heads, 1), normal(spec.kv_heads, 1)
        if jnp.dtype(spec.dtype) == jnp.int8:
            self.k, self.v = ([_in_whole_steps(x, rng) for x in xs] for xs in (self.k, self.v))
        if spec.is_latent:
            self.v = [k[..., : shape.params.latent_dim] for k in self.k]
        counts = [-(-n // spec.block_size) for n in lengths]
        num_blocks = sum(counts) + 3
        self.tables = np.split(1 + rng.permutation(num_blocks - 1), np.cumsum(counts))[:-1]

        layout = backend.block_layout(spec)
        self.blocks = jnp.zeros((num_blocks, *layout.shape), layout.dtype)
        owned = self.batch([(seq, 0, n) for seq, n in enumerate(lengths)]).slots
        rows = (2, num_blocks * spec.block_size, spec.kv_heads, spec.head_dim)
        pool = np.full(rows, np.nan, self.dtype)
        pool[:, owned] = (
            np.concatenate(self.k),
            np.concatenate(self.k if spec.is_latent else self.v),
        )
        slots = rng.permutation(rows[1]).astype(np.int32)
        self.write(pool[0, slots], None if spec.is_latent else pool[1, slots], slots, len(slots))

    def write(self, keys: Floats, values: Floats | None, slots: Any, live: int) -> None:
        operation = _jit(self.backend, "reshape_and_cache", 1)
        dtype = self.shape.block.dtype
        self.blocks = operation(self.blocks, dtype, keys, values, slots, np.int32(live))

    def copy(self, source: int, target: int) -> None:
        """Makes one sequence a copy of another of the same length."""
        pairs = (np.array([*self.tables[seq], 0], np.int32) for seq in (source, target))
        self.blocks = _jit(self.backend, "copy_blocks")(self.blocks, *pairs)
        self.k[target], self.v[target] = self.k[source], self.v[source]

    def rotate(self, seq: int) -> None:
        """Writes a sequence again by `rope_and_cache`, with quarter turns, which round nothing."""
        q, k, v = self.q[seq], self.k[seq], self.v[seq]
        half = k.shape[2] // 2
        turns = np.arange(len(k) * half).reshape(len(k), half) % 4
        cos, sin = (np.array(row, np.float32)[turns] for row in ([1, 0, -1, 0], [0, 1, 0, -1]))
        where = self.batch([(seq, 0, len(k))]).slots, np.int32(len(k))
        operation, dtype = _jit(self.backend, "rope_and_cache", 1), self.shape.block.dtype

        def turn_back(x: Floats) -> Floats:
            a, b, rest = np.split(x.astype(np.float32), [half, 2 * half], axis=2)
            c, s = cos[:, None], sin[:, None]
            return np.concatenate([a * c + b * s, b * c - a * s, rest], axis=2).astype(x.dtype)

        self.v[seq] = v[::-1]
        inputs = turn_back(q), turn_back(k), self.v[seq]
        queries, self.blocks = operation(self.blocks, dtype, inputs, (cos, sin), *where)
        if not np.array_equal(queries, q):
            raise ArithmeticError("it turned the queries wrongly")

    def batch(self, spans: Sequence[Span], tokens: int = 0, seqs: int = 0) -> Batch:
        """Blocks behind the window are replaced by the null block, as if they had been freed."""
        size, window = self.shape.block.block_size, self.shape.params.window
        chunks = []
        for seq, start, end in spans:
            table = self.tables[seq].tolist()
            freed = max(start + 1 - window, 0) // size if window else 0
            chunks.append(_Chunk([0] * (end - start), start, [0] * freed + table[freed:]))
        return Batch.from_chunks(
            chunks,
            block_size=size,
            tokens=tokens or sum(len(chunk.tokens) for chunk in chunks),
            seqs=seqs or len(spans),
            max_blocks=max(map(len, self.tables)),
        )

    def attend(self, spans: Sequence[Span], tokens: int = 0, seqs: int = 0) -> Floats:
        """Runs the backend's attention on a batch padded to `tokens` and `seqs`."""
        batch, queries = self.batch(spans, tokens, seqs), np.concatenate(self._queries(spans))
        padded = np.full((len(batch.tokens), *queries.shape[1:]), np.nan, self.dtype)
        padded[: len(queries)] = queries
        operation, shape = _jit(self.backend, "paged_attention", 2), self.shape
        params = shape.params.map_arrays(np.float32)
        return np.asarray(operation(padded, self.blocks, shape.block.dtype, batch, params))

    def error(self, spans: Sequence[Span], tokens: int = 0, seqs: int = 0) -> float:
        return self.error_of(self.attend(spans, tokens, seqs), spans)

    def error_of(self, output: Floats, spans: Sequence[Span]) -> float:
        """The largest error beyond what 16-bit activations explain, or NaN if the output has one.

        A kernel may round the weights, a partial result and the output, by half an epsilon each.
        """
        result = output.astype(float)
        expected, size = map(np.concatenate, zip(*map(self._expected, spans), strict=True))
        padding = result[len(expected) :]
        roundings = 3 if self.dtype.itemsize == 2 else int(self.precision != self.dtype)
        allowed = roundings / 2 * float(jnp.finfo(self.precision).eps) * size
        errors = np.abs(result[: len(expected)] - expected) - allowed
        return float(np.concatenate([errors, np.abs(padding)]).max(initial=0))

    def _queries(self, spans: Sequence[Span]) -> list[Floats]:
        return [self.q[seq][start:end] for seq, start, end in spans]

    def _expected(self, span: Span) -> tuple[Floats, Floats]:
        """Returns the attention-weighted means of the values, and of their magnitudes."""
        seq, start, end = span
        spec, params = self.shape.block, self.shape.params
        group = self.shape.heads // spec.kv_heads
        q = self.q[seq][start:end].astype(float).swapaxes(0, 1)
        stored = self.dtype if jnp.dtype(spec.dtype) == jnp.int8 else spec.dtype
        k, v = (
            x[seq][:end].astype(stored).astype(float).swapaxes(0, 1).repeat(group, axis=0)
            for x in (self.k, self.v)
        )
        scores = q @ k.swapaxes(1, 2) * params.scale  # [heads, queries, keys]
        distances = np.arange(start, end)[:, None] - np.arange(end)
        if params.soft_cap:
            scores = params.soft_cap * np.tanh(scores / params.soft_cap)
        if params.slopes:
            scores -= np.array(params.slopes)[:, None, None] * distances
        scores[:, (distances < 0) | (distances >= (params.window or end))] = -np.inf
        top = scores.max(axis=-1, keepdims=True)
        weights, sinks = np.exp(scores - top), np.reshape(params.sinks or -np.inf, (-1, 1, 1))
        weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sinks - top)
        return (weights @ v).swapaxes(0, 1), (weights @ np.abs(v)).swapaxes(0, 1)


def _in_whole_steps(x: Floats, rng: np.random.Generator) -> Floats:
    """Rounds x to numbers that an int8 cache holds exactly, so that no tie can go either way."""
    wide = x.astype(np.float32)
    codes = np.rint(wide / np.abs(wide).max(axis=-1, keepdims=True) * 127)
    codes[..., [0, -1]] = 127  # a latent vector may be rounded in two halves
    steps = 2.0 ** rng.integers(-7, -4, (*x.shape[:-1], 1))
    return np.asarray(codes * steps, x.dtype)


@functools.cache
def _jit(backend: Backend, operation: str, *static: int) -> Any:
    return jax.jit(getattr(backend, operation), static_argnums=static)
