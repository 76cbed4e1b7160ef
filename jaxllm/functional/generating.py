"""`generate`: checks and normalises its arguments, and runs the loop as one pure computation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxllm.errors import ArgumentError
from jaxllm.functional import checks, hooks
from jaxllm.functional.fold import fold_vmap
from jaxllm.functional.loop import Loop, Rows, Shared
from jaxllm.functional.params import prepare
from jaxllm.models.adapters import Adapter, check_adapter, stack_adapters
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.dense import encoder_lengths
from jaxllm.models.mesh import as_rows, by_rows, constrain
from jaxllm.ops.penalties import Penalties

Setting = ArrayLike | Sequence[float] | None  # one value, or one for each prompt


class Generation(NamedTuple):
    """With `n`, each array has an axis for the samples after the prompts'. Padding is zero."""

    tokens: jax.Array
    """[B, T] the new tokens, with the stop id that ended them."""
    lengths: jax.Array
    """[B] how many there are."""
    logprobs: jax.Array
    """[B, T] under the model, before temperature, filters, penalties and `logits_fn`."""
    sequences: jax.Array
    """[B, L + T] each prompt followed directly by its new tokens, as `score` takes them.

    An encoder-decoder's have one more place, for the decoder's start token between the two.
    """
    sequence_lengths: jax.Array
    """[B]"""
    activations: jax.Array
    """[B, T, len(layers), hidden] the residual stream at the position that chose each token."""


jax.export.register_namedtuple_serialization(Generation, serialized_name="jaxllm.Generation")


def generate(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    adapter: Adapter | None = None,
    max_tokens: int = 16,
    key: jax.Array | None = None,
    temperature: Setting = None,
    top_k: Setting = None,
    top_p: Setting = None,
    min_p: Setting = None,
    repetition_penalty: Setting = None,
    presence_penalty: Setting = None,
    frequency_penalty: Setting = None,
    stop_ids: ArrayLike | Sequence[Any] | None = None,
    n: int | None = None,
    logits_fn: hooks.LogitsFunction | None = None,
    steer: hooks.Steer | None = None,
    layers: Sequence[int] = (),
) -> Generation:
    """Continues right-padded prompts `ids` [B, L] of `lengths` [B]. Greedy with no temperature.

    `max_tokens`, `n` and `layers` decide shapes. All else may be traced, and `key` and the settings
    may be one for all or one for each prompt. A row ends at any of `stop_ids`, [S] or [B, S], which
    are the model's end-of-sequence ids unless given. The `n` samples of a prompt share its blocks.
    A LoRA `adapter` applies to all rows.

    `logits_fn(logits, tokens, count)` changes one row's logits, given its `count` new tokens.
    `steer(layer, residual, position)` changes one token's residual stream after a layer. The
    residual stream after each of `layers` is returned.
    """
    max_tokens, samples = (
        checks.count("max_tokens", max_tokens),
        checks.count("n", 1 if n is None else n),
    )
    checks.model(model)
    if not model.backend.traits.loops:
        raise ArgumentError(
            f"generate() is one loop on the device, which {model.backend.describe()} cannot run. "
            "jaxllm.LLM(model, params) and a Python loop over model.apply use the GPU; with "
            'jaxllm.load(..., backend="cpu"), generate() uses the CPU'
        )
    if adapter is not None:
        check_adapter(model, adapter)
    prompts, counts = checks.prompts(model, ids, lengths, max_tokens)
    setting = functools.partial(_setting, counts.shape)
    heat = setting("temperature", temperature, 0, lambda t: (t >= 0) & (t < np.inf), "at least 0")
    if key is None and (checks.is_traced(heat) or heat.any()):
        raise ArgumentError("sampling with a temperature needs a key, such as jax.random.key(0)")
    share = (lambda p: (p >= 0) & (p <= 1)), "from 0 to 1"
    penalties = Penalties(
        setting("repetition_penalty", repetition_penalty, 1, lambda p: p > 0, "above 0"),
        setting("presence_penalty", presence_penalty, 0, np.isfinite, "finite"),
        setting("frequency_penalty", frequency_penalty, 0, np.isfinite, "finite"),
    )
    penalized = any(
        p is not None for p in (repetition_penalty, presence_penalty, frequency_penalty)
    )
    rows = Rows(
        prompts,
        counts,
        checks.key(jax.random.key(0) if key is None else key, counts.shape),
        _stop_ids(model, stop_ids, counts.shape),
        heat,
        setting("top_k", top_k, 0, lambda k: k >= -1, "positive, or 0 or -1 for off", np.int32),
        setting("top_p", top_p, 1, *share),
        None if min_p is None else setting("min_p", min_p, 0, *share),
        penalties if penalized else None,
    )
    loop = Loop(model.shard, max_tokens, checks.layers(model, layers))
    functions = hooks.as_argument("steer", steer), hooks.as_argument("logits_fn", logits_fn)
    result: Generation = _generate(model, loop, n and samples, params, adapter, rows, *functions)
    return result


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    model: Decoder,
    loop: Loop,
    n: int | None,
    params: Params,
    adapter: Adapter | None,
    rows: Rows,
    steer: Any,
    logits_fn: Any,
) -> Generation:
    """`rows.seeds` comes as keys, and the arrays of `rows` with any number of leading axes."""
    shape, width, rows = rows.lengths.shape, rows.ids.shape[-1], constrain(model.mesh, rows)
    if logits_fn is not None:
        logits = jax.ShapeDtypeStruct((model.config.vocab_size,), jnp.float32)
        tokens = jax.ShapeDtypeStruct((loop.max_tokens,), jnp.int32)
        logits_fn = hooks.lift("logits_fn", logits_fn, logits, tokens, hooks.INDEX)
    # Tokens have no gradient, so `generate` may stand inside a function that is differentiated.
    params, adapter, steers, logits_fn, rows = jax.lax.stop_gradient(
        (params, adapter, hooks.lift_steer(model, steer), logits_fn, rows)
    )

    count = rows.lengths.size
    keys = (
        rows.seeds.reshape(count)
        if rows.seeds.shape == shape
        else jax.random.split(rows.seeds, count)
    )
    seeds = jax.vmap(lambda key: jax.random.bits(key, (n or 1, 2), jnp.uint32))(keys)
    flat = rows._replace(seeds=seeds.reshape(*shape, -1, 2))
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(shape) :]), flat)
    if (marker := model.config.marker) is not None:
        flat, width = _start_decoder(flat, marker), width + 1
    adapters = stack_adapters(model, [adapter]) if adapter else {}
    variables = model.share({"params": prepare(model, params), "adapters": adapters})
    run = fold_vmap(functools.partial(by_rows, model.mesh, loop))
    outputs = run(Shared(variables, steers, logits_fn), flat)

    given = flat.lengths.clip(0, width)[:, None]
    position = jnp.arange(width + loop.max_tokens)
    prompt = jnp.pad(flat.ids, ((0, 0), (0, loop.max_tokens)))[:, None]
    place = (position - given)[:, None]
    new = jnp.take_along_axis(outputs.tokens, place, axis=2, mode="fill", fill_value=0)
    sequences = jnp.where(place < 0, prompt, new)
    fields = *outputs[:3], sequences, given + outputs.lengths, outputs.activations
    shaped = (x.reshape((*shape, *([n] if n else []), *x.shape[2:])) for x in fields)
    return as_rows(model.mesh, Generation(*shaped))


