"""LoRA adapters as pytrees: read from PEFT's files, or new and ready to train."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxllm.checkpoint.peft.adapter_file import AdapterFile
from jaxllm.checkpoint.peft.config import ALL_LINEAR, AdapterConfig, Names
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks
from jaxllm.models.adapters import Adapter, Lora, find_targets
from jaxllm.models.decoder import Decoder, check_model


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
