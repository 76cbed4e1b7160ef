"""`embed`: the embeddings or the class logits of texts, with gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxllm.checkpoint.preparing import check_params
from jaxllm.distributed.mesh import as_rows, constrain
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks
from jaxllm.functional.sequences import layout, whole
from jaxllm.layers.pooler import PooledRows
from jaxllm.models import interceptors
from jaxllm.models.adapters import Adapter, check_adapter
from jaxllm.models.decoder import Decoder, Params, check_model

Array = jax.Array


def embed(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    first_lengths: ArrayLike | None = None,
    adapter: Adapter | None = None,
    remat: bool = False,
) -> Array:
    """The embeddings of right-padded texts `ids` [B, L], or a classifier's logits: float32 [B, D].

    `first_lengths` [B] counts the tokens of each row's first part. For a cross-encoder, that is the
    query, as `tokenizer.batch_pairs` gives it. For an embedding model it is the prompt, which is
    left out of the pooling if the checkpoint says so.

    It has a gradient in plain `params` and in a LoRA `adapter`. `remat` and invalid rows are as in
    `score`.
    """
    check_model(model)
    if model.config.pooling is None:
        raise ArgumentError(
            "embed needs an embedding model or a classifier, and this is a model that generates "
            "text; score(..., layers=) gives its hidden states"
        )
    if adapter is not None:
        adapter = check_adapter(model, adapter)
    prompts = checks.prompts(model, ids, lengths)
    firsts = None if first_lengths is None else checks.array("first_lengths", first_lengths, True)
    if firsts is not None and firsts.shape != prompts.lengths.shape:
        shape = prompts.lengths.shape
        raise ArgumentError(f"first_lengths has shape {firsts.shape}; expected {shape}")
    run = _embed if interceptors.active() else _compiled
    result: Array = run(model, bool(remat), params, (adapter, prompts, firsts))
    return result


def _embed(model: Decoder, remat: bool, params: Params, inputs: Any) -> Array:
    check_params(model, params, plain_for="embed")
    return whole.with_stable_gradient(functools.partial(_embed_batch, remat), model, params, inputs)


_compiled = jax.jit(_embed, static_argnums=(0, 1))


def _embed_batch(remat: bool, model: Decoder, params: Params, inputs: Any) -> Array:
    adapter, *given = inputs
    given = constrain(model.mesh, jax.tree.map(jnp.asarray, given))
    shape = given[0].lengths.shape
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), given)
    embed_rows = functools.partial(_embed_rows, remat)
    vectors = whole.on_each_device(embed_rows, model, params, adapter, None, rows)
    return as_rows(model.mesh, vectors.reshape(*shape, -1))


def _embed_rows(remat: bool, model: Decoder, variables: Any, shared: None, given: Any) -> Array:
    (rows, firsts), pooling = given, model.config.pooling
    assert pooling
    (count, width), types, skipped = rows.ids.shape, None, jnp.zeros_like(rows.lengths)
    if firsts is not None and pooling.labels:
        types = (jnp.arange(width) >= firsts[:, None]).astype(jnp.int32).ravel()
    elif firsts is not None and not pooling.include_prompt:
        skipped = firsts.clip(0)
    hidden = whole.hidden_states(
        model, variables, layout.in_rows(model, rows), None, remat, token_types=types
    )
    pooled = PooledRows(jnp.arange(count) * width + rows.lengths, rows.lengths, skipped)
    vectors: Any = model.apply(variables, hidden, pooled, jnp.int32(count), method="pool")
    return whole.mask(vectors, (rows.lengths > 0)[:, None], ~rows.valid[:, None])