def _start_decoder(rows: Rows, marker: int) -> Rows:
    """Ends each prompt with the marker, unless it has one."""
    lengths, ids = rows.lengths.clip(0, rows.ids.shape[1]), jnp.pad(rows.ids, ((0, 0), (0, 1)))
    lacks = (encoder_lengths(ids, lengths, marker) == lengths) & (lengths > 0)
    return rows._replace(
        ids=ids.at[jnp.arange(len(ids)), lengths].set(marker), lengths=lengths + lacks
    )


def _setting(
    shape: tuple[int, ...],
    name: str,
    value: Setting,
    neutral: float,
    valid: Callable[[Any], Any],
    expected: str,
    dtype: Any = np.float32,
) -> Any:
    values = checks.array(name, neutral if value is None else value, dtype == np.int32)
    if values.shape not in ((), shape):
        raise ArgumentError(f"{name} has shape {values.shape}; expected one value, or {shape}")
    checks.require(name, values, valid, expected)
    return _broadcast(values.astype(dtype), shape)


def _stop_ids(model: Decoder, value: Any, shape: tuple[int, ...]) -> Any:
    ids = checks.array("stop_ids", model.eos_ids if value is None else value, integers=True)
    if ids.shape[:-1] not in ((), shape):
        raise ArgumentError(f"stop_ids has shape {ids.shape}; expected [S], or {shape} and then S")
    if value is not None:
        vocab = model.config.vocab_size
        checks.require("stop_ids", ids, lambda i: i < vocab, f"below {vocab}, or negative to pad")
    return _broadcast(ids.astype(np.int32), (*shape, *(ids.shape[-1:] or [1])))


def _broadcast(values: Any, shape: tuple[int, ...]) -> Any:
    return (jnp if checks.is_traced(values) else np).broadcast_to(values, shape)
