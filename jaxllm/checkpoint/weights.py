"""Reads a model's parameters from their tensors, one group at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jaxllm import host
from jaxllm.checkpoint.matching import Parameter, Parameters
from jaxllm.checkpoint.tensors import FLOATS, Tensor
from jaxllm.distributed.placement import Placement
from jaxllm.models.decoder import ParamPath, Params
from jaxllm.models.tensor_mapping import EXPERT, TensorMapping
from jaxllm.models.weight_specs import convert
from jaxllm.progress import progress
from jaxllm.quantized import QuantizedWeight

Groups = Sequence[tuple[ParamPath, ...]]  # from Decoder.weight_groups
Prepare = Callable[[list[Any]], list[Any]]  # takes the weights of one group
Loader = Callable[[], dict[ParamPath, Any]]  # reads and prepares one group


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
        return parameters[path].size_order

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
    if tensors[0].format and isinstance(spec, QuantizedWeight):
        return _assemble_quantized(mapping, map(read, tensors), len(tensors), spec)
    array = read(tensors[0])
    if isinstance(array, QuantizedWeight):
        array = np.asarray(jax.jit(QuantizedWeight.dequantize)(array))
    array = np.ascontiguousarray(mapping.view(array))
    if len(tensors) > 1:
        types = {FLOATS[tensor.dtype] for tensor in tensors}
        dtype = array.dtype if len(types) == 1 else "float32"
        stack = np.empty((len(tensors), *array.shape), dtype)
        stack[0], array = array, stack
        for index, tensor in enumerate(tensors[1:], start=1):
            stack[index] = mapping.view(read(tensor))
    return convert(array.reshape(spec.shape), spec)


def _assemble_quantized(
    mapping: TensorMapping, weights: Iterable[QuantizedWeight], count: int, spec: QuantizedWeight
) -> QuantizedWeight:
    wanted, tree = jax.tree.flatten(spec)
    own = (jax.tree.leaves(weight.map_rows(mapping.view)) for weight in weights)
    if count == 1:
        arrays = list(map(np.ascontiguousarray, next(own)))
    else:
        arrays = [np.empty(leaf.shape, leaf.dtype) for leaf in wanted]
        for index, leaves in enumerate(own):
            for stack, leaf in zip(arrays, leaves, strict=True):
                stack[index] = leaf.reshape(stack.shape[1:])
    shaped = (array.reshape(leaf.shape) for array, leaf in zip(arrays, wanted, strict=True))
    assembled: QuantizedWeight = jax.tree.unflatten(tree, shaped)
    return assembled
