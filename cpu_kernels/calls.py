"""The kernels as JAX functions. C++ trusts the shapes that are checked here, at trace time.

Activations are float32. `live` counts the rows that are not padding; the others come out zero.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxllm.cpu_kernels.packing import DEPTH, DTYPES, LANES, PackedWeight, pack

Array = jax.Array
Ints = jax.Array | NDArray[np.int32]
CACHE_DTYPES = (*DTYPES, jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.int8)
# In the order of src/kernels.h.
ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "relu", "sigmoid", "relu2", "clamped_swiglu")
# An optional operand that is absent.
NO_FLOATS, NO_INTS = np.zeros((0, 0), np.float32), np.zeros(0, np.int32)


def pack_after(x: Array, weight: Array) -> PackedWeight:
    """`pack` for a matrix that is about to multiply x, so that all can take turns in one buffer."""
    like: PackedWeight = jax.eval_shape(pack, weight)
    return replace(like, panels=_call("pack_after", [like.panels], x, weight)[0])


def embed(table: PackedWeight, ids: Ints, live: Array) -> Array:
    vocab, width = table.shape
    (rows,) = ids.shape
    operands = live, ids, *table.operands
    return _call("embed", [_floats(rows, width)], *operands, vocab=np.int64(vocab))[0]


class Norm(NamedTuple):
    """What a linear layer may do to its input first."""

    gain: Array | None = None
    bias: Array | None = None
    eps: float = 0


NO_NORM = Norm()


def linear(
    x: Array,
    weights: Sequence[PackedWeight],
    biases: Sequence[Array | None],
    live: Array,
    norm: Norm = NO_NORM,
) -> list[Array]:
    outs = [_floats(len(x), weight.shape[0]) for weight in weights]
    operands = *_normed(x, norm), *_projections(x, weights, biases)
    return _call("linear", outs, live, *operands, eps=np.float32(norm.eps))


def gated_linear(
    x: Array,
    weights: Sequence[PackedWeight],
    biases: Sequence[Array | None],
    live: Array,
    kind: str,
    norm: Norm = NO_NORM,
) -> Array:
    """The activation of the first projection, times the second if there is one."""
    gate = weights[0]
    _expect("up_proj", weights[-1], *gate.shape)
    return _call(
        "gated_linear",
        [_floats(len(x), gate.shape[0])],
        *(live, *_normed(x, norm), *_projections(x, weights, biases)),
        eps=np.float32(norm.eps),
        kind=np.int64(ACTIVATIONS.index(kind)),
    )[0]


def add_linear(
    residual: Array, x: Array, weight: PackedWeight, bias: Array | None, live: Array
) -> Array:
    _expect("the residual", residual, len(x), weight.shape[0])
    operands = residual, live, x, *_projections(x, [weight], [bias])
    return _call("add_linear", [residual], *operands, in_place=True)[0]


def _normed(x: Array, norm: Norm) -> tuple[Array, Array, Array]:
    width = x.shape[1]
    return x, _optional("a gain", norm.gain, width), _optional("a bias", norm.bias, width)


def _projections(
    x: Array, weights: Sequence[PackedWeight], biases: Sequence[Array | None]
) -> Iterator[Any]:
    for weight, bias in zip(weights, biases, strict=True):
        _expect("linear's input", x, len(x), *weight.shape[1:])
        yield from (*weight.operands, _optional("a bias", bias, weight.shape[0]))


def head_linear(x: Array, weight: PackedWeight, live: Array) -> Array:
    heads, outputs, inputs = weight.shape
    _expect("head_linear's input", x, len(x), heads, inputs)
    return _call("head_linear", [_floats(len(x), heads, outputs)], live, x, *weight.operands)[0]


def route(
    logits: Array,
    bias: Array | None,
    live: Array,
    *,
    chosen: int,
    rescale: bool,
    sigmoid: bool,
    scale: float,
    epsilon: float,
    groups: int,
    chosen_groups: int,
) -> list[Array]:
    rows, count = logits.shape
    if count % groups or not 0 < chosen <= count // groups * min(chosen_groups, groups):
        raise ValueError(f"cannot choose {chosen} of {count} experts in {groups} groups")
    return _call(
        "route",
        [jax.ShapeDtypeStruct((rows, chosen), jnp.int32), _floats(rows, chosen)],
        *(live, logits, _optional("the router's bias", bias, count)),
        groups=np.int64(groups),
        chosen_groups=np.int64(chosen_groups),
        sigmoid=np.bool_(sigmoid),
        rescale=np.bool_(rescale),
        scale=np.float32(scale),
        epsilon=np.float32(epsilon),
    )


def experts(
    x: Array,
    choices: Sequence[Array],
    stacks: Sequence[Sequence[PackedWeight | None]],
    kind: str,
    live: Array,
) -> Array:
    """`stacks` has the weight and the biases of the gate, if any, and of the up and the down."""
    gate, up, down = [(None, None), *stacks][-3:]
    assert up[0]
    count, inner, width = up[0].shape
    _expect("the experts' input", x, len(x), width)
    for array in choices:
        _expect("the router's choices", array, len(x), choices[0].shape[1])
    operands: list[Any] = [live, x, *choices]
    for (weight, table), shape in (
        (gate, (inner, width)),
        (up, (inner, width)),
        (down, (width, inner)),
    ):
        operands += _optional_weight("the experts' matrices", weight, count, *shape)
        operands += _optional_weight("the experts' biases", table, count, shape[0])
        operands.append(NO_INTS if weight is None or weight.order is None else weight.order)
    return _call(
        "experts",
        [x],
        *operands,
        count=np.int64(count),
        inner=np.int64(inner),
        activation=np.int64(ACTIVATIONS.index(kind)),
    )[0]


def add_lora(x: Array, y: Array, down: Array, up: Array, ids: Ints, live: Array) -> Array:
    count, rank, features = down.shape
    _expect("the adapters' input", x, len(y), features)
    _expect("the adapters' second matrices", up, count, rank, y.shape[1])
    _expect("the adapters' ids", ids, len(y))
    return _call("add_lora", [y], y, live, x, down, up, ids, in_place=True)[0]


def norm(x: Array, gain: Array, bias: Array | None, eps: float, live: Array) -> Array:
    (width,) = gain.shape
    _expect("norm's input", x, len(x), max(x.shape[1] // width, 1) * width)
    operands = live, x, gain, _optional("a bias", bias, width)
    return _call("norm", [x], *operands, eps=np.float32(eps))[0]


def apply_rope(
    queries: Array, keys: Array, cos: Array, sin: Array, live: Array
) -> tuple[Array, Array]:
    _expect_rope(queries, keys, cos, sin)
    queries, keys = _call("apply_rope", [queries, keys], live, queries, keys, cos, sin)
    return queries, keys


def activate(kind: str, x: Array, up: Array | None, live: Array) -> Array:
    rows, width = x.shape
    operands = live, x, _optional("activate's second input", up, rows, width)
    return _call("activate", [x], *operands, kind=np.int64(ACTIVATIONS.index(kind)))[0]


def soft_cap(x: Array, cap: float, live: Array) -> Array:
    return _call("soft_cap", [_floats(len(x), x.shape[1])], live, x, cap=np.float32(cap))[0]


def add(x: Array, y: Array, live: Array) -> Array:
    rows, width = x.shape
    _expect("add's second input", y, rows, width)
    return _call("add", [x], live, x, y)[0]


def block_shape(
    block_size: int, kv_heads: int, head_dim: int, dtype: DTypeLike, is_latent: bool
) -> tuple[int, ...]:
    """The shape of a cache block. src/cache.h has the order within the last two axes."""
    if block_size % DEPTH:
        raise ValueError(f"block size {block_size} is not a multiple of {DEPTH}")
    scale_bytes = 4 if jnp.dtype(dtype) == jnp.int8 else 0
    return kv_heads, 1 if is_latent else 2, block_size, head_dim + -head_dim % LANES + scale_bytes


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return _call("allocate", [jax.ShapeDtypeStruct(shape, dtype)])[0]


def reshape_and_cache(
    blocks: Array, keys: Array, values: Array | None, slots: Ints, live: Array
) -> Array:
    _expect_writes(blocks, keys, values, slots)
    operands = blocks, live, keys, _optional("values", values, *keys.shape), slots
    return _call("reshape_and_cache", [blocks], *operands, in_place=True)[0]


def rope_and_cache(
    blocks: Array, projections: Sequence[Array], angles: Sequence[Array], slots: Ints, live: Array
) -> tuple[Array, Array]:
    queries, keys, values = projections
    _expect_rope(queries, keys, *angles)
    _expect_writes(blocks, keys, values, slots)
    operands = blocks, live, *projections, *angles, slots
    blocks, queries = _call("rope_and_cache", [blocks, queries], *operands, in_place=True)
    return queries, blocks


def copy_blocks(blocks: Array, sources: Ints, targets: Ints) -> Array:
    _expect("targets", targets, len(sources))
    return _call("copy_blocks", [blocks], blocks, sources, targets, in_place=True)[0]


def paged_attention(
    queries: Array,
    blocks: Array,
    query_starts: Ints,
    context_lens: Ints,
    block_tables: Ints,
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    slopes: Sequence[float] | None,
    firsts: Array | None = None,
    ends: Array | None = None,
    biases: Array | None = None,
    sinks: Any = None,
    latent_dim: int | None = None,
) -> Array:
    tokens, heads, head_dim = queries.shape
    seqs, _ = block_tables.shape
    _expect("query_starts", query_starts, seqs + 1)
    _expect("context_lens", context_lens, seqs)
    _expect_blocks(blocks, blocks.shape[1], head_dim, is_latent=bool(latent_dim))
    if (latent_dim or 0) > head_dim:
        raise ValueError(f"a key of {head_dim} features has no value of {latent_dim}")
    if heads % blocks.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {blocks.shape[1]} KV heads")
    return _call(
        "paged_attention",
        [_floats(tokens, heads, latent_dim or head_dim)],
        *(queries, blocks, query_starts, context_lens, block_tables),
        _optional("slopes", None if slopes is None else jnp.asarray(slopes, jnp.float32), heads),
        _optional("firsts", firsts, seqs, absent=NO_INTS),
        _optional("ends", ends, seqs, absent=NO_INTS),
        _optional("biases", biases, heads, 0 if biases is None else biases.shape[-1] | 1),
        _optional("sinks", None if sinks is None else jnp.asarray(sinks, jnp.float32), heads),
        scale=np.float32(scale),
        window=np.int64(window or 2**31),
        soft_cap=np.float32(soft_cap or 0),
    )[0]


def causal_conv(
    x: Array,
    taps: Array,
    bias: Array | None,
    states: Array,
    query_starts: Ints,
    slots: tuple[Ints, Ints],
    *,
    silu: bool,
) -> tuple[Array, Array]:
    rows, channels = x.shape
    _expect("the convolution's taps", taps, len(taps), channels)
    _expect("the convolution's states", states, len(states), len(taps) - 1, channels)
    _expect_slots(query_starts, slots, rows)
    operands = states, query_starts, *slots, x, taps, _optional("a bias", bias, channels)
    states, out = _call("causal_conv", [states, x], *operands, in_place=True, silu=np.bool_(silu))
    return out, states


def gated_delta_rule(
    inputs: Sequence[Array], states: Array, query_starts: Ints, slots: tuple[Ints, Ints]
) -> tuple[Array, Array]:
    """`inputs` are the fields of `DeltaInputs`."""
    return _update_states("gated_delta_rule", inputs, 2, states, query_starts, slots)


def selective_scan(
    inputs: Sequence[Array], states: Array, query_starts: Ints, slots: tuple[Ints, Ints]
) -> tuple[Array, Array]:
    """`inputs` are the fields of `ScanInputs`."""
    return _update_states("selective_scan", inputs, 1, states, query_starts, slots)


def _update_states(
    name: str,
    inputs: Sequence[Array],
    num_gates: int,
    states: Array,
    query_starts: Ints,
    slots: tuple[Ints, Ints],
) -> tuple[Array, Array]:
    queries, keys, values, *others = inputs
    (rows, key_heads, key_dim), (_, heads, value_dim) = keys.shape, values.shape
    _expect("queries", queries, *keys.shape)
    _expect("values", values, rows, heads, value_dim)
    for gate in others[:num_gates]:
        _expect(f"a gate of {name}", gate, rows, heads)
    for constant in others[num_gates:]:
        _expect(f"a parameter of {name}", constant, heads)
    _expect(f"the states of {name}", states, len(states), heads, key_dim, value_dim)
    _expect_slots(query_starts, slots, rows)
    if heads % key_heads:
        raise ValueError(f"{heads} value heads cannot share {key_heads} key heads")
    operands = states, query_starts, *slots, *inputs
    states, out = _call(name, [states, values], *operands, in_place=True)
    return out, states


def adjust(logits: Array, changes: Sequence[Array], live: Array, allowed: Array) -> Array:
    """`changes` are the fields of `Adjustments`."""
    (rows, vocab), (history, edited, amounts, *settings) = logits.shape, changes
    _expect("the edits", edited, len(history), amounts.shape[1])
    _expect("the edits' amounts", amounts, *edited.shape)
    for setting in settings:
        _expect("a row's adjustment", setting, rows)
    _expect("allowed", allowed, rows, -(-vocab // 32))
    return _call("adjust", [logits], live, logits, allowed, *changes)[0]


def sample(
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    uniform: Array,
    live: Array,
    allowed: Array | None = None,
) -> tuple[Array, Array]:
    rows, vocab = logits.shape
    settings = temperature, top_k, top_p, uniform
    for setting in settings:
        _expect("a sampling setting", setting, rows)
    outs = [jax.ShapeDtypeStruct((rows,), jnp.int32), _floats(rows)]
    mask = _optional("allowed", allowed, rows, -(-vocab // 32), absent=NO_INTS)
    tokens, logprobs = _call("sample", outs, live, logits, *settings, mask)
    return tokens, logprobs


def _optional(what: str, array: Array | None, *shape: int, absent: Any = NO_FLOATS) -> Any:
    if array is None:
        return absent
    _expect(what, array, *shape)
    return array


def _optional_weight(what: str, weight: PackedWeight | None, *shape: int) -> tuple[Any, Any]:
    if weight is None:
        return NO_FLOATS, NO_INTS
    _expect(what, weight, *shape)
    return weight.operands


def _call(
    name: str, like: Sequence[Any], *operands: Any, in_place: bool = False, **attributes: Any
) -> list[Array]:
    """Calls a handler whose results have the shapes and types of `like`."""
    results = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in like]
    aliases = {0: 0} if in_place else None
    handler = jax.ffi.ffi_call(
        f"jaxllm_{name}", results, input_output_aliases=aliases, vmap_method="sequential"
    )
    return list(handler(*operands, **attributes))


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _expect(what: str, array: Ints | PackedWeight, *shape: int) -> None:
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, expected {shape}")


def _expect_rope(queries: Array, keys: Array, cos: Array, sin: Array) -> None:
    rows, half = cos.shape
    head_dim = max(queries.shape[2], 2 * half)
    _expect("sin", sin, rows, half)
    _expect("queries", queries, rows, queries.shape[1], head_dim)
    _expect("keys", keys, rows, keys.shape[1], head_dim)


def _expect_writes(blocks: Array, keys: Array, values: Array | None, slots: Ints) -> None:
    rows, kv_heads, head_dim = keys.shape
    _optional("values", values, *keys.shape)
    _expect("slots", slots, rows)
    _expect_blocks(blocks, kv_heads, head_dim, is_latent=values is None)


def _expect_slots(query_starts: Ints, slots: tuple[Ints, Ints], rows: int) -> None:
    reads, writes = slots
    _expect("the slots to read", reads, len(query_starts) - 1)
    _expect("the slots to write", writes, rows)


def _expect_blocks(blocks: Array, kv_heads: int, head_dim: int, is_latent: bool) -> None:
    shape = block_shape(blocks.shape[3], kv_heads, head_dim, blocks.dtype, is_latent)
    _expect("the cache", blocks, len(blocks), *shape)
    if blocks.dtype not in CACHE_DTYPES:
        raise TypeError(f"the cpu kernels cannot read a cache of type {blocks.dtype}")
