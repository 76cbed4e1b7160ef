"""Checks the GPU kernels and measures them, then the engine, with Llama-3-8B's shapes.

    python benchmarks/gpu.py [--output-json FILE]

It needs a card with 24 GB, and no network, checkpoint or installed jaxllm. A part that fails is
reported, the others go on, and the exit status is 1. With --tiny it runs every part in the
interpreter, which shows that the script works and nothing about speed.
"""
# ruff: noqa: E402

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import math
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
if importlib.util.find_spec("jaxllm") is None:
    sys.path.insert(0, str(ROOT))
    importlib.import_module("jaxllm").__path__.append(str(ROOT))

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.batch import Batch
from jaxllm.engine.engine import Engine
from jaxllm.errors import JaxllmError, first_line
from jaxllm.models.families import build_model
from jaxllm.ops.backend import AttentionParams, AttentionShape, BlockSpec
from jaxllm.ops.gpu.backend import PallasBackend
from jaxllm.ops.memory import reserving
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check.check import find_fault
from jaxllm.pallas_kernels import tuning
from jaxllm.quantized import FORMATS, QuantizedWeight
from jaxllm.request.factory import RequestFactory
from jaxllm.request.params import SamplingParams
from jaxllm.runner.programs import Sizes
from jaxllm.runner.runner import Runner
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.step import Chunk
from jaxllm.text.tokenizer import Tokenizer

Row = dict[str, Any]
BLOCK = 16
SECONDS = 420  # after which the sweep, which comes last, starts nothing new


@dataclasses.dataclass(frozen=True)
class Scale:
    config: dict[str, Any]
    # heads, KV heads, head size, block size, weights, cache, whether to window, cap and bias
    checks: list[tuple[int, int, int, int, str, str, bool]]
    attention: list[tuple[int, int, int]]  # sequences, queries of each, context of each
    engine: list[tuple[int, int, int]]  # sequences, tokens in, tokens out
    matmuls: list[tuple[int, int, int]]  # rows, output features, input features
    formats: list[str]
    budget: int  # tokens in a step
    matrix: int  # the side of the matmul that measures the card's arithmetic
    chain: int  # attention calls, or matmuls, in one timed program


