"""Matches a checkpoint's tensors to a model's parameters, and reads them one at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jaxllm import host
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.tensors import FLOATS, Tensor, Zeros, read_tensors
from jaxllm.distributed.placement import Placement
from jaxllm.errors import JaxllmError, brief
from jaxllm.models.decoder import Decoder, ParamPath, Params
from jaxllm.models.tensor_mapping import EXPERT, TensorMapping
from jaxllm.models.weight_specs import convert
from jaxllm.progress import progress
from jaxllm.quantized import QuantizedWeight

HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens", "weight")


@dataclass(frozen=True)
class Parameter:
    """Where a parameter's values are: in one tensor, in a part of one, or in several."""

    shape: tuple[int, ...]
    mapping: TensorMapping
    tensors: list[Tensor]


Parameters = dict[ParamPath, Parameter]
Groups = Sequence[tuple[ParamPath, ...]]  # from Decoder.weight_groups
Prepare = Callable[[list[Any]], list[Any]]  # takes the weights of one group
Loader = Callable[[], dict[ParamPath, Any]]  # reads and prepares one group


def find_parameters(source: Source, model: Decoder) -> Parameters:
    """Returns the tensors for each parameter path. All are checked before any is read."""
    parameters = match_parameters(source.name, read_tensors(source), model)
    for parameter in parameters.values():
        for tensor in parameter.tensors:
            tensor.check_type()
    return parameters


def untie_own_head(tensors: Mapping[str, Tensor], model: Decoder) -> Decoder:
    """Unties a tied model if its stored head is not its embeddings, as transformers does."""
    mapping = model.stored(EMBEDDINGS)
    heads = _named(tensors, model, HEAD)
    embeddings = _named(tensors, model, mapping.name, *mapping.fallbacks)
    if not (heads and embeddings) or heads[0].equals(embeddings[0]):
        return model
    return model.clone(config=replace(model.config, tie_word_embeddings=False))


