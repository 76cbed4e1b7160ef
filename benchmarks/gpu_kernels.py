"""Checks the GPU kernels against float64, and measures them against the card's limits.

It is the first part of gpu.py, and prints its rows as one line of JSON each.
"""

import argparse
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.batch import Batch, StateSlots
from jaxllm.errors import first_line
from jaxllm.ops.backend import (
    AttentionParams,
    AttentionShape,
    BlockSpec,
    DeltaInputs,
    Routing,
    Stack,
)
from jaxllm.ops.gpu.backend import Kernels, PallasBackend
from jaxllm.ops.gpu.select import lack
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check.check import find_fault
from jaxllm.quantized import FORMATS, QuantizedWeight
from jaxllm.scheduler.step import Chunk

Row = dict[str, Any]
BLOCK = 16
DIALECTS = "mosaic", "triton"
# Heads, KV heads, head size, block size, weights, cache, and whether to window, cap and bias.
CHECKS = [
    (32, 8, 128, 16, "bfloat16", "bfloat16", False),
    (21, 7, 64, 8, "bfloat16", "bfloat16", True),
    (16, 16, 256, 32, "float16", "float16", False),
    (32, 1, 96, 16, "float32", "float32", True),
    (32, 8, 128, 16, "bfloat16", "float8_e4m3fn", False),
    (32, 8, 80, 16, "bfloat16", "int8", False),
]


class Case(NamedTuple):
    """One call of an operation. A timed program has a call for each of the `inputs`."""

    operation: str  # a field of Kernels
    name: str
    call: Callable[..., Any]  # (backend, *one of the inputs) -> an array
    inputs: Callable[[], list[tuple[Any, ...]]]
    bytes: float  # that it must move
    flops: float = 0


def normal(*shape: int, dtype: Any = "bfloat16", size: float = 1) -> jax.Array:
    return _normal(jax.random.key(0, impl="rbg"), shape, jnp.dtype(dtype), size)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(key: jax.Array, shape: tuple[int, ...], dtype: Any, size: float) -> jax.Array:
    values = size * jax.random.normal(key, shape, jnp.bfloat16)
    return (values if jnp.issubdtype(dtype, jnp.floating) else 30 * abs(values)).astype(dtype)


def weight(shape: tuple[int, ...], format: str | None) -> Any:
    """Its spec: ShapeDtypeStructs, alone or in a QuantizedWeight."""
    if format is None:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return QuantizedWeight.abstract(FORMATS[format], shape, jnp.bfloat16)


def filled(specs: Any) -> Any:
    def fill(x: Any) -> jax.Array:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return normal(*x.shape, dtype=x.dtype, size=0.01 if is_float else 1)

    return jax.tree.map(fill, specs)


def num_bytes(specs: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(specs))


def attention(seqs: int, queries: int, context: int, calls: int, cache: str = "bfloat16") -> Case:
    """Llama-3-8B's heads, on shuffled blocks."""
    each, tokens, params = context // BLOCK, seqs * queries, AttentionParams(128**-0.5)

    def inputs() -> list[tuple[Any, ...]]:
        tables = 1 + np.random.default_rng(0).permutation(seqs * each).reshape(seqs, each)
        chunks = [Chunk(None, [0] * queries, context - queries, [t], True) for t in tables.tolist()]
        batch = Batch.from_chunks(
            chunks, block_size=BLOCK, tokens=tokens, seqs=seqs, max_blocks=each
        )
        pool = normal(seqs * each + 1, BLOCK, 16, 128)
        if cache != "bfloat16":  # words with two small, finite numbers
            pool = pool[:, :, :8].view(jnp.int16) & 0x3737
        shared = pool, jax.device_put(batch)
        return [(normal(tokens, 32, 128), *shared) for _ in range(calls)]

    return Case(
        "attention",
        f"attention, {seqs} x {queries} queries, {context} keys, {cache}",
        lambda backend, q, pool, batch: backend.paged_attention(q, pool, cache, batch, params),
        inputs,
        2 * 128 * (seqs * context * 8 * jnp.dtype(cache).itemsize + 2 * tokens * 32),
        4 * tokens * (context - (queries - 1) / 2) * 32 * 128,
    )


