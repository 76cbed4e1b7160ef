"""Reads safetensors shards into a parameter tree, one tensor at a time."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jaxllm.checkpoint.source import Source
from jaxllm.errors import JaxllmError, first_line
from jaxllm.files import read_json
from jaxllm.models.decoder import Params
from jaxllm.progress import progress

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Tensor:
    """A tensor as a shard's header describes it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def find_tensors(source: Source, shapes: Params) -> dict[tuple[str, ...], Tensor]:
    """The stored tensor for each parameter path. All are checked before any is read."""
    stored = {
        tensor.name.removeprefix("model."): tensor
        for shard in _fetch_shards(source)
        for tensor in _read_header(shard)
    }
    tensors = {}
    for path, expected in traverse_util.flatten_dict(shapes).items():
        name = tensor_name(path)
        tensor = stored.get(name)
        if tensor is None:
            raise JaxllmError(
                f"{source.name} has no tensor {name}, which its config.json calls for"
            )
        if tensor.shape != expected.shape:
            raise JaxllmError(
                f"tensor {tensor.name} has shape {tensor.shape}; config.json gives {expected.shape}"
            )
        if tensor.dtype not in FLOATS:
            raise JaxllmError(
                f"tensor {tensor.name} has type {tensor.dtype}; supported: {', '.join(FLOATS)}"
            )
        tensors[path] = tensor
    return tensors


def tensor_name(path: tuple[str, ...]) -> str:
    """Without any "model." before it. layers_0 is stored as layers.0."""
    return re.sub(r"_(\d+)\.", r".\1.", ".".join(path))


def stored_dtype(tensors: dict[tuple[str, ...], Tensor]) -> str:
    """The type of the largest tensor."""
    return FLOATS[max(tensors.values(), key=_size).dtype]


def load_params(
    tensors: dict[tuple[str, ...], Tensor], dtype: DTypeLike, prepare: Callable[[Any], Any]
) -> Params:
    """Each tensor is prepared before the next is read, so the model is never in memory twice."""
    params = {}
    # The largest go first, while there is room for their temporary copies.
    for path in progress(sorted(tensors, key=lambda p: -_size(tensors[p])), "Loading weights"):
        with _open(tensors[path].file) as shard:
            array = shard.get_tensor(tensors[path].name).astype(jnp.dtype(dtype), copy=False)
        params[path] = jax.block_until_ready(prepare(array))
        del array
    return dict(traverse_util.unflatten_dict(params))


def _fetch_shards(source: Source) -> list[Path]:
    """Only the files that the index names: repositories often hold the weights twice."""
    if source.fetch(SINGLE):
        return [source.folder / SINGLE]
    if not source.fetch(INDEX):
        raise JaxllmError(
            f"{source.name} has neither {SINGLE} nor {INDEX} (or they are not cached, if offline); "
            "convert other formats with transformers' save_pretrained"
        )
    files = read_json(source.folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise JaxllmError(f"{source.folder / INDEX} has no weight_map of tensor names to files")
    shards = sorted(set(files.values()))
    for shard in shards:
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise JaxllmError(f"{INDEX} names the shard {shard!r}, outside the checkpoint")
        if not source.fetch(shard):
            raise JaxllmError(f"{source.name} is missing the shard {shard}, which {INDEX} names")
    return [source.folder / shard for shard in shards]


def _read_header(file: Path) -> list[Tensor]:
    with _open(file) as shard:
        slices = {name: shard.get_slice(name) for name in shard.offset_keys()}
        return [Tensor(file, n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise JaxllmError(
            f"{file} is truncated or damaged ({first_line(error)}); delete {file.resolve()} and "
            "download it again"
        ) from None


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape)
