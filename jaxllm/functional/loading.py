"""`load`: from a hub id, a folder or a GGUF file to a model, its parameters and its tokenizer."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxllm.checkpoint import weights
from jaxllm.checkpoint.opening import Checkpoint, with_backend
from jaxllm.checkpoint.tokenizer import ArrayTokenizer
from jaxllm.distributed.placement import as_plain
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.weight_specs import Quantization

CACHE_DTYPES = "auto", "float32", "fp8_e5m2", "fp8_e4m3", "int8"


def load(
    name: str | os.PathLike[str],
    *,
    dtype: str = "auto",
    backend: str = "auto",
    batch_invariant: bool = False,
    quantization: Quantization | None = None,
    kv_cache_dtype: str = "auto",
    mesh: Mesh | None = None,
    enable_expert_parallel: bool = False,
    language_model_only: bool = False,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    revision: str | None = None,
    hf_token_path: str | os.PathLike[str] | None = None,
) -> tuple[Decoder, Params, ArrayTokenizer]:
    """Returns a model, its parameters as a nested dict of plain arrays, and its tokenizer.

    With `quantization`, or from a quantized checkpoint, the large matrices are QuantizedWeights.

    With a `mesh`, the weights are sharded over its axis "model", and `generate` and `score` divide
    their rows over its axis "data".

    The model is a Flax module that holds no arrays. It is hashable, so it can be a static argument.
    The options are those of `jaxllm serve`.
    """
    dtype = checks.dtype(dtype)
    token_path = Path(hf_token_path).expanduser() if hf_token_path else None
    images = None if language_model_only else mm_processor_kwargs or {}
    checkpoint = Checkpoint.open(os.fspath(name), dtype, revision, token_path, images=images)
    model = checkpoint.model.clone(expert_parallel=enable_expert_parallel)
    model = on_devices(model, kv_cache_dtype, mesh, backend, dtype == "auto", batch_invariant)
    specs = checkpoint.weight_specs(model, quantization)
    placement, device = model.placement(specs, plain=True) if mesh else None, home_device(model)

    def place(group: list[Any]) -> list[Any]:
        return [as_plain(weight) if mesh else jax.device_put(weight, device) for weight in group]

    parameters, groups = checkpoint.parameters(), model.weight_groups()
    params = weights.load_params(parameters, specs, groups, place, placement)
    return model, params, checkpoint.tokenizer


def on_devices(
    model: Decoder,
    kv_cache_dtype: str,
    mesh: Mesh | None,
    backend: str,
    any_dtype: bool,
    batch_invariant: bool,
) -> Decoder:
    """Returns the model with its type of cache, its mesh and its backend."""
    if kv_cache_dtype not in CACHE_DTYPES:
        choices = ", ".join(CACHE_DTYPES)
        raise ArgumentError(f"kv_cache_dtype is {kv_cache_dtype!r}; it must be one of {choices}")
    model = model.clone(kv_cache_dtype=kv_cache_dtype).with_mesh(checks.mesh(mesh))
    model = with_backend(model, backend, any_dtype, batch_invariant=batch_invariant)
    if mesh:
        model.backend.check_mesh(mesh)
    return model


def home_device(model: Decoder) -> Any:
    """Parameters are tied to a device only where computations would not go there by themselves."""
    platform = model.backend.platform
    return None if platform == jax.default_backend() else jax.local_devices(backend=platform)[0]
