"""`score`: the logprobs of given tokens, with gradients."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxllm.arrays import is_traced
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks, hooks, probing
from jaxllm.functional.images import check_images
from jaxllm.functional.sequences import forward, logprobs
from jaxllm.functional.sequences.layout import short_length
from jaxllm.images.arrays import Images
from jaxllm.models.adapters import Adapter, check_adapter
from jaxllm.models.decoder import Decoder, Params, check_generates


def score(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    prompts: tuple[ArrayLike, ArrayLike] | None = None,
    segment_ids: ArrayLike | None = None,
    images: Images | None = None,
    adapter: Adapter | None = None,
    temperature: ArrayLike | None = None,
    on_policy: bool = False,
    remat: bool = False,
    steer: hooks.Steer | None = None,
    layers: Sequence[int] | None = None,
    probes: probing.Names | None = None,
    patch: probing.Patches | None = None,
) -> Any:
    """log p(token | the earlier ones), float32 [B, L]; zero at position 0 and on padding.

    For an encoder-decoder it is zero up to the decoder's start token, which follows the prompt.
    A row with an invalid id or length, which only a traced one can be, gets NaN.

    With `prompts`, a pair of ids [B, P] and lengths [B], the `ids` [B, n, L] are samples that
    follow them. Each prompt is computed once, and a sample's first token gets a logprob too.
    With `segment_ids` [B, L], each run of equal values in a row is a sequence of its own.
    `images` are those of the prompts that the rows start with.

    `temperature` divides the logits. With `on_policy`, the logprobs have the very bits that
    `generate` and `LLM` report.

    It has a gradient in plain `params`, and in a LoRA `adapter` over quantized ones too.
    With `remat`, the backward pass recomputes each layer rather than keeping its activations.

    `steer(layer, residual, position)` changes one token's residual stream after a layer. `patch`
    has functions that replace values inside the layers, by name. With `layers` or `probes`, the
    result is a tuple. The logprobs are followed by the residual stream after each of the `layers`,
    [B, L, layers, hidden], and then by a dict of the values that `probes` names.
    """
    check_generates(model, "score")
    if adapter is not None:
        adapter = check_adapter(model, adapter)
    is_packed, has_prompts = segment_ids is not None, prompts is not None
    checks.apart(segment_ids=is_packed, prompts=has_prompts)
    checks.apart(segment_ids=is_packed, images=images is not None)
    for name, used in {"probes": probes is not None, "patch": bool(patch)}.items():
        checks.apart(**{name: used}, prompts=has_prompts)
        checks.apart(**{name: used}, on_policy=on_policy)
    tokens = checks.prompts(model, ids, lengths, is_packed=is_packed, may_be_empty=has_prompts)
    given = None if prompts is None else _check_prompts(model, prompts, tokens.ids.shape)
    longest = tokens.ids.shape[-1] + (given.ids.shape[-1] if given else 0)
    if on_policy:
        _check_on_policy(model, 0 if is_packed else longest)
    check_images(model, images, (given or tokens).ids.shape)
    segments = forward.check_segments(model, segment_ids, tokens, on_policy)
    heat, tokens = _check_temperature(temperature, tokens)
    inputs = forward.Inputs(
        forward.Rows(tokens, given, segments, heat),
        adapter,
        images,
        hooks.trace_steer(model, steer),
        probing.plan(model, tokens.ids.shape, probes, patch),
    )
    how = forward.Pass(
        "score", logprobs.of_tokens, forward.layers_of(model, layers), bool(remat), bool(on_policy)
    )
    return how.run(model, params, inputs, probes)


def _check_prompts(model: Decoder, prompts: Any, shape: tuple[int, ...]) -> checks.Prompts:
    """`shape` is that of the samples' ids."""
    if not isinstance(prompts, tuple | list) or len(prompts) != 2:
        raise ArgumentError("prompts must be a pair of ids and lengths, as tokenizer.batch gives")
    instead = "score whole sequences, such as those of Generation.sequences"
    if model.config.marker is not None:
        raise ArgumentError(f"prompts is not for an encoder-decoder; {instead}")
    try:
        given = checks.prompts(model, prompts[0], prompts[1], shape[-1])
    except ArgumentError as error:
        raise ArgumentError(f"in prompts, {str(error).replace('max_tokens', 'L')}") from None
    outer = given.lengths.shape
    if len(shape) <= len(outer) or shape[: len(outer)] != outer:
        raise ArgumentError(f"ids has shape {shape}, and prompts has lengths of shape {outer}")
    if given.ids.shape[-1] + shape[-1] > (short := short_length(model)):
        raise ArgumentError(
            f"prompts is for up to {short:,} positions in all, after which this model's RoPE "
            f"depends on a sequence's length; {instead}"
        )
    return given


def _check_on_policy(model: Decoder, longest: int) -> None:
    if not model.backend.batch_invariant:
        raise ArgumentError(
            f"on_policy needs batch invariance, which {model.backend.describe()} lacks; load the "
            'model with backend="cpu", or on an NVIDIA GPU with batch_invariant=True'
        )
    if longest > (short := short_length(model)):
        raise ArgumentError(
            f"on_policy is for up to {short:,} positions with this model. After that its RoPE "
            "changes as a sequence grows, so no one pass can repeat how the tokens were sampled"
        )


def _check_temperature(value: Any, tokens: checks.Prompts) -> tuple[Any, checks.Prompts]:
    """Returns one temperature for each row. A traced one that is wrong makes its row invalid."""
    if value is None:
        return None, tokens
    heat, shape = checks.array("temperature", value, integers=False), tokens.lengths.shape
    if heat.shape != shape[: heat.ndim]:
        raise ArgumentError(f"temperature has shape {heat.shape}; expected one value, or {shape}")
    checks.require("temperature", heat, lambda t: (t >= 0) & (t < np.inf), "at least 0")
    xp: Any = jnp if is_traced(heat) else np
    heat = heat.astype(np.float32).reshape((*heat.shape, *[1] * (len(shape) - heat.ndim)))
    good = xp.broadcast_to((heat >= 0) & (heat < np.inf), shape)
    return xp.where(good, heat, np.float32(1)), tokens._replace(valid=good & tokens.valid)
