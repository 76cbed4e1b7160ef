"""What `score` and `logits` share: their arguments, and the pass from ids to a head's results."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.arrays import is_traced
from jaxllm.cache.layout import cache_dtype
from jaxllm.checkpoint.preparing import check_params, is_quantized, map_weights, weight_dtype
from jaxllm.distributed.mesh import as_rows, constrain
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks, hooks
from jaxllm.functional.images import RowImages, encode_images
from jaxllm.functional.sequences import layout, whole
from jaxllm.images.arrays import Images
from jaxllm.layers.probes import Probes
from jaxllm.models import interceptors
from jaxllm.models.adapters import Adapter
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.gradients import with_derivative_of
from jaxllm.ops.straight_through import kernels_of, plain_backend, straight_through

Array = jax.Array


class Rows(NamedTuple):
    """On a device, axis 0 of every array is the row, or the prompt if there are `prompts`."""

    tokens: checks.Prompts
    prompts: checks.Prompts | None = None
    segment_ids: Any = None
    temperature: Any = None
    images: RowImages | None = None


class Inputs(NamedTuple):
    rows: Rows
    adapter: Adapter | None
    images: Images | None
    steers: list[hooks.Hook]
    probes: Probes | None


# (model, variables, layout, hidden states [tokens, hidden], rows) -> results [..., L, ...]
Head = Callable[[Decoder, Any, layout.Layout, Array, Rows], Array]


@dataclass(frozen=True)
class Pass:
    """All that is static."""

    caller: str
    head: Head
    layers: tuple[int, ...] | None
    remat: bool
    on_policy: bool = False
    cache_dtype: str | None = None  # set while the kernels compute the values

    def run(self, model: Decoder, params: Params, inputs: Inputs, reads: Any) -> Any:
        """The head's results, followed by the activations and the probes' values if asked for."""
        function = _forward if interceptors.active() else _compiled
        results, activations, seen = function(model, self, params, inputs)
        more = [activations] * (self.layers is not None) + [seen] * (reads is not None)
        return (results, *more) if more else results


def layers_of(model: Decoder, layers: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if layers is None else checks.layers(model, layers)


def check_segments(model: Decoder, value: Any, rows: checks.Prompts, on_policy: bool) -> Any:
    """Returns int32 ids that change where the given ones do."""
    if value is None:
        return None
    if model.config.marker is not None:
        raise ArgumentError("segment_ids cannot pack the sequences of an encoder-decoder")
    ids, width = checks.array("segment_ids", value, integers=True), rows.ids.shape[-1]
    if ids.shape != rows.ids.shape:
        raise ArgumentError(f"segment_ids has shape {ids.shape}; expected {rows.ids.shape}, as ids")
    if is_traced((ids, rows)):
        return ids
    columns, allowed = np.arange(width), layout.longest_packed(model, on_policy)
    is_real = columns < rows.lengths[..., None]
    starts = (ids != np.roll(ids, 1, axis=-1)) | (columns == 0)
    longest = (is_real * (columns + 1 - np.maximum.accumulate(starts * columns, axis=-1))).max()
    if longest > allowed:
        raise ArgumentError(
            f"segment_ids has a sequence of {longest:,} tokens; the most is {allowed:,}"
        )
    count, most = (starts & is_real).sum(axis=-1).max(), layout.most_packed(width)
    if on_policy and count > most:
        raise ArgumentError(
            f"segment_ids has {count} sequences in a row; with on_policy, a row of {width} "
            f"positions may hold {most}"
        )
    return starts.cumsum(axis=-1, dtype=np.int32)


def _forward(model: Decoder, how: Pass, params: Params, inputs: Inputs) -> Any:
    check_params(model, params, plain_for=how.caller)
    plain = functools.partial(whole.with_stable_gradient, functools.partial(_batch, how), model)
    if not how.on_policy:
        return plain(params, inputs)
    dtype = cache_dtype(model.kv_cache_dtype, weight_dtype(model, params))
    exact = model.clone(backend=straight_through(model.backend))
    kernels = functools.partial(_batch, replace(how, cache_dtype=dtype), exact)
    if _rounds_little(model, params, dtype) or interceptors.active():
        return kernels(params, inputs)
    return with_derivative_of(plain, kernels)(params, inputs)


_compiled = jax.jit(_forward, static_argnums=(0, 1))


def _rounds_little(model: Decoder, params: Params, cache: str) -> bool:
    """Whether the kernels' activations give the plain gradient, so that it needs no second pass."""
    activations = model.backend.activation_dtype(weight_dtype(model, params))
    is_coarse = any(jax.tree.leaves(map_weights(is_quantized, params)))
    return not is_coarse and jnp.dtype(cache).itemsize > 1 and jnp.dtype(activations) != "float16"


def _batch(how: Pass, model: Decoder, params: Params, inputs: Inputs) -> Any:
    rows = constrain(model.mesh, jax.tree.map(jnp.asarray, inputs.rows))
    shape = rows.tokens.ids.shape
    outer = (rows.prompts or rows.tokens).lengths.shape

    def flatten(tree: Any, *samples: int) -> Any:
        skipped = len(shape) - 1 if samples else len(outer)
        leading = int(np.prod(outer)), *samples
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[skipped:]), tree)

    samples = [int(np.prod(shape[len(outer) : -1]))] if rows.prompts else []
    flat = flatten(rows._replace(prompts=None), *samples)._replace(prompts=flatten(rows.prompts))
    if inputs.images is not None:
        encoded = _encode(how, model, params, inputs.images, int(np.prod(outer[1:])))
        flat = flat._replace(images=encoded)
    shared, on_device = (inputs.steers, inputs.probes), functools.partial(_rows, how)
    *results, seen = whole.on_each_device(on_device, model, params, inputs.adapter, shared, flat)
    shaped = [x.reshape((*shape, *x.shape[2 + len(samples) :])) for x in results]
    return *as_rows(model.mesh, shaped), seen


def _encode(how: Pass, model: Decoder, params: Params, images: Images, samples: int) -> RowImages:
    def plain(params: Params, images: Images) -> RowImages:
        own = model.clone(backend=plain_backend(model.backend))
        return encode_images(own, params, images, samples, has_gradient=True, remat=how.remat)

    def kernels(params: Params, images: Images) -> RowImages:
        own = model.clone(backend=kernels_of(model.backend))
        return encode_images(own, params, images, samples)

    encode = with_derivative_of(plain, kernels) if how.cache_dtype else plain
    encoded: RowImages = encode({"vision": params["vision"]}, images)
    return encoded


def _rows(how: Pass, model: Decoder, variables: Any, shared: Any, rows: Rows) -> Any:
    steers, given = shared
    probes = jax.tree.map(lambda x: x, given)  # a copy, which has seen nothing
    if rows.prompts:
        own = layout.after_prompts(
            model, rows.prompts, rows.tokens, how.cache_dtype, bool(how.layers)
        )
    else:
        own = layout.in_rows(model, rows.tokens, rows.segment_ids, how.cache_dtype)
    tap = hooks.Tap(steers, how.layers or (), own.positions)
    images = rows.images and rows.images.inputs(own.owners, own.positions)
    hidden = whole.hidden_states(
        model, variables, own, tap, how.remat, images=images, probes=probes
    )
    activations = jnp.zeros((*own.ids.shape, 0, model.config.hidden_size), jnp.float32)
    if how.layers:
        activations = whole.mask(own.own(tap.activations()), own.is_real, own.is_invalid)
    return how.head(model, variables, own, hidden, rows), activations, probes and probes.seen
