"""LoRA adapters as pytrees: read from PEFT's files, new and ready to train, or merged."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxllm.checkpoint.peft.adapter_file import AdapterFile
from jaxllm.checkpoint.peft.config import ALL_LINEAR, AdapterConfig, Names
from jaxllm.checkpoint.preparing import check_params, map_weights
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks
from jaxllm.models.adapters import Adapter, Lora, check_adapter, find_targets
from jaxllm.models.decoder import Decoder, Params, check_model
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.ops.xla.attention import matmul
from jaxllm.ops.xla.quantized import dequantize


def load_adapter(
    model: Decoder,
    name: str | os.PathLike[str],
    *,
    hf_token_path: str | os.PathLike[str] | None = None,
) -> Adapter:
    """Loads a PEFT LoRA adapter from a folder or a hub id.

    The result is a dict with a float32 Lora for each module.
    """
    check_model(model)
    token_path = Path(hf_token_path).expanduser() if hf_token_path else None
    adapter: Adapter = jax.device_put(AdapterFile.open(os.fspath(name), model, token_path).read())
    return adapter


def new_adapter(
    model: Decoder,
    key: jax.Array,
    *,
    rank: int = 8,
    alpha: float | None = None,
    target_modules: str | Sequence[str] = ALL_LINEAR,
) -> Adapter:
    """Makes an adapter that changes nothing yet, initialised as PEFT initialises its own.

    It scales by alpha / rank, and `alpha` is the rank unless given. `target_modules` is as in PEFT:
    the last parts of the checkpoint's names for modules, a regular expression for whole names, or
    "all-linear".
    """
    check_model(model)
    rank, key = checks.count("rank", rank), checks.key(key)
    if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise ArgumentError(f"alpha is {alpha!r}; it must be a finite number")
    names = target_modules if isinstance(target_modules, str) else tuple(target_modules)
    targets = find_targets(model)
    each: list[Names] = [names] if isinstance(names, str) or not names else [(n,) for n in names]
    for one in each:
        if not any(AdapterConfig(target_modules=one).selects(n, True) for n in targets):
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in targets))
            raise ArgumentError(
                f"target_modules has {one!r}, which matches no module that takes an adapter; give "
                f"a list of some of {endings}"
            )

    adapter, config = {}, AdapterConfig(target_modules=names)
    for (name, target), own in zip(
        targets.items(), jax.random.split(key, len(targets)), strict=True
    ):
        if not config.selects(name, target.is_inner):
            continue
        shapes = (rank, target.in_features), (target.out_features, rank)
        if target.is_embedding:
            a, b = jnp.zeros(shapes[0], jnp.float32), jax.random.normal(own, shapes[1], jnp.float32)
        else:
            bound = target.in_features**-0.5
            a = jax.random.uniform(own, shapes[0], jnp.float32, -bound, bound)
            b = jnp.zeros(shapes[1], jnp.float32)
        adapter[name] = Lora(a, b, 1.0 if alpha is None else alpha / rank)
    return adapter


def merge(model: Decoder, params: Params, adapter: Adapter) -> Params:
    """Returns parameters that compute without the adapter what `params` compute with it.

    A quantized weight that the adapter changes becomes a plain one, in the model's type, since
    quantizing it again would round most of the change away.
    """
    check_params(model, params, plain_for="merge")
    adapter, targets = check_adapter(model, adapter), find_targets(model)
    merged = traverse_util.flatten_dict(map_weights(lambda weight: weight, params))
    for name, lora in adapter.items():
        target = targets[name]
        if model.config.tie_word_embeddings and not target.is_inner and not model.config.pooling:
            raise ArgumentError(
                f"adapter changes {name}, and this model's head and embeddings are one matrix, "
                "which cannot hold that change for only one of them"
            )
        for module, mapping in target.parts.items():
            path = *module, "weight"
            merged[path] = _merged(merged[path], lora, mapping, target.is_embedding)
    return dict(traverse_util.unflatten_dict(merged))


def _merged(weight: Any, lora: Lora, mapping: TensorMapping, is_embedding: bool) -> jax.Array:
    a, b = (jnp.asarray(x, jnp.float32) for x in (lora.a, lora.b))
    change: Any = lora.scale * matmul("or,ri->oi", b, a)
    # The change has the rows of the checkpoint's tensor, of which this weight may be a part.
    own = change.T if is_embedding else replace(mapping, transposed=False).view(change)
    total = jnp.asarray(dequantize(weight, jnp.float32), jnp.float32) + own.reshape(weight.shape)
    return total.astype(weight.dtype)