def match_parameters(checkpoint: str, tensors: Mapping[str, Tensor], model: Decoder) -> Parameters:
    """Finds each parameter among tensors that have Hugging Face's names.

    Every tensor must be a parameter, a copy of one, or one that the family names as unused. A tied
    model must have been through `untie_own_head`.
    """
    tied = model.config.tie_word_embeddings
    originals: dict[str, list[Tensor]] = {}  # for a second name of a parameter, what was taken

    def find(names: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        found = _named(tensors, model, *names)
        if not found:
            raise JaxllmError(
                f"{checkpoint} has no tensor {names[0]}, which its config.json calls for"
            )
        if found[0].shape != shape:
            raise JaxllmError(
                f"tensor {found[0].name} has shape {found[0].shape}; config.json gives {shape}"
            )
        for other in found[1:]:
            originals.setdefault(other.name, []).append(found[0])
        return found[0]

    def find_all(mapping: TensorMapping, whole: tuple[int, ...]) -> list[Tensor]:
        shape = mapping.shape(whole)
        if mapping.optional and not _named(tensors, model, mapping.name):
            return [Zeros(Path(), mapping.name, shape, "F32", 0)]
        return [find((name, *mapping.fallbacks), shape) for name in mapping.names(whole)]

    parameters = {}
    for path, leaf in traverse_util.flatten_dict(model.param_shapes()).items():
        mapping = model.stored(path)
        if (other := mapping.otherwise) and _named(tensors, model, other.name, *other.fallbacks):
            mapping = other
        if tied and path == EMBEDDINGS:
            mapping = replace(mapping, fallbacks=(*mapping.fallbacks, HEAD))
        parameters[path] = Parameter(leaf.shape, mapping, find_all(mapping, leaf.shape))

    used = {tensor.name for parameter in parameters.values() for tensor in parameter.tensors}
    used |= {head.name for head in _named(tensors, model, HEAD)[:1] if tied}
    for name in sorted(tensors.keys() - used):
        if name in originals:
            if not any(map(tensors[name].equals, originals[name])):
                raise JaxllmError(
                    f"{checkpoint} has different values in {name} and {originals[name][0].name}, "
                    "which this model holds as one tensor"
                )
        elif not model.is_unused(name):
            raise JaxllmError(
                f"{checkpoint} has the tensor {brief(name)}, for which the model of its "
                "config.json has no place; correct config.json, or if the tensor is not needed, "
                "drop it with transformers: from_pretrained(MODEL).save_pretrained(FOLDER)"
            )
    return parameters


def _named(tensors: Mapping[str, Tensor], model: Decoder, *names: str) -> list[Tensor]:
    """Returns the tensors with one of the names, prefixed or not, in the order of the names."""
    spellings = dict.fromkeys(prefix + name for name in names for prefix in (*model.PREFIXES, ""))
    return [tensors[name] for name in spellings if name in tensors]


def stored_dtype(parameters: Parameters) -> str:
    """Returns the type of the largest tensor."""
    return FLOATS[min(parameters.values(), key=_largest_first).tensors[0].dtype]


def load_params(
    parameters: Parameters,
    specs: Params,
    groups: Groups,
    prepare: Prepare,
    placement: Placement | None = None,
) -> Params:
    """Reads the parameter tree.

    Each group is converted and prepared before the next is read, so the model is never held twice.
    With a `placement`, `prepare` gets ShardedWeights.
    """
    return _gather(_loaders(parameters, specs, groups, prepare, placement, mapped=False))


@contextlib.contextmanager
def loading_params(
    parameters: Parameters, specs: Params, groups: Groups, prepare: Prepare
) -> Iterator[Callable[[], Params]]:
    """Runs `load_params` on another thread during the block, and yields a function that waits.

    `prepare` gets matrices that are mapped from the files, and must copy them.
    """
    device, pool = jax.config.values["jax_default_device"], ThreadPoolExecutor(1)

    def run(load: Loader) -> dict[ParamPath, Any]:
        with jax.default_device(device):  # each thread has its own
            return load()

    try:
        loaders = _loaders(parameters, specs, groups, prepare, None, mapped=True)
        yield functools.partial(_gather, [pool.submit(run, load).result for load in loaders])
    finally:
        pool.shutdown(cancel_futures=True)


def _gather(loaders: Sequence[Loader]) -> Params:
    params = {}
    for load in progress(loaders, "Loading weights"):
        params.update(load())
    host.trim_heap()
    return dict(traverse_util.unflatten_dict(params))


def _loaders(
    parameters: Parameters,
    specs: Params,
    groups: Groups,
    prepare: Prepare,
    placement: Placement | None,
    mapped: bool,
) -> list[Loader]:
    flat_specs = traverse_util.flatten_dict(specs)

    def read(tensor: Tensor) -> Any:
        return tensor.map() if mapped and len(tensor.shape) > 1 else tensor.read()

    read_again = functools.lru_cache(1)(read)  # the parts of a tensor follow one another

    def read_whole(own: Parameter, spec: Any) -> Any:
        if own.mapping.parts:
            return _assemble(own.mapping, own.tensors, read_again, spec)
        read_again.cache_clear()
        return _assemble(own.mapping, own.tensors, read, spec)

    def read_part(own: Parameter, dim: int, span: slice, spec: Any) -> Any:
        if spec.shape == own.shape:
            return read_whole(own, spec)
        if dim == 0 and EXPERT in own.mapping.name:
            return read_whole(replace(own, tensors=own.tensors[span]), spec)
        dim, span, mapping = own.mapping.narrow(own.shape, dim, span)
        return _assemble(mapping, own.tensors, lambda tensor: tensor.read_part(dim, span), spec)

    def read_weight(path: ParamPath) -> Any:
        own, spec = parameters[path], flat_specs[path]
        if placement:
            return placement.load(path, spec, functools.partial(read_part, own))
        return read_whole(own, spec)

    def order(path: ParamPath) -> tuple[int, str]:
        return _largest_first(parameters[path])

    def load(group: tuple[ParamPath, ...]) -> dict[ParamPath, Any]:
        arrays = {path: read_weight(path) for path in sorted(group, key=order)}
        prepared = jax.block_until_ready(prepare([arrays[path] for path in group]))
        return dict(zip(group, prepared, strict=True))

    # The largest go first, while there is room for their temporary copies.
    ordered = sorted(groups, key=lambda group: min(map(order, group)))
    return [functools.partial(load, group) for group in ordered]


def _assemble(
    mapping: TensorMapping, tensors: list[Tensor], read: Callable[[Tensor], Any], spec: Any
) -> Any:
    """Makes one parameter from its tensors, each of which is freed as soon as it is copied."""
    array = read(tensors[0])
    if isinstance(array, QuantizedWeight):
        return convert(array, spec)
    array = np.ascontiguousarray(mapping.view(array))
    if len(tensors) > 1:
        types = {FLOATS[tensor.dtype] for tensor in tensors}
        dtype = array.dtype if len(types) == 1 else "float32"
        stack = np.empty((len(tensors), *array.shape), dtype)
        stack[0], array = array, stack
        for index, tensor in enumerate(tensors[1:], start=1):
            stack[index] = mapping.view(read(tensor))
    return convert(array.reshape(spec.shape), spec)


def _largest_first(parameter: Parameter) -> tuple[int, str]:
    first = parameter.tensors[0]
    return -len(parameter.tensors) * math.prod(first.shape), first.name