def mlp(rows: int, width: int, inner: int, calls: int, format: str | None = None) -> Case:
    """Each call has weights of its own, so that none is in the L2 cache."""
    specs = [weight(shape, format) for shape in [(inner, width)] * 2 + [(width, inner)]]

    def call(backend: PallasBackend, x: jax.Array, weights: Any) -> jax.Array:
        live = jnp.int32(rows)
        y = backend.gated_linear(x, weights[:2], live, None, "silu")
        return jnp.asarray(backend.output_linear(y, weights[2], live, None))

    return Case(
        "float8" if format == "FP8" else "quantized_matmul" if format else "matmul",
        f"MLP, {rows} rows, {format or 'bfloat16'}",
        call,
        lambda: [(normal(rows, width), filled(specs)) for _ in range(calls)],
        num_bytes(specs),
        6 * rows * width * inner,
    )


def experts(rows: int, count: int, width: int, inner: int, calls: int) -> Case:
    specs = [weight((count, *shape), None) for shape in [(inner, width)] * 2 + [(width, inner)]]
    routing, logits = (
        Routing(min(8, count), True),
        np.random.default_rng(0).random((rows, count)),
    )
    used = len(np.unique(np.argsort(-logits)[:, : routing.chosen]))

    def inputs() -> list[tuple[Any, ...]]:
        weights = filled(specs)
        return [(normal(rows, width), jnp.float32(logits), weights) for _ in range(calls)]

    def call(backend: Any, x: Any, logits: Any, weights: Any) -> Any:
        choices = backend.route(logits, None, routing, jnp.int32(rows))
        return backend.experts(x, choices, list(map(Stack, weights)), "silu", jnp.int32(rows))

    return Case(
        "experts",
        f"experts, {rows} rows",
        call,
        inputs,
        num_bytes(specs) * used / count,
        6 * rows * routing.chosen * width * inner,
    )


def norm(rows: int, width: int, calls: int) -> Case:
    def call(backend: PallasBackend, x: jax.Array, y: jax.Array, gain: jax.Array) -> jax.Array:
        normed = backend.branch_norm(x + y, [x, y], gain, None, 1e-5, jnp.int32(rows), y.dtype)
        return jnp.asarray(normed, y.dtype)

    def inputs() -> list[tuple[Any, ...]]:
        shape = rows, width
        return [
            (normal(*shape, dtype="float32"), normal(*shape), normal(width)) for _ in range(calls)
        ]

    return Case("norm", f"residual and norm, {rows} rows", call, inputs, 8 * rows * width)


def sample(rows: int, vocab: int, temperature: float, top_p: float, calls: int) -> Case:
    def call(backend: PallasBackend, logits: jax.Array, *settings: jax.Array) -> jax.Array:
        return jnp.asarray(backend.sample(logits, *settings, jnp.int32(rows))[0])

    def inputs() -> list[tuple[Any, ...]]:
        settings = [jnp.full(rows, value) for value in (temperature, 0, top_p, 0.5)]
        return [(normal(rows, vocab, dtype="float32", size=3), *settings) for _ in range(calls)]

    name = f"sampling, {rows} rows, {f'top-p {top_p}' if temperature else 'greedy'}"
    return Case("sample", name, call, inputs, 4 * rows * vocab)


