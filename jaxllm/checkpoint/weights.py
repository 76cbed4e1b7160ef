"""Reads safetensors shards into a parameter tree, one tensor at a time."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open

from jaxllm import host
from jaxllm.checkpoint.source import Source
from jaxllm.errors import JaxllmError, first_line
from jaxllm.files import read_json
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.forms import convert
from jaxllm.models.placement import Placement
from jaxllm.models.stored import Stored
from jaxllm.progress import progress
from jaxllm.quantized import QuantizedWeight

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
    offset: int  # of its bytes in the file

    def read(self) -> Any:
        with _open(self.file) as shard:
            return shard.get_tensor(self.name)

    def map(self) -> Any:
        """Like `read`, but the array changes if the file does."""
        return np.memmap(self.file, jnp.dtype(FLOATS[self.dtype]), "r", self.offset, self.shape)

    def read_part(self, dim: int, span: slice) -> Any:
        """A range of one axis. The file is mapped, since `pread` would read the whole tensor."""
        with _open(self.file, "mmap") as shard:
            return shard.get_slice(self.name)[(*[slice(None)] * dim, span)]


@dataclass(frozen=True)
class Parameter:
    """One tensor, a part of one, or a stack of several."""

    shape: tuple[int, ...]
    stored: Stored
    tensors: list[Tensor]


Parameters = dict[tuple[str, ...], Parameter]
Loaders = Mapping[tuple[str, ...], Callable[[], Any]]


def find_parameters(source: Source, model: Decoder) -> Parameters:
    """The stored tensors for each parameter path. All are checked before any is read."""
    tensors = {t.name: t for shard in _fetch_shards(source) for t in _read_header(shard)}
    parameters = match_parameters(source.name, tensors, model)
    for tensor in (tensor for parameter in parameters.values() for tensor in parameter.tensors):
        if tensor.dtype not in FLOATS:
            raise JaxllmError(
                f"tensor {tensor.name} has type {tensor.dtype}; supported: {', '.join(FLOATS)}"
            )
    return parameters


def match_parameters(checkpoint: str, tensors: Mapping[str, Tensor], model: Decoder) -> Parameters:
    """Among tensors that have Hugging Face's names."""

    def find(name: str, stored: Stored, shape: tuple[int, ...]) -> Tensor:
        names = [p + n for n in (name, *stored.fallbacks) for p in (*model.PREFIXES, "")]
        tensor = next(filter(None, map(tensors.get, names)), None)
        if tensor is None:
            raise JaxllmError(f"{checkpoint} has no tensor {name}, which its config.json calls for")
        if tensor.shape != shape:
            raise JaxllmError(
                f"tensor {tensor.name} has shape {tensor.shape}; config.json gives {shape}"
            )
        return tensor

    parameters = {}
    for path, leaf in traverse_util.flatten_dict(model.param_shapes()).items():
        stored = model.stored(path)
        found = [find(name, stored, stored.shape(leaf.shape)) for name in stored.names(leaf.shape)]
        parameters[path] = Parameter(leaf.shape, stored, found)
    return parameters


def stored_dtype(parameters: Parameters) -> str:
    """The type of the largest tensor."""
    return FLOATS[min(parameters.values(), key=_largest_first).tensors[0].dtype]


def load_params(
    parameters: Parameters,
    forms: Params,
    prepare: Callable[[Any], Any],
    placement: Placement | None = None,
) -> Params:
    """Each is converted and prepared before the next is read, so the model is never held twice.

    With a `placement`, `prepare` gets Pieces.
    """
    return _gather(_loaders(parameters, forms, prepare, placement, mapped=False))


