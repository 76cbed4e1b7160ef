"""`score`: the logprobs of given tokens, with gradients.

It runs the same layers as `generate`, on plain JAX operations and with attention that needs no
cache, since neither kernels nor paged loops have a gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxllm.functional import checks, hooks
from jaxllm.functional.params import check_params
from jaxllm.models.adapters import Adapter, check_adapter, stack_adapters
from jaxllm.models.decoder import BLOCK_SIZE, Decoder, Params
from jaxllm.models.dense import Dense, encoder_lengths, in_chunks
from jaxllm.models.mesh import as_rows, by_rows, constrain
from jaxllm.models.step import Step
from jaxllm.ops.xla import XlaBackend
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

    It has a gradient in plain `params`, and in a LoRA `adapter` over quantized ones too.
    With `remat`, the backward pass recomputes each layer rather than keeping its activations.
    `steer(layer, residual, position)` changes one token's residual stream after a layer. With
    `layers`, the result is a pair, whose second is the stream after each: [B, L, layers, hidden].
    """
    checks.model(model)
    if adapter is not None:
        check_adapter(model, adapter)
    tokens, counts = checks.prompts(model, ids, lengths)
    chosen = checks.layers(model, () if layers is None else layers)
    steering = hooks.as_argument("steer", steer)
    results = _score(model, bool(remat), chosen, params, adapter, tokens, counts, steering)
    return results[0] if layers is None else results


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _score(
    model: Decoder,
    remat: bool,
    layers: tuple[int, ...],
    params: Params,
    adapter: Adapter | None,
    ids: Array,
    lengths: Array,
    steer: Any,
) -> tuple[Array, Array]:
    check_params(model, params, plain_for="score")
    adapters = stack_adapters(model, [adapter]) if adapter else {}
    shared = model.share({"params": params, "adapters": adapters}), hooks.lift_steer(model, steer)
    ids, lengths = constrain(model.mesh, (ids, lengths))
    rows = ids.reshape(-1, ids.shape[-1]), lengths.ravel()
    score_rows = functools.partial(_score_rows, model.shard, remat, layers)
    results = by_rows(model.mesh, score_rows, shared, rows)
    scores, activations = (x.reshape((*ids.shape, *x.shape[2:])) for x in results)
    return as_rows(model.mesh, (scores, activations))


def _score_rows(
    model: Decoder, remat: bool, layers: tuple[int, ...], shared: Any, rows: tuple[Array, Array]
) -> tuple[Array, Array]:
    (variables, steers), (ids, lengths), loops = shared, rows, model.backend.traits.loops
    if not model.backend.traits.has_gradient:
        model = model.clone(backend=XlaBackend(model.backend.platform))
    apply: Any = functools.partial(model.apply, variables)
    width = ids.shape[-1]
    real = jnp.arange(width) < lengths[..., None]
    tokens, positions = jnp.where(real, ids, 0).ravel(), jnp.arange(ids.size, dtype="int32") % width

    tap = hooks.Tap(steers, layers, positions)
    states = [None] * len(model.block_specs(BLOCK_SIZE, model.dtype))
    context = Dense(width, lengths, loops=loops)
    step = Step(model.backend, jnp.int32(ids.size), context, split=model.split)
    hidden, _ = apply(tokens, positions, step, states, tap, remat, method="run")

    def logprobs(hidden: Array, tokens: Array) -> Array:
        logits = apply(hidden, method="logits")
        return pick(logits, tokens) - jax.nn.logsumexp(logits, axis=1)

    before = jnp.roll(hidden, 1, axis=0)
    scores = in_chunks(logprobs, LOGIT_ROWS, before, tokens, loops=loops).reshape(ids.shape)
    activations = tap.activations().reshape(*ids.shape, len(layers), model.config.hidden_size)
    first = encoder_lengths(ids, lengths, model.config.marker)[..., None]
    scores = jnp.where(real & (jnp.arange(width) > first), scores, 0)
    return scores, jnp.where(real[..., None, None], activations, 0)