def delta_rule(seqs: int, each: int, heads: int, size: int) -> Case:
    tokens, own = seqs * each, np.arange(1, seqs + 1, dtype=np.int32)

    def inputs() -> list[tuple[Any, ...]]:
        arrays = [normal(tokens, count, size) for count in (heads // 2, heads // 2, heads)]
        arrays += [normal(tokens, heads), normal(tokens, heads), normal(heads), normal(heads)]
        writes = np.zeros((seqs, each), np.int32)
        writes[:, -1] = own
        where = np.arange(seqs + 1, dtype=np.int32) * each, StateSlots(own, writes.ravel())
        states = normal(seqs + 1, heads, size, size, dtype="float32")
        return [(DeltaInputs(*arrays), states, *jax.device_put(where))]

    def call(backend: PallasBackend, inputs: DeltaInputs, states: jax.Array, *where: Any) -> Any:
        for _ in range(8):  # the states are copied once, and then updated in place
            values, states = backend.gated_delta_rule(inputs, states, *where)
            inputs = inputs._replace(values=values)
        return values

    name, state = f"8 delta rules, {seqs} x {each} tokens", heads * size * size
    return Case("recurrent", name, call, inputs, 9 * 8 * seqs * state, 8 * 6 * tokens * state)


def all_cases() -> list[Case]:
    sizes = [(1, 1, 32768), (64, 1, 4096), (256, 1, 1024), (2, 1024, 1024), (1, 2048, 8192)]
    quantized = [(16, name) for name in ("FP8", "Q8_0", "INT4", "Q4_K", "Q6_K", "IQ4_XS", "NVFP4")]
    quantized += [(256, "FP8"), (2048, "FP8"), (2048, "Q4_K")]
    return [
        *(attention(*size, calls=16) for size in sizes),
        attention(64, 1, 4096, 16, "float8_e4m3fn"),
        *(mlp(rows, 4096, 14336, 8) for rows in (16, 256, 2048)),
        *(mlp(rows, 4096, 14336, 8, format) for rows, format in quantized),
        *(experts(rows, 128, 2048, 768, 4) for rows in (16, 2048)),
        norm(2048, 4096, 32),
        sample(256, 128256, 0.0, 1.0, 8),
        sample(16, 128256, 0.7, 0.9, 8),
        delta_rule(256, 1, 32, 128),
        delta_rule(1, 2048, 32, 128),
    ]


def tiny_cases() -> list[Case]:
    kernels = attention(1, 1, 32, 1), mlp(16, 128, 64, 1), mlp(16, 256, 256, 1, "Q4_K")
    others = experts(1, 2, 64, 64, 1), norm(2, 64, 1), sample(1, 64, 0.7, 0.9, 1)
    return [*kernels, *others, delta_rule(1, 1, 2, 8)]


class Program:
    """Makes one call for each of the inputs, so that launches cost what they do in a step."""

    def __init__(self, call: Callable[..., Any], inputs: list[tuple[Any, ...]]) -> None:
        # An array that several calls share is passed once, as a step passes its batch.
        leaves, tree = jax.tree.flatten(inputs)
        distinct = {id(leaf): leaf for leaf in leaves}
        places = [list(distinct).index(id(leaf)) for leaf in leaves]

        def run(arrays: list[jax.Array]) -> list[Any]:
            results: list[Any] = []
            for first, *rest in tree.unflatten(arrays[place] for place in places):
                if results:  # each call waits for the one before
                    first, results[-1] = jax.lax.optimization_barrier((first, results[-1]))
                results.append(call(first, *rest))
            return results

        self._arrays, self._calls = list(distinct.values()), len(inputs)
        self._compiled = jax.jit(run).lower(self._arrays).compile()

    def seconds(self, runs: int) -> float:
        """Of one call."""
        start = time.perf_counter()
        jax.block_until_ready([self._compiled(self._arrays) for _ in range(runs)])
        return (time.perf_counter() - start) / runs / self._calls


def race(programs: list[Program]) -> list[float]:
    """The programs take turns. Returns the median time of a call in each."""
    for program in programs:
        program.seconds(1)
    runs = 4 if programs[0].seconds(1) < 0.01 else 1
    rounds = [[program.seconds(runs) for program in programs] for _ in range(5 if runs > 1 else 1)]
    return list(np.median(rounds, axis=0))


def only(backend: PallasBackend, operation: str, dialect: Any) -> PallasBackend:
    return dataclasses.replace(backend, kernels=Kernels(**{operation: dialect}))


def check(backend: PallasBackend, case: Any, operation: str, dialect: Any) -> Row | None:
    heads, kv_heads, head_dim, block_size, dtype, cache, has_extras = case
    extras = (300, 20.0, tuple(0.5 ** np.linspace(1, 8, heads))) if has_extras else ()
    block = BlockSpec(block_size, kv_heads, head_dim, jnp.dtype(cache))
    params = AttentionParams(head_dim**-0.5, *extras)
    shape = AttentionShape(
        heads, block, jnp.dtype(dtype), params, Routing(8, True), ("gated_delta_rule",)
    )
    if lack(backend, dialect, operation) or lack(backend, dialect, operation, shape):
        return None
    fault = find_fault(only(backend, operation, dialect), shape, only=operation)
    row = {"operation": operation, "dialect": dialect, "shape": " ".join(map(str, case))}
    return row | ({"failed": fault} if fault else {"result": "right"})


def checks(backend: PallasBackend, pool: ThreadPoolExecutor) -> Iterator[Row]:
    trials = [(CHECKS[0], operation) for operation in Kernels._fields]
    trials += [(case, "attention") for case in CHECKS[1:]]
    if backend.interpret:
        trials = [(CHECKS[0], "norm")]
    jobs = [pool.submit(check, backend, *one, d) for one in trials for d in DIALECTS]
    yield from filter(None, (job.result() for job in jobs))


def limits(side: int) -> Row:
    """Reading a large array, and multiplying two large bfloat16 matrices."""
    data, matrix = normal(16 * side, side), normal(side, side)
    reading, multiplying = race([Program(jnp.max, [(data,)]), Program(jnp.matmul, [(matrix,) * 2])])
    return {"GB/s": data.nbytes / reading / 1e9, "TFLOP/s": 2 * side**3 / multiplying / 1e12}


def kernels(
    backend: PallasBackend, cases: list[Case], limit: Row, pool: ThreadPoolExecutor
) -> Iterator[Row]:
    """Each dialect's kernel, or XLA's code where Triton has none. Five cases are held at a time."""

    def build(case: Case) -> dict[str, Future[Program]]:
        inputs, programs = case.inputs(), {}
        other = "xla" if lack(backend, "triton", case.operation) else "triton"
        for dialect in [other] if lack(backend, "mosaic", case.operation) else ["mosaic", other]:
            own = only(backend, case.operation, dialect)
            programs[dialect] = pool.submit(Program, functools.partial(case.call, own), inputs)
        return programs

    for first in range(0, len(cases), 5):
        some = cases[first : first + 5]
        jobs = [build(case) for case in some]
        wait([job for own in jobs for job in own.values()])
        for case, own in zip(some, jobs, strict=True):
            try:
                times = dict(zip(own, race([job.result() for job in own.values()]), strict=True))
            except Exception as error:
                yield {"kernel": case.name, "failed": first_line(error)}
                continue
            least = max(case.bytes / limit["GB/s"] / 1e9, case.flops / limit["TFLOP/s"] / 1e12)
            row: Row = {"kernel": case.name}
            for dialect, taken in times.items():
                row |= {
                    f"{dialect} us": 1e6 * taken,
                    f"{dialect} % of the limit": 100 * least / taken,
                }
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    backend: Any = select_backend("pallas-interpret" if tiny else "pallas")

    def say(part: str, row: Row) -> None:
        print(json.dumps([part, row]), flush=True)

    with ThreadPoolExecutor(1 if tiny else 12) as pool:
        for row in checks(backend, pool):
            say("checks", row)
        limit = limits(128 if tiny else 8192)
        card = {"name": jax.devices()[0].device_kind, "jax": jax.__version__}
        dialects = [name for name in DIALECTS if not lack(backend, name, "attention")]
        say("card", card | {"dialects": ", ".join(dialects)} | limit)
        for row in kernels(backend, tiny_cases() if tiny else all_cases(), limit, pool):
            say("kernels", row)


if __name__ == "__main__":
    main()