LLAMA = {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 500_000.0}
FULL = Scale(
    LLAMA
    | {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    [
        (32, 8, 128, 16, "bfloat16", "bfloat16", False),
        (21, 7, 64, 8, "bfloat16", "bfloat16", True),
        (28, 4, 80, 32, "float16", "float16", True),
        (16, 16, 256, 16, "bfloat16", "bfloat16", False),
        (32, 1, 96, 16, "float32", "float32", True),
        (32, 8, 128, 16, "bfloat16", "float8_e4m3fn", False),
        (32, 8, 112, 16, "float16", "float8_e5m2", True),
        (32, 8, 128, 16, "bfloat16", "int8", False),
    ],
    [(1, 1, 32768), (64, 1, 4096), (256, 1, 1024), (1, 2048, 2048), (8, 256, 256)],
    [(1, 128, 128), (32, 512, 128), (8, 2048, 1)],
    [(1, 4096, 4096), (1, 14336, 4096), (16, 4096, 14336), (2048, 14336, 4096)],
    list(FORMATS),
    budget=2048,
    matrix=8192,
    chain=16,
)
TINY = Scale(
    LLAMA
    | {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128}
    | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1},
    [(64, 1, 64, 32, "bfloat16", "bfloat16", True)],
    [(2, 1, 64), (1, 160, 160)],
    [(2, 8, 3)],
    [(1, 64, 256)],
    ["Q4_K"],
    budget=2,
    matrix=128,
    chain=1,
)


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median time of a jitted call, from batches of calls that last about 20 ms."""

    def mean_of(calls: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready([compiled(*arguments) for _ in range(calls)])
        return (time.perf_counter() - start) / calls

    compiled = jax.jit(function).lower(*arguments).compile()
    mean_of(1)
    calls = int(np.clip(0.02 / mean_of(1), 1, 8))
    return float(np.median([mean_of(calls) for _ in range(5 if calls > 1 else 1)]))


def normal(*shape: int, size: float = 1) -> jax.Array:
    return _normal(jax.random.key(0), shape, size)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(key: jax.Array, shape: tuple[int, ...], size: float) -> jax.Array:
    return size * jax.random.normal(key, shape, jnp.bfloat16)


class Benchmark:
    def __init__(self, scale: Scale, backend: PallasBackend, started: float) -> None:
        self.scale, self.backend, self.started = scale, backend, started
        self.model = build_model(scale.config, backend).clone(dtype="bfloat16")
        (self.shape,) = self.model.attention_shapes(BLOCK, jnp.bfloat16)
        self.dialects = [dataclasses.replace(backend, dialect=d) for d in ("triton", "mosaic")]
        self.gb_per_s = self.tflop_per_s = float("nan")

    def checks(self) -> Iterator[Row]:
        """Every kernel against float64."""
        for case, backend in itertools.product(self.scale.checks, self.dialects):
            heads, kv_heads, head_dim, block_size, dtype, cache, extras = case
            slopes = tuple(0.5 ** np.linspace(1, 8, heads))
            params = AttentionParams(head_dim**-0.5, *((300, 20.0, slopes) if extras else ()))
            block = BlockSpec(block_size, kv_heads, head_dim, jnp.dtype(cache))
            shape = AttentionShape(heads, block, jnp.dtype(dtype), params)
            row = {"kernels": backend.dialect, "shape": " ".join(map(str, case))}
            if unsupported_reason := backend.unsupported_reason(shape):
                yield row | {"not covered": unsupported_reason}
            else:
                fault = find_fault(backend, shape)
                yield row | ({"failed": fault} if fault else {"result": "right"})

    def limits(self) -> Iterator[Row]:
        """Reading a large array, and multiplying two large bfloat16 matrices."""
        side = self.scale.matrix
        data, matrix = normal(16 * side, side), normal(side, side)
        self.gb_per_s = data.nbytes / seconds(jnp.max, data) / 1e9
        self.tflop_per_s = 2 * side**3 / seconds(jnp.matmul, matrix, matrix) / 1e12
        yield {"GB/s": self.gb_per_s, "TFLOP/s": self.tflop_per_s}

    def attention(self) -> Iterator[Row]:
        """Ours on shuffled blocks, beside cuDNN on contiguous keys and values."""
        for case in self.scale.attention:
            for backend in self.dialects:
                if not backend.unsupported_reason(self.shape):
                    yield self._rates(case, backend.dialect, self._paged, backend)
            yield self._rates(case, "cuDNN", self._contiguous)

    def matmuls(self) -> Iterator[Row]:
        """Quantized weights, beside bfloat16 ones. Each call has its own, to miss the L2 cache."""

        def random(like: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.abs(normal(*like.shape, size=40)).astype(like.dtype)

        def chain(x: jax.Array, weights: list[Any]) -> jax.Array:
            for weight in weights:
                (y,) = self.backend.linear(x, [weight], jnp.int32(len(x)))
                x, _ = jax.lax.optimization_barrier((x + 0 * y[:, :1], y))
            return x

        for case, name in itertools.product(self.scale.matmuls, ["bfloat16", *self.scale.formats]):
            like = jax.ShapeDtypeStruct(case[1:], jnp.bfloat16)
            if name in FORMATS:
                like = QuantizedWeight.abstract(FORMATS[name], like.shape, like.dtype)
            weights = jax.tree.map(random, [like] * self.scale.chain)
            taken = seconds(chain, normal(case[0], case[2]), weights) / self.scale.chain
            gb = sum(array.nbytes for array in jax.tree.leaves(weights[0])) / 1e9
            row = {"rows x outputs x inputs": "x".join(map(str, case)), "weights": name}
            yield row | self._against_limits(gb, 2 * math.prod(case) / 1e12, taken)

    def sweep(self) -> Iterator[Row]:
        """Other tile settings for the Triton kernel. A better one belongs in tuning.py."""
        spec = self.shape.block
        usual = tuning.choose(self.backend.gpu, spec.head_dim, jnp.bfloat16, jnp.bfloat16)
        narrow = [(16, 64, 3, 4), (16, 64, 5, 4), (16, 32, 7, 4), (16, 128, 3, 4), (16, 32, 5, 2)]
        wide = [(128, 64, 3, 8), (128, 64, 5, 8), (128, 128, 3, 8), (64, 64, 3, 4), (128, 32, 5, 8)]
        decode = self.scale.attention[0]
        prefill = next(case for case in self.scale.attention if case[1] > 1)
        trials = [(decode, {"programs_per_core": count}) for count in (1, 4)]
        for small, large in zip(narrow, wide, strict=True):
            trials += [
                (case, {"narrow": tuning.AttentionTiling(*small)})
                for case in self.scale.attention[:2]
            ]
            trials.append((prefill, {"wide": tuning.AttentionTiling(*large)}))
        for case, change in trials[-1:] if self.backend.interpret else trials:
            if time.monotonic() - self.started > SECONDS:
                yield {"stopped": "out of time"}
                return
            backend = dataclasses.replace(self.backend, tuning=dataclasses.replace(usual, **change))
            row = self._rates(case, str(change), self._paged, backend)
            # Too large a tile for this card is a result, not a fault.
            yield {"does not run" if key == "failed" else key: row[key] for key in row}

    def engine(self) -> Iterator[Row]:
        """With random weights. Its tokenizer knows one word, and spells all others as nothing."""
        scale = self.scale
        sizes = sorted({*(seqs for seqs, _, _ in scale.engine), scale.budget})

        class Coarse(PallasBackend):
            def buckets(self, largest: int) -> list[int]:
                return [size for size in sizes if size <= largest]

        model = self.model.clone(backend=Coarse(**vars(self.backend)))
        params = jax.tree.map(lambda leaf: normal(*leaf.shape, size=0.02), model.param_shapes())
        seqs, vocab = max(seqs for seqs, _, _ in scale.engine), model.config.vocab_size
        blocks = max(n * -(-(given + made) // BLOCK) for n, given, made in scale.engine)
        layout = model.cache_layout(BLOCK, jnp.bfloat16)
        cache = CacheManager(layout, [BlockPool(blocks)], prefix_caching=False)
        with tempfile.TemporaryDirectory() as folder:
            words = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
            Path(folder, "tokenizer.json").write_text(json.dumps({"model": words}))
            requests = RequestFactory(Tokenizer(Path(folder)), vocab, 8192, frozenset(), {})
        engine = Engine(
            requests,
            Scheduler(cache, seqs, scale.budget),
            Runner(model, params, Sizes(layout, (blocks,), 8192, seqs, scale.budget)),
            run_ahead=True,
        )
        engine.runner.warm_up()

        def run(count: int, given: int, made: int, **settings: Any) -> float:
            params = SamplingParams(max_tokens=made, **{"temperature": 0} | settings)
            for prompt in np.random.default_rng(0).integers(vocab, size=(count, given)).tolist():
                engine.add(requests.create(prompt, params))
            start = time.perf_counter()
            while engine.busy:
                engine.launch()
                assert not any(delta.finish_reason == "error" for delta in engine.collect())
            return time.perf_counter() - start

        sampled = {"temperature": 0.7, "top_p": 0.9}
        for case, (name, engine.run_ahead, settings) in itertools.product(
            scale.engine,
            [
                ("jaxllm", True, {}),
                ("jaxllm, not running ahead", False, {}),
                ("jaxllm, top-p", True, sampled),
                ("jaxllm, top-p and a penalty", True, sampled | {"repetition_penalty": 1.1}),
            ],
        ):
            if case[2] > 1 or name == "jaxllm":
                yield throughput(name, case, min(run(*case, **settings) for _ in range(2)))

    def _rates(
        self, case: tuple[int, int, int], kernel: str, measure: Callable[..., float], *more: Any
    ) -> Row:
        (seqs, queries, context), spec = case, self.shape.block
        row = {"sequences x queries x context": "x".join(map(str, case)), "kernel": kernel}
        try:
            taken = measure(*case, *more) / self.scale.chain
        except Exception as error:
            return row | {"failed": first_line(error)}
        pairs = seqs * queries * (context - (queries - 1) / 2)
        gb = 4 * seqs * spec.head_dim * (context * spec.kv_heads + queries * self.shape.heads) / 1e9
        tflop = 4 * pairs * self.shape.heads * spec.head_dim / 1e12
        return row | self._against_limits(gb, tflop, taken)

    def _against_limits(self, gb: float, tflop: float, taken: float) -> Row:
        share = max(gb / self.gb_per_s, tflop / self.tflop_per_s) / taken
        rates = {"us": taken * 1e6, "GB/s": gb / taken, "TFLOP/s": tflop / taken}
        return rates | {"% of the limit": 100 * share}

    def _chained(self, attend: Callable[..., jax.Array], *arguments: Any) -> float:
        """Each call's queries are the last one's output, so that launch costs are a step's."""

        def chain(queries: jax.Array, *rest: Any) -> jax.Array:
            for _ in range(self.scale.chain):
                queries = attend(queries, *rest)
            return queries

        return seconds(chain, *arguments)

    def _paged(self, seqs: int, queries: int, context: int, backend: PallasBackend) -> float:
        shape, each = self.shape, context // BLOCK
        tables = 1 + np.random.default_rng(0).permutation(seqs * each).reshape(seqs, each)
        chunks = [Chunk(None, [0] * queries, context - queries, [t], True) for t in tables.tolist()]
        batch = Batch.from_chunks(
            chunks, block_size=BLOCK, tokens=seqs * queries, seqs=seqs, max_blocks=each
        )
        return self._chained(
            lambda q, pool, batch: backend.paged_attention(q, pool, q.dtype, batch, shape.params),
            normal(seqs * queries, shape.heads, shape.block.head_dim),
            normal(seqs * each + 1, *backend.block_layout(shape.block).shape),
            jax.device_put(batch),
        )

    def _contiguous(self, seqs: int, queries: int, context: int) -> float:
        spec, implementation = self.shape.block, "xla" if self.backend.interpret else "cudnn"
        return self._chained(
            lambda q, k, v: jax.nn.dot_product_attention(
                q, k, v, is_causal=queries > 1, implementation=implementation
            ),
            normal(seqs, queries, self.shape.heads, spec.head_dim),
            *(normal(seqs, context, spec.kv_heads, spec.head_dim) for _ in "kv"),
        )


