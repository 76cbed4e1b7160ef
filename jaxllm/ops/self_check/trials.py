"""Tries each operation of a backend alone, on small inputs whose answers are known in float64."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxllm.ops.backend import Activation, AttentionShape, Backend, Choices, Routing, Stack
from jaxllm.ops.self_check.problem import AttentionProblem, Span
from jaxllm.ops.self_check.recurrent import recurrent_cases
from jaxllm.ops.self_check.routing import expected_choices
from jaxllm.quantized import FORMATS, QuantizedWeight, to_planes

ROWS, WIDTH = 24, 128
LIVE: Any = np.int32(ROWS)


class Trial(NamedTuple):
    name: str
    run: Callable[[], Any]  # waits for its results
    # Gives the error beyond what 16-bit activations explain. None if only a later trial can tell.
    error: Callable[[Any], float] | None


def trials(backend: Backend, shape: AttentionShape, only: str | None = None) -> Iterator[Trial]:
    """Run each trial before taking the next. Making one does not use the device.

    `only` names the operation whose trials are wanted, or is "others" for those of all the rest.
    """
    dtype = shape.weight_dtype

    def recurrent(*names: str) -> Iterator[Trial]:
        used = [name for name in names if name in shape.recurrent_ops]
        return (_trial(*case) for case in recurrent_cases(backend, used))

    groups: dict[str, Iterable[Trial]] = {
        "others": itertools.chain(
            _rowwise(backend, dtype), recurrent("causal_conv"), _glue(backend)
        ),
        "attention": _attention(backend, shape),
        "cache": _cache(backend, shape),
        "sample": _sampler(backend),
        "matmul": _matmuls(backend, dtype),
        # The other accelerators have no kernel for it.
        "quantized_matmul": _quantized(backend, dtype) if "pallas" in backend.name else (),
        "float8": _float8(backend, dtype) if "pallas" in backend.name else (),
        "experts": _experts(backend, dtype) if shape.routing else (),
        "routing": _routing(backend, shape.routing) if shape.routing else (),
        "norm": _norms(backend),
        "recurrent": recurrent("gated_delta_rule", "selective_scan"),
    }
    return itertools.chain(*(groups.values() if only is None else [groups[only]]))


def _trial(name: str, function: Callable[..., Any], inputs: Any, *expected: Any) -> Trial:
    call, placed = jax.jit(function), functools.cache(lambda: jax.device_put(inputs))

    def error(results: Any) -> float:
        pairs = zip(results, expected, strict=True)
        return float(np.max([np.abs(own.astype(float) - right).max() for own, right in pairs]))

    return Trial(name, lambda: list(map(np.asarray, jax.tree.leaves(call(*placed())))), error)


def _attention(backend: Backend, shape: AttentionShape) -> Iterator[Trial]:
    """One batch takes every path that a kernel has."""
    rows = 512 if backend.name == "pallas-interpret" else 8192  # enough for a GPU's widest tiles
    prefill = min(rows // shape.heads, 512) + 3
    mixed = [(0, 1200, 1201), (1, 30, 30 + prefill), (2, 0, 1), (3, 7, 12), (4, 11, 12)]
    problem = functools.cache(
        lambda: AttentionProblem(backend, shape, [end for _, _, end in mixed])
    )

    def attention(name: str, spans: list[Span], *sizes: int) -> Trial:
        return Trial(
            name,
            lambda: problem().attend(spans, *sizes),
            lambda result: problem().error_of(result, spans),
        )

    yield Trial("reshape_and_cache", lambda: np.asarray(problem().blocks), None)
    padded = prefill + 16, len(mixed) + 1
    yield attention("paged_attention over what reshape_and_cache wrote", mixed, *padded)
    if backend.name == "metal":  # there these are other programs
        yield attention("paged_attention for decodes", [mixed[0], mixed[2], mixed[4]])
        yield attention("paged_attention for one decode", mixed[:1])


def _cache(backend: Backend, shape: AttentionShape) -> Iterator[Trial]:
    """Attention shows what the other operations left in the blocks."""
    problem = functools.cache(lambda: AttentionProblem(backend, shape, [12, 12]))
    spans = [(0, 7, 12), (1, 11, 12)]

    def trial(name: str, change: Callable[[], None]) -> Trial:
        def run() -> Any:
            change()
            return np.asarray(problem().blocks)

        return Trial(name, run, lambda _: problem().error(spans))

    yield trial("reshape_and_cache alone", lambda: None)
    yield trial("copy_blocks", lambda: problem().copy(0, 1))
    if not shape.block.is_latent:
        yield trial("rope_and_cache", lambda: problem().rotate(0))


def _sampler(backend: Backend) -> Iterator[Trial]:
    """Three tokens have 0.2, 0.5 and 0.3, and each filter or mask changes which its row draws."""
    places, probs = np.array([5, 9_000, 19_999]), np.array([0.2, 0.5, 0.3])
    logits = np.full((5, 20_000), -40, np.float32)
    logits[:, places] = np.log(probs)
    temperature, top_p, uniform = np.array(
        [[0, 1, 1, 1, 0], [1, 1, 1, 0.4, 1], [0.1, 0.1, 0.66, 0.1, 0]], np.float32
    )
    top_k, allowed = np.array([0, 0, 2, 0, 0], np.int32), np.full((5, 20_000 // 32), -1, np.int32)
    allowed[4, 9_000 // 32] ^= 1 << 9_000 % 32
    inputs, drawn = (
        (logits, temperature, top_k, top_p, uniform, np.int32(5), allowed),
        [1, 0, 2, 1, 2],
    )
    yield _trial("sample", backend.sample, inputs, places[drawn], np.log(probs[drawn]))
    best = [1, 1, 1, 1, 2]
    masked = logits, np.int32(5), allowed
    yield _trial("greedy", backend.greedy, masked, places[best], np.log(probs[best]))


def _matmuls(backend: Backend, dtype: DTypeLike) -> Iterator[Trial]:
    """They get small integers, which every type multiplies exactly."""
    rng = np.random.default_rng(0)
    signs, (gate, up) = rng.integers(-1, 2, (ROWS, WIDTH)), rng.integers(-1, 2, (2, 96, WIDTH))
    signs[:, 16:] *= rng.random((ROWS, WIDTH - 16)) < 0.1
    inputs = signs.astype(np.float32), [gate.astype(dtype), up.astype(dtype)], LIVE
    yield _trial("linear", backend.linear, inputs, signs @ gate.T, signs @ up.T)
    gated = functools.partial(backend.gated_linear, biases=None, kind="relu")
    yield _trial("gated_linear", gated, inputs, np.maximum(signs @ gate.T, 0) * (signs @ up.T))
    terms = np.ones((ROWS, 4096), np.float32)
    terms[:, :2] = 4096, 2  # a sum in 16 bits would lose the ones that follow
    yield _trial("logits", backend.logits, (terms, np.ones((96, 4096), dtype), LIVE), 8192)


def _norms(backend: Backend) -> Iterator[Trial]:
    x, y = np.random.default_rng(0).standard_normal((2, ROWS, 3 * WIDTH), np.float32)
    for name, width, is_centred in (("RMSNorm", 3 * WIDTH, False), ("LayerNorm", WIDTH, True)):
        wide, (gain, bias) = x.astype(float).reshape(-1, width), y[:2, :width]
        wide -= is_centred * wide.mean(axis=1, keepdims=True)
        scaled = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + 1e-5) * gain
        norm = functools.partial(backend.norm, eps=1e-5, live=LIVE)
        inputs = x, gain, bias if is_centred else None
        yield _trial(name, norm, inputs, (scaled + is_centred * bias).reshape(x.shape))


def _rowwise(backend: Backend, dtype: DTypeLike) -> Iterator[Trial]:
    rng, live = np.random.default_rng(0), LIVE
    table, ids = rng.integers(-1, 2, (96, WIDTH)), rng.integers(96, size=ROWS, dtype=np.int32)
    yield _trial("embed", backend.embed, (table.astype(dtype), ids, live), table[ids])

    x, y = rng.standard_normal((2, ROWS, WIDTH), np.float32)
    wide = x.astype(float)
    angles, heads = y[:, : WIDTH // 2], x[:, None]
    turned = (wide[:, : WIDTH // 2] + 1j * wide[:, WIDTH // 2 :]) * np.exp(1j * angles)
    rotated = np.hstack([turned.real, turned.imag])[:, None]
    inputs = heads, heads, np.cos(angles), np.sin(angles), live
    yield _trial("apply_rope", backend.apply_rope, inputs, rotated, rotated)

    gates: dict[Activation, Any] = {
        "silu": 1 / (1 + np.exp(-wide)),
        "gelu": np.vectorize(math.erfc)(-wide / 2**0.5) / 2,
        "gelu_tanh": (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2,
    }
    for kind, gate in gates.items():
        activate = functools.partial(backend.activate, kind)
        yield _trial(kind, activate, (x, y, live), wide * gate * y)
    soft_cap = functools.partial(backend.soft_cap, cap=2.0, live=live)
    yield _trial("soft_cap", soft_cap, [x], 2 * np.tanh(wide / 2))


def _quantized(backend: Backend, dtype: DTypeLike) -> Iterator[Trial]:
    """The format has two planes and factors, and the rows are long enough for split-K."""
    rng, format, shape = np.random.default_rng(0), FORMATS["Q6_K"], (96, 1024)
    x, codes = rng.integers(-1, 2, (ROWS, shape[1])), rng.integers(64, size=shape, dtype=np.uint8)
    scales, factors = 2.0 ** rng.integers(-2, 2, (96, 4)), rng.integers(-3, 4, (96, 64), np.int8)
    matrix = scales.repeat(256, axis=1) * factors.repeat(16, axis=1) * (codes - 32.0)
    weight = replace(
        QuantizedWeight.abstract(format, shape, dtype),
        planes=to_planes(codes, format),
        scales=scales.astype(np.float16),
        factors=factors,
    )
    inputs = x.astype(np.float32), weight, np.int32(ROWS)
    yield _trial("a quantized matmul", backend.logits, inputs, x @ matrix.T)


def _float8(backend: Backend, dtype: DTypeLike) -> Iterator[Trial]:
    """The FP8 matmul rounds x, and these values it leaves as they are."""
    rng, shape = np.random.default_rng(0), (96, 1024)
    x = 7 * rng.integers(-1, 2, (ROWS, shape[1]))
    values, scales = rng.integers(-4, 5, shape), 2.0 ** rng.integers(-2, 2, (96, 8))
    weight = replace(
        QuantizedWeight.abstract(FORMATS["FP8"], shape, dtype),
        planes=(values.astype(jnp.float8_e4m3fn).view(np.uint8),),
        scales=scales.astype(np.float32),
    )
    inputs = x.astype(np.float32), weight, np.int32(ROWS)
    expected = x @ (values * scales.repeat(128, axis=1)).T
    yield _trial("an FP8 matmul", backend.logits, inputs, expected)


def _experts(backend: Backend, dtype: DTypeLike) -> Iterator[Trial]:
    """One expert gets most of the rows, and so several tiles."""
    rng = np.random.default_rng(0)
    x, logits = rng.integers(-1, 2, (100, 128)), rng.random((100, 4)) + np.array([0, 0.5, 0, 0])
    weights = np.eye(128)[rng.integers(128, size=(3, 4, 128))]
    gate, up, down = weights[:, logits.argmax(axis=1)]
    inner = np.maximum(gate @ x[..., None], 0) * (up @ x[..., None])
    live: Any = np.int32(len(x))
    call = functools.partial(backend.experts, kind="relu", live=live)
    best: Any = logits.argmax(axis=1, keepdims=True).astype(np.int32)
    choices = Choices(best, (best >= 0).astype(np.float32))
    inputs = x.astype(np.float32), choices, list(map(Stack, weights.astype(dtype)))
    yield _trial("experts", call, inputs, (down @ inner)[..., 0])


def _routing(backend: Backend, routing: Routing) -> Iterator[Trial]:
    count = routing.groups * max(routing.chosen + 1, 8)
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((ROWS, count), np.float32)
    bias = rng.random(count, np.float32) / 4 if routing.sigmoid else None
    call = functools.partial(backend.route, routing=routing, live=LIVE)
    yield _trial("route", call, (logits, bias), *expected_choices(logits, bias, routing))


def _glue(backend: Backend) -> Iterator[Trial]:
    """Tries the operations that the engine mostly takes from JAX itself."""
    distinct = np.random.default_rng(0).permutation(100_000).reshape(5, -1)
    order = np.argsort(-distinct)[:, :20]
    highest = np.take_along_axis(distinct, order, axis=1)
    twenty = functools.partial(backend.top_k, count=20)
    yield _trial("top_k", twenty, [distinct.astype(np.float32)], highest, order)

    def index(table: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
        table = table.at[rows, columns // 2].set(rows).at[rows, columns % 2].add(columns)
        return lax.dynamic_update_slice(table, table[rows][:2], (rows[0], 0))

    rows, columns = np.array([[2, 0, 3, 0], [9, 4, 1, 6]], np.int32)
    table = np.ones((4, 5), np.int32)
    expected = table.copy()
    expected[rows, columns // 2] = rows
    np.add.at(expected, (rows, columns % 2), columns)
    expected[2:] = expected[rows[:2]]
    yield _trial("gather and scatter", index, (table, rows, columns), expected)

    def fold(seed: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jnp.asarray(jax.random.key_data(jax.random.fold_in(key, 0)))

    # Random123's known answer for a key and a counter of zero.
    yield _trial("threefry", fold, [np.zeros(2, np.uint32)], np.array([0x6B200159, 0x99BA4EFE]))
