"""The head of `score`: from hidden states to the logprobs of given tokens, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxllm import sampling
from jaxllm.functional.sequences import whole
from jaxllm.functional.sequences.forward import Rows
from jaxllm.functional.sequences.layout import Layout
from jaxllm.layers.contexts.dense import chunk_size, in_chunks
from jaxllm.models import interceptors
from jaxllm.models.decoder import Decoder
from jaxllm.ops.backend import Backend
from jaxllm.ops.gradients import moving_jvp, with_derivative_of
from jaxllm.ops.straight_through import as_multiplied, kernels_of, plain_backend

Array = jax.Array


def of_tokens(model: Decoder, variables: Any, own: Layout, hidden: Array, rows: Rows) -> Array:
    head: Any = whole.head_of(model, variables)
    inputs = [hidden[own.predictors.ravel()], own.ids.ravel()]
    if rows.temperature is not None:
        inputs.append(rows.temperature.repeat(own.is_real.shape[-1]))
    function, kernels = functools.partial(_plain, model), kernels_of(model.backend)
    if kernels is not model.backend:
        weights = jax.lax.stop_gradient(head["params"][model.head_name])
        prepared = {name: kernels.prepare_group([weights[name]])[0] for name in weights}
        head = as_multiplied(kernels, head), head | {"params": {model.head_name: prepared}}
        function = functools.partial(_sampled, model)
    scores = _in_chunks(model.backend, function, head, *inputs)
    return whole.mask(scores.reshape(own.is_real.shape), own.is_predicted, own.is_invalid)


def _plain(model: Decoder, head: Any, hidden: Array, tokens: Array, *temperature: Array) -> Array:
    return _logprobs(_logits(model, head, hidden, *temperature), tokens)


def _sampled(
    model: Decoder, heads: Any, hidden: Array, tokens: Array, *temperature: Array
) -> Array:
    """By the sampler's own arithmetic. `heads` has a plain and a prepared one."""
    plain, kernels = (
        model.clone(backend=own(model.backend)) for own in (plain_backend, kernels_of)
    )

    def reported(logits: Array, tokens: Array) -> Array:
        return sampling.log_softmax(kernels.backend, logits, jnp.int32(len(tokens)), tokens)

    logits = with_derivative_of(
        lambda heads, *inputs: _logits(plain, heads[0], *inputs),
        lambda heads, *inputs: _logits(kernels, heads[1], *inputs),
    )(heads, hidden, *temperature)
    scores: Array = with_derivative_of(_logprobs, reported)(logits, tokens)
    return scores


def _logits(model: Decoder, head: Any, hidden: Array, temperature: Array | None = None) -> Array:
    logits: Any = model.apply(head, hidden, method="logits")
    if temperature is None:
        return jnp.asarray(logits)
    return sampling.tempered(model.backend, logits, temperature, jnp.int32(len(hidden)))


def _logprobs(logits: Array, tokens: Array) -> Array:
    return sampling.pick(logits, tokens) - jax.nn.logsumexp(logits, axis=1)


def _in_chunks(backend: Backend, function: Callable[..., Array], *arguments: Any) -> Array:
    """`in_chunks` for function(head, hidden, ...), which gives one number for each row.

    If only the hidden states have a gradient, as with most adapters, each row's is found while its
    logits exist. So the backward pass need not compute them again.
    """
    chunked = functools.partial(in_chunks, backend, function, whole.LOGIT_ROWS)
    if interceptors.active():  # a custom derivative cannot see what an interceptor closes over
        return chunked(*arguments)

    def jvp(primals: Any, tangents: Any) -> Any:
        (head, *inputs), moving = primals, jax.tree.leaves([tangents[0], tangents[2:]])
        if not all(isinstance(x, SymbolicZero) for x in moving):
            return moving_jvp(chunked, primals, tangents)

        def with_slopes(chunk: list[Array]) -> Array:
            values, back = jax.vjp(lambda hidden: function(head, hidden, *chunk[1:]), chunk[0])
            return jnp.column_stack([values, *back(jnp.ones_like(values))])

        both = backend.map_chunks(with_slopes, inputs, chunk_size(len(inputs[0]), whole.LOGIT_ROWS))
        return both[:, 0], (both[:, 1:] * tangents[1]).sum(axis=1)

    result = jax.custom_jvp(lambda *own: chunked(*own))
    result.defjvp(interceptors.pinned(jvp), symbolic_zeros=True)
    return result(*arguments)
