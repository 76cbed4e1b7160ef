"""`score`: the logprobs of given tokens, with gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxllm.checkpoint.preparing import check_params
from jaxllm.distributed.mesh import as_rows, constrain
from jaxllm.functional import checks, hooks, whole
from jaxllm.functional.images import RowImages, check_images, encode_images
from jaxllm.images.arrays import Images
from jaxllm.layers.dense import encoder_lengths, in_chunks
from jaxllm.models import interceptors
from jaxllm.models.adapters import HEAD, Adapter, check_adapter
from jaxllm.models.decoder import Decoder, Params, check_generates
from jaxllm.sampling import pick

Array = jax.Array
LOGIT_ROWS = 128  # positions whose logits exist at one time, in the backward pass too


def score(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    images: Images | None = None,
    adapter: Adapter | None = None,
    remat: bool = False,
    steer: hooks.Steer | None = None,
    layers: Sequence[int] | None = None,
) -> Any:
    """log p(token | the earlier ones), float32 [B, L]; zero at position 0 and on padding.

    For an encoder-decoder it is zero up to the decoder's start token, which follows the prompt.
    A row with an invalid id or length, which only a traced one can be, gets NaN.

    `images` are those of the prompts that the rows start with. With samples [B, n, L], each
    prompt's are encoded once.

    It has a gradient in plain `params`, and in a LoRA `adapter` over quantized ones too.
    With `remat`, the backward pass recomputes each layer rather than keeping its activations.
    `steer(layer, residual, position)` changes one token's residual stream after a layer. With
    `layers`, the result is a pair, whose second is the stream after each: [B, L, layers, hidden].
    """
    check_generates(model, "score")
    if adapter is not None:
        adapter = check_adapter(model, adapter)
    prompts = checks.prompts(model, ids, lengths)
    chosen = checks.layers(model, () if layers is None else layers)
    check_images(model, images, prompts.ids.shape)
    inputs = adapter, prompts, images, hooks.trace_steer(model, steer)
    run = _score if interceptors.active() else _compiled
    results = run(model, bool(remat), chosen, params, inputs)
    return results[0] if layers is None else results


def _score(
    model: Decoder, remat: bool, layers: tuple[int, ...], params: Params, inputs: Any
) -> Any:
    check_params(model, params, plain_for="score")
    score_batch = functools.partial(_score_batch, remat, layers)
    return whole.with_stable_gradient(score_batch, model, params, inputs)


_compiled = jax.jit(_score, static_argnums=(0, 1, 2))


def _score_batch(
    remat: bool, layers: tuple[int, ...], model: Decoder, params: Params, inputs: Any
) -> tuple[Array, Array]:
    adapter, prompts, images, steers = inputs
    ids, lengths, valid = constrain(model.mesh, jax.tree.map(jnp.asarray, prompts))
    rows = checks.Prompts(ids.reshape(-1, ids.shape[-1]), lengths.ravel(), valid.ravel())
    encoded = None
    if images is not None:
        own, samples = model.clone(backend=model.backend.differentiable()), lengths[0].size
        encoded = encode_images(own, params, images, samples, has_gradient=True, remat=remat)
    score_rows = functools.partial(_score_rows, remat, layers)
    results = whole.on_each_device(score_rows, model, params, adapter, steers, (rows, encoded))
    scores, activations = (x.reshape((*ids.shape, *x.shape[2:])) for x in results)
    return as_rows(model.mesh, (scores, activations))


def _score_rows(
    remat: bool,
    layers: tuple[int, ...],
    model: Decoder,
    variables: Any,
    steers: list[hooks.Hook],
    given: tuple[checks.Prompts, RowImages | None],
) -> tuple[Array, Array]:
    rows, encoded = given
    ids, lengths, invalid, width = rows.ids, rows.lengths, ~rows.valid[:, None], rows.ids.shape[-1]
    positions = whole.positions_of(ids)
    tap = hooks.Tap(steers, layers, positions)
    images = encoded and encoded.inputs(jnp.arange(ids.size) // width, positions)
    tokens, hidden = whole.hidden_states(model, variables, rows, tap, remat, images=images)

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
    real = jnp.arange(width) < lengths[:, None]
    scored = real & (jnp.arange(width) > first)
    return whole.mask(scores, scored, invalid), whole.mask(activations, real, invalid)
