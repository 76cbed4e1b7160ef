"""`score`: the logprobs of given tokens, with gradients.

It runs the same layers as `generate`, on the `xla` backend's operations and with attention that
needs no cache, since neither kernels nor paged loops have a gradient.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxllm.functional import checks, hooks
from jaxllm.functional.params import check_params
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.step import State
from jaxllm.ops.backend import Scoring
from jaxllm.ops.xla import XlaBackend
from jaxllm.ops.xla_cache import adjust_scores, matmul

Array = jax.Array
LOGIT_ROWS = 128  # positions whose logits exist at one time, in the backward pass too
QUERY_ROWS = 256  # likewise for attention's scores


def score(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    remat: bool = False,
    steer: hooks.Steer | None = None,
    layers: Sequence[int] | None = None,
) -> Any:
    """log p(token | the earlier ones), float32 [B, L]; zero at position 0 and on padding.

    With `remat`, the backward pass recomputes each layer rather than keeping its activations.
    `steer(layer, residual, position)` changes one token's residual stream after a layer. With
    `layers`, the result is a pair, whose second is the stream after each: [B, L, layers, hidden].
    """
    checks.model(model)
    tokens, counts = checks.prompts(model, ids, lengths)
    chosen = checks.layers(model, () if layers is None else layers)
    steering = hooks.as_argument("steer", steer)
    results = _score(model, bool(remat), chosen, params, tokens, counts, steering)
    return results[0] if layers is None else results


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _score(
    model: Decoder,
    remat: bool,
    layers: tuple[int, ...],
    params: Params,
    ids: Array,
    lengths: Array,
    steer: Any,
) -> tuple[Array, Array]:
    check_params(model, params, plain_for="score")
    model = model.clone(backend=XlaBackend(model.backend.platform))
    apply: Any = functools.partial(model.apply, {"params": params})
    width = ids.shape[-1]
    real = jnp.arange(width) < lengths[..., None]
    tokens, positions = jnp.where(real, ids, 0).ravel(), jnp.arange(ids.size, dtype="int32") % width

    tap = hooks.Tap(hooks.lift_steer(model, steer), layers, positions)
    states = [None] * model.config.num_hidden_layers
    live, attend = jnp.int32(ids.size), DenseAttention(width)
    hidden, _ = apply(tokens, positions, live, attend, states, tap, remat, method="run")

    def logprobs(hidden: Array, tokens: Array) -> Array:
        logits = apply(hidden, method="logits")
        chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
        return chosen - jax.nn.logsumexp(logits, axis=1)

    scores = _in_chunks(logprobs, LOGIT_ROWS, jnp.roll(hidden, 1, axis=0), tokens).reshape(
        ids.shape
    )
    activations = tap.activations().reshape(*ids.shape, len(layers), hidden.shape[1])
    scores = jnp.where(real & (jnp.arange(width) > 0), scores, 0)
    return scores, jnp.where(real[..., None, None], activations, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseAttention:
    """Causal attention within rows of `width` tokens. Padding comes last, so no token sees it."""

    width: int = field(metadata={"static": True})

    def __call__(
        self, queries: Array, keys: Array, values: Array, state: State, scoring: Scoring
    ) -> tuple[Array, State]:
        _, kv_heads, head_dim = keys.shape
        k, v = (x.reshape(-1, self.width, kv_heads, head_dim) for x in (keys, values))
        q = queries.reshape(len(k), self.width, kv_heads, -1, head_dim).swapaxes(0, 1)

        def attend(q: Array, positions: Array) -> Array:
            distances = (positions[:, None] - jnp.arange(self.width))[None]
            scores = matmul("tghqd,gshd->ghtqs", q, k) * scoring.scale
            weights = jax.nn.softmax(adjust_scores(scores, distances, scoring)[0])
            return matmul("ghtqs,gshd->tghqd", weights.astype(v.dtype), v).astype(q.dtype)

        mixed = _in_chunks(attend, QUERY_ROWS, q, jnp.arange(self.width))
        return mixed.swapaxes(0, 1).reshape(queries.shape), state


def _in_chunks(function: Callable[..., Array], most: int, *arrays: Array) -> Array:
    """Applies a function to at most `most` rows at a time, and keeps none of its temporaries."""
    rows = len(arrays[0])
    count = -(-rows // most)
    if count == 1:
        return function(*arrays)
    size = -(-rows // count)
    padded = (jnp.pad(x, [(0, count * size - rows)] + [(0, 0)] * (x.ndim - 1)) for x in arrays)
    chunks = [x.reshape(count, size, *x.shape[1:]) for x in padded]
    results: Array = lax.map(lambda chunk: jax.checkpoint(function)(*chunk), chunks)
    return results.reshape(count * size, *results.shape[2:])[:rows]
