"""`score`: the logprobs of given tokens, with gradients.

It runs the same layers as `generate`, on plain JAX operations and with attention that needs no
cache, since neither kernels nor paged loops have a gradient.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.typing import ArrayLike

from jaxllm.checkpoint.preparing import check_params, is_plain, map_weights
from jaxllm.distributed.mesh import as_rows, by_rows, constrain
from jaxllm.functional import checks, hooks
from jaxllm.layers.context import Step
from jaxllm.layers.dense import Dense, encoder_lengths, in_chunks
from jaxllm.layers.past import Past
from jaxllm.models import interceptors
from jaxllm.models.adapters import HEAD, Adapter, check_adapter, stack_adapters
from jaxllm.models.decoder import Decoder, Params, check_model
from jaxllm.ops.gradients import Reused, with_derivative_of
from jaxllm.sampling import pick

Array = jax.Array
LOGIT_ROWS = 128  # positions whose logits exist at one time, in the backward pass too


def score(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    adapter: Adapter | None = None,
    remat: bool = False,
    steer: hooks.Steer | None = None,
    layers: Sequence[int] | None = None,
) -> Any:
    """log p(token | the earlier ones), float32 [B, L]; zero at position 0 and on padding.

    For an encoder-decoder it is zero up to the decoder's start token, which follows the prompt.
    A row with an invalid id or length, which only a traced one can be, gets NaN.

    It has a gradient in plain `params`, and in a LoRA `adapter` over quantized ones too.
    With `remat`, the backward pass recomputes each layer rather than keeping its activations.
    `steer(layer, residual, position)` changes one token's residual stream after a layer. With
    `layers`, the result is a pair, whose second is the stream after each: [B, L, layers, hidden].
    """
    check_model(model)
    if adapter is not None:
        adapter = check_adapter(model, adapter)
    prompts = checks.prompts(model, ids, lengths)
    chosen = checks.layers(model, () if layers is None else layers)
    inputs = adapter, prompts, hooks.trace_steer(model, steer)
    run = _score if interceptors.active() else _compiled
    results = run(model, bool(remat), chosen, params, inputs)
    return results[0] if layers is None else results


def _score(
    model: Decoder, remat: bool, layers: tuple[int, ...], params: Params, inputs: Any
) -> Any:
    """Scores a batch. In two cases, the gradient is that of the same weights in float32.

    A token's share of a mean loss's gradient is too small for float16, and would be lost. And on
    some backends the float32 gradient is the faster one.
    """
    check_params(model, params, plain_for="score")
    weights = traverse_util.flatten_dict(map_weights(lambda weight: weight, params)).values()
    underflows = "float16" in (model.dtype, *(weight.dtype.name for weight in weights))
    dtypes = {weight.dtype for weight in weights if is_plain(weight) and weight.ndim > 1}
    prefers_wide = any(model.backend.gradient_dtype(dtype) != dtype for dtype in dtypes)
    plain = functools.partial(_score_batch, model, remat, layers)

    def wide(params: Params, inputs: Any) -> Any:
        widened = map_weights(_in_float32, params)
        return _score_batch(model.clone(dtype="float32"), remat, layers, widened, inputs)

    if interceptors.active():  # a custom derivative cannot see what an interceptor closes over
        return (wide if underflows else plain)(params, inputs)
    if underflows or prefers_wide:
        return with_derivative_of(interceptors.pinned(wide), interceptors.pinned(plain))(
            params, inputs
        )
    return plain(params, inputs)


_compiled = jax.jit(_score, static_argnums=(0, 1, 2))


def _in_float32(weight: Any) -> Any:
    wide = jnp.dtype("float32")
    return jnp.asarray(weight, wide) if is_plain(weight) else replace(weight, dtype=wide)


def _score_batch(
    model: Decoder, remat: bool, layers: tuple[int, ...], params: Params, inputs: Any
) -> tuple[Array, Array]:
    adapter, prompts, steers = inputs
    adapters = stack_adapters(model, [adapter]) if adapter else {}
    variables = model.share({"params": params, "adapters": adapters})
    ids, lengths, valid = constrain(model.mesh, jax.tree.map(jnp.asarray, prompts))
    rows = checks.Prompts(ids.reshape(-1, ids.shape[-1]), lengths.ravel(), valid.ravel())
    score_rows = functools.partial(_score_rows, model.shard, remat, layers)

    def on_device(shared: tuple[Reused, Any], rows: checks.Prompts) -> tuple[Array, Array]:
        return score_rows(shared[0].read(), shared[1], rows)

    if model.mesh:  # each of its devices adds to the gradient
        on_mesh = jax.jit(functools.partial(by_rows, model.mesh, on_device))
        results = on_mesh((Reused.of(variables), steers), rows)
    else:
        results = score_rows(variables, steers, rows)
    scores, activations = (x.reshape((*ids.shape, *x.shape[2:])) for x in results)
    return as_rows(model.mesh, (scores, activations))


def _score_rows(
    model: Decoder,
    remat: bool,
    layers: tuple[int, ...],
    variables: Any,
    steers: list[hooks.Hook],
    rows: checks.Prompts,
) -> tuple[Array, Array]:
    ids, lengths, invalid = rows.ids, rows.lengths, ~rows.valid[:, None]
    model, width = model.clone(backend=model.backend.differentiable()), ids.shape[-1]
    real = jnp.arange(width) < lengths[:, None]
    tokens = jnp.where(real & ~invalid, ids, 0).ravel()
    positions = jnp.arange(ids.size, dtype="int32") % width

    tap = hooks.Tap(steers, layers, positions)
    context = Dense(model.backend, width, lengths)
    step = Step(model.backend, jnp.int32(ids.size), context, split=model.split)
    past = Past.without_cache(model.cache_specs(), context)
    hidden, _ = model.apply(variables, tokens, positions, step, past, tap, remat, method="run")

    def logprobs(head: Any, hidden: Array, tokens: Array) -> Array:
        logits = model.apply(head, hidden, method="logits")
        return pick(logits, tokens) - jax.nn.logsumexp(logits, axis=1)

    head = {
        "params": {model.head_name: variables["params"][model.head_name]},
        "adapters": {HEAD: variables.get("adapters", {}).get(HEAD, {})},
    }
    before = jnp.roll(hidden, 1, axis=0)
    scores = in_chunks(model.backend, logprobs, LOGIT_ROWS, head, before, tokens).reshape(ids.shape)
    activations = tap.activations().reshape(*ids.shape, len(layers), model.config.hidden_size)
    first = encoder_lengths(ids, lengths, model.config.marker)[:, None]
    scored = real & (jnp.arange(width) > first)
    return _mask(scores, scored, invalid), _mask(activations, real, invalid)


def _mask(x: Array, kept: Array, invalid: Array) -> Array:
    """Zeroes x [B, L, ...] where it is not `kept`, and gives invalid rows' values NaN.

    A gradient that depends on such a value overflows to NaN as well, rather than leaving the row
    out unnoticed. One that does not is multiplied as zero, and so stays right.
    """
    kept, invalid = (y.reshape(*y.shape, *[1] * (x.ndim - 2)) for y in (kept, kept & invalid))
    huge = jnp.where(invalid, jnp.finfo(jnp.float32).max, 1)
    return jnp.where(kept, x * huge, 0) * huge + jnp.where(invalid, jnp.nan, 0)