@contextlib.contextmanager
def loading_params(
    parameters: Parameters, forms: Params, prepare: Callable[[Any], Any]
) -> Iterator[Callable[[], Params]]:
    """Loads them on another thread while the block runs, and gives a function that waits for them.

    `prepare` gets matrices that lie in the files, and must copy them.
    """
    device, pool = jax.config.values["jax_default_device"], ThreadPoolExecutor(1)

    def run(load: Callable[[], Any]) -> Any:
        with jax.default_device(device):  # each thread has its own
            return load()

    try:
        loaders = _loaders(parameters, forms, prepare, None, mapped=True)
        jobs = {path: pool.submit(run, load).result for path, load in loaders.items()}
        yield functools.partial(_gather, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _gather(loaders: Loaders) -> Params:
    params = {path: loaders[path]() for path in progress(list(loaders), "Loading weights")}
    host.trim_heap()
    return dict(traverse_util.unflatten_dict(params))


def _loaders(
    parameters: Parameters,
    forms: Params,
    prepare: Callable[[Any], Any],
    placement: Placement | None,
    mapped: bool,
) -> Loaders:
    @functools.lru_cache(1)  # the parts of a tensor follow one another
    def read(tensor: Tensor) -> Any:
        return tensor.map() if mapped and len(tensor.shape) > 1 else tensor.read()

    def read_whole(own: Parameter, form: Any) -> Any:
        arrays = [read(tensor) for tensor in own.tensors]
        if not own.stored.parts:
            read.cache_clear()
        return _assemble(own.stored, arrays, form)

    def read_part(own: Parameter, dim: int, span: slice, form: Any) -> Any:
        if form.shape == own.shape:
            return read_whole(own, form)
        dim, span, stored = own.stored.narrow(own.shape, dim, span)
        return _assemble(stored, [tensor.read_part(dim, span) for tensor in own.tensors], form)

    def load(path: tuple[str, ...], form: Any) -> Any:
        own = parameters[path]
        if placement:
            array = placement.load(path, form, functools.partial(read_part, own))
        else:
            array = read_whole(own, form)
        return jax.block_until_ready(prepare(array))

    flat_forms = traverse_util.flatten_dict(forms)
    # The largest go first, while there is room for their temporary copies.
    order = sorted(parameters, key=lambda path: _largest_first(parameters[path]))
    return {path: functools.partial(load, path, flat_forms[path]) for path in order}


def _assemble(stored: Stored, arrays: list[Any], form: Any) -> Any:
    """Empties `arrays`, so that they are freed as soon as they have been copied."""
    if isinstance(arrays[0], QuantizedWeight):
        return convert(arrays.pop(), form)
    views = list(map(stored.view, arrays))
    array = np.stack(views) if len(views) > 1 else np.ascontiguousarray(views[0])
    del views, arrays[:]
    return convert(array.reshape(form.shape), form)


def _fetch_shards(source: Source) -> list[Path]:
    """Only the files that the index names: repositories often hold the weights twice."""
    if source.fetch(SINGLE):
        return [source.folder / SINGLE]
    if not source.fetch(INDEX):
        raise JaxllmError(
            f"{source.name} has neither {SINGLE} nor {INDEX} (or they are not cached, if offline); "
            "jaxllm never unpickles .bin or .pt files; if you trust them, convert them with "
            "transformers: AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER), "
            "or for T5 with AutoModelForSeq2SeqLM"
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
    """The library checks it, but does not tell the offsets."""
    with _open(file), file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        return [
            Tensor(file, name, tuple(t["shape"]), t["dtype"], stream.tell() + t["data_offsets"][0])
            for name, t in header.items()
        ]


def _open(file: Path, backend: str = "pread") -> Any:
    try:
        return safe_open(file, framework="numpy", backend=backend)
    except (SafetensorError, OSError) as error:
        raise JaxllmError(
            f"{file} is truncated or damaged ({first_line(error)}); delete {file.resolve()} and "
            "download it again"
        ) from None


def _largest_first(parameter: Parameter) -> tuple[int, str]:
    first = parameter.tensors[0]
    return -len(parameter.tensors) * math.prod(first.shape), first.name