def throughput(engine: str, case: tuple[int, int, int], taken: float) -> Row:
    seqs, given, made = case
    kind, count = ("output", made) if made > 1 else ("prompt", given)
    name = f"{seqs} x {given} in, {made} out"
    return {"workload": name, "engine": engine, f"{kind} tokens/s": seqs * count / taken}


def transformers(scale: Scale, python: str, tiny: bool) -> Iterator[Row]:
    """In a process of its own, which ends before JAX takes the card's memory."""
    job = json.dumps([scale.config, scale.engine, "cpu" if tiny else "cuda", "bfloat16"])
    command = [python, Path(__file__).with_name("transformers_generate.py"), job]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        yield {"not measured" if "ModuleNotFoundError" in reason else "failed": reason}
        return
    for case, taken in zip(scale.engine, json.loads(done.stdout.splitlines()[-1]), strict=True):
        yield throughput("transformers", case, taken)


def report(title: str, rows: Iterator[Row]) -> list[Row]:
    print(f"\n{title}", flush=True)
    kept = []
    try:
        for row in rows:
            kept.append(row)
            cells = (
                f"{k}: {v:,.1f}" if isinstance(v, float) else f"{k}: {v}" for k, v in row.items()
            )
            print("  " + "  ".join(cells), flush=True)
    except Exception as error:
        traceback.print_exc()
        kept.append({"failed": first_line(error)})
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="interpret tiny shapes on the CPU")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--output-json", type=Path)
    options = parser.parse_args()
    scale, started = TINY if options.tiny else FULL, time.monotonic()

    results = {"peer": report("peer", transformers(scale, options.peer_python, options.tiny))}
    with reserving(0.9):
        jax.devices()
    try:
        backend = select_backend("pallas-interpret" if options.tiny else "pallas")
    except JaxllmError as error:
        sys.exit(f"{error}; --tiny runs without one")
    print(f"\njax {jax.__version__}, {backend.describe()}, {backend.gpu}")
    benchmark = Benchmark(scale, backend, started)
    for part in ("checks", "limits", "attention", "matmuls", "engine", "sweep"):
        results[part] = report(part, getattr(benchmark, part)())
        if options.output_json:
            options.output_json.write_text(json.dumps(results, indent=1))
    print(f"\n{time.monotonic() - started:.0f} s")
    sys.exit(any("failed" in row for rows in results.values() for row in rows))


if __name__ == "__main__":
    main()
