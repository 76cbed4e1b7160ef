"""Lays a caller's sequences out as the flat tokens of one forward pass.

They come as one sequence in each row, as several packed into a row, or as samples of prompts.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.functional.checks import Prompts
from jaxllm.layers.context import Context
from jaxllm.layers.contexts.dense import Dense, Packing, encoder_lengths
from jaxllm.layers.contexts.forked import Forked
from jaxllm.layers.contexts.on_policy import OnPolicy, Runs
from jaxllm.models.decoder import BLOCK_SIZE, Decoder
from jaxllm.ops.straight_through import kernels_of, plain_backend

Array = jax.Array


class Layout(NamedTuple):
    """The caller gets results for the last tokens, which are [..., L] as its ids are."""

    tokens: Array  # [tokens]
    positions: Array  # [tokens]
    owners: Array  # [tokens] the row of images that each one reads
    context: Context
    # The rest are [..., L].
    ids: Array  # with zeros for padding, and in invalid rows
    predictors: Array  # the token whose hidden state predicts this one
    is_real: Array  # whether it is not padding
    is_predicted: Array
    is_invalid: Array

    def own(self, x: Array) -> Array:
        """The caller's part of x [tokens, ...]."""
        return x[len(x) - self.is_real.size :].reshape(*self.is_real.shape, *x.shape[1:])


def most_packed(width: int) -> int:
    """How many sequences an on-policy row may hold. The kernels need tables for that many."""
    return min(width, max(width // 8, 16))


def short_length(model: Decoder) -> float:
    """The length up to which RoPE does not depend on a sequence's length."""
    return min(filter(None, (rope.short_length for rope in model.config.ropes)), default=math.inf)


def longest_packed(model: Decoder, on_policy: bool) -> int:
    """How many tokens each sequence of a packed row may have."""
    return int(min(model.config.context_length, short_length(model) if on_policy else math.inf))


def in_rows(
    model: Decoder, rows: Prompts, segment_ids: Array | None = None, cache_dtype: str | None = None
) -> Layout:
    """`rows` are [rows, L]. With a `cache_dtype`, the context is on-policy."""
    (count, width), lengths = rows.ids.shape, rows.lengths
    index = jnp.arange(count * width, dtype=jnp.int32).reshape(count, width)
    is_real, valid = index % width < lengths[:, None], rows.valid
    packing = None if segment_ids is None else _packing(segment_ids, is_real)
    positions = jnp.where(is_real, packing.positions if packing else index % width, 0)
    own = Runs(index[:, 0], lengths)
    if packing:
        is_first, most = is_real & (positions == 0), most_packed(width)
        valid &= positions.max(axis=1) < longest_packed(model, cache_dtype is not None)
        valid &= (is_first.sum(axis=1) <= most) | (cache_dtype is None)
        columns = jnp.argsort(~is_first, axis=1)[:, :most]
        each = index, jnp.where(is_first, packing.lengths, 0)
        own = Runs(*(jnp.take_along_axis(x, columns, axis=1).ravel() for x in each))

    context: Context = Dense(plain_backend(model.backend), width, lengths, packing=packing)
    if cache_dtype:
        nothing = Runs(*jnp.zeros((2, len(own.counts)), jnp.int32))
        context = _on_policy(model, cache_dtype, context, nothing, own, index.size, width)
    first = encoder_lengths(rows.ids, lengths, model.config.marker)[:, None]
    ids = jnp.where(is_real & valid[:, None], rows.ids, 0)
    return Layout(
        tokens=ids.ravel(),
        positions=jnp.where(valid[:, None], positions, 0).ravel(),
        owners=index.ravel() // width,
        context=context,
        ids=ids,
        predictors=jnp.maximum(index - 1, 0),
        is_real=is_real,
        is_predicted=is_real & (positions > first),
        is_invalid=~valid[:, None],
    )


def after_prompts(
    model: Decoder, prompts: Prompts, samples: Prompts, cache_dtype: str | None, reads_all: bool
) -> Layout:
    """`prompts` are [prompts, P], and `samples` are [prompts, n, L].

    The last of the L positions predicts nothing, so it is computed only if the caller `reads_all`.
    """
    (count, prompt_width), (_, n, given_width) = prompts.ids.shape, samples.ids.shape
    width = given_width if reads_all else max(given_width - 1, 1)
    starts, columns = prompts.lengths[:, None, None], jnp.arange(given_width, dtype=jnp.int32)
    places = jnp.arange(prompt_width, dtype=jnp.int32)
    valid = (samples.valid & (prompts.valid & (prompts.lengths > 0))[:, None])[..., None]
    in_prompt = (places < prompts.lengths[:, None]) & prompts.valid[:, None]
    is_real, lengths = columns < samples.lengths[..., None], jnp.minimum(samples.lengths, width)
    ids = (is_real & valid) * samples.ids
    # Where each prompt and each sample starts among the tokens.
    firsts = prompt_width * jnp.arange(count, dtype=jnp.int32)
    seconds = prompts.ids.size + width * jnp.arange(count * n, dtype=jnp.int32).reshape(count, n, 1)

    plain, widths = plain_backend(model.backend), (prompt_width, width)
    context: Context = Forked.of(plain, widths, prompts.lengths, lengths)
    if cache_dtype:  # each prompt is a sequence too
        shared = Runs(*(jnp.append(0 * x, x.repeat(n)) for x in (firsts, prompts.lengths)))
        own = Runs(jnp.append(firsts, seconds), jnp.append(prompts.lengths, lengths))
        tokens = prompts.ids.size + count * n * sum(widths)
        context = _on_policy(model, cache_dtype, context, shared, own, tokens, sum(widths))
    last_of_prompt = (firsts[:, None, None] + starts - 1).clip(0)
    return Layout(
        tokens=jnp.append(in_prompt * prompts.ids, ids[..., :width]),
        positions=jnp.append(in_prompt * places, (is_real * (starts + columns))[..., :width]),
        owners=jnp.hstack([jnp.arange(count).repeat(each) for each in (prompt_width, n * width)]),
        context=context,
        ids=ids,
        predictors=jnp.where(columns > 0, seconds + columns - 1, last_of_prompt),
        is_real=is_real,
        is_predicted=is_real,
        is_invalid=~valid,
    )


def _packing(segment_ids: Array, is_real: Array) -> Packing:
    """Each run of equal ids is a sequence, and so is each token of padding."""
    columns = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
    starts = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | ~is_real | (columns == 0)
    firsts = lax.cummax(jnp.where(starts, columns, 0), axis=1)
    ends = jnp.where(jnp.roll(starts, -1, axis=1), columns + 1, len(columns))
    return Packing(columns - firsts, lax.cummin(ends, axis=1, reverse=True) - firsts)


def _on_policy(
    model: Decoder, dtype: str, plain: Context, shared: Runs, own: Runs, tokens: int, longest: int
) -> OnPolicy:
    sizes = {"block_size": BLOCK_SIZE, "most_tokens": tokens, "longest": longest}
    return OnPolicy.over(kernels_of(model.backend), dtype, plain, shared, own, **sizes)
