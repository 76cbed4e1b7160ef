"""Checks a model's parameter tree, and prepares it: lays it out as its backend reads it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import Mesh

from jaxllm.arrays import is_traced
from jaxllm.distributed.mesh import ShardedWeight, on_mesh
from jaxllm.errors import ArgumentError
from jaxllm.models.decoder import Decoder, ParamPath, Params, check_model
from jaxllm.models.weight_specs import Quantization, choose_weight_specs, convert
from jaxllm.ops.backend import Backend, Weight
from jaxllm.ops.cpu.huge_pages import HugePages
from jaxllm.quantized import QuantizedWeight, format_of


def prepare(model: Decoder, params: Params) -> Params:
    """Returns `params` in the layout that the model's backend reads fastest.

    It is pure and idempotent. `generate` does this itself on every call; doing it once saves that
    time. The result has no gradient, so `score` takes the plain parameters.
    """
    check_params(model, params)
    weights = _flatten(model.share({"params": params})["params"])
    return _prepare_tree(model, weights, lambda _, weight: weight)


def adopt_params(model: Decoder, specs: Params, params: Params) -> Params:
    """Like `prepare`, but first converts the weights to `specs` and moves them to the device."""
    check_params(model, params)
    flat_specs, device = (
        traverse_util.flatten_dict(specs),
        jax.local_devices(backend=model.backend.platform)[0],
    )
    placement = model.placement(specs) if model.mesh else None

    def adopt(path: ParamPath, weight: Weight) -> Weight:
        spec = flat_specs[path]
        held, wanted = _describe(weight), _describe(spec)
        if (held, format_of(weight)) != (wanted, format_of(spec)) and not is_plain(weight):
            other = " with other groups or scales" if held == wanted else ""
            raise ArgumentError(f"params were prepared in {held}; expected {wanted}{other}")
        if isinstance(weight, ShardedWeight):
            own = weight.weight
            typed = own if is_plain(own) else replace(own, dtype=spec.dtype)
            weight = replace(weight, weight=typed)
        elif is_packed(weight):
            return replace(weight, dtype=spec.dtype)
        else:
            weight = convert(weight, spec)
        return placement.put(path, weight) if placement else jax.device_put(weight, device)

    return _prepare_tree(model, _flatten(params), adopt)


def _prepare_tree(
    model: Decoder, weights: dict[ParamPath, Weight], adopt: Callable[[ParamPath, Weight], Weight]
) -> Params:
    """Adopts and prepares one group at a time, so that few temporary copies exist at once."""
    preparer = Preparer(model)
    for group in model.weight_groups():
        prepared = preparer([adopt(path, weights[path]) for path in group])
        weights.update(zip(group, prepared, strict=True))
    return dict(traverse_util.unflatten_dict(weights))


def _flatten(params: Params) -> dict[ParamPath, Weight]:
    return dict(traverse_util.flatten_dict(map_weights(lambda weight: weight, params)))


def weight_specs_of(
    model: Decoder, params: Params, quantization: Quantization | None, keep_types: bool
) -> Params:
    """Returns the weight specs in which to serve `params`.

    A weight that is already quantized keeps its format.
    """

    def spec(weight: Weight, chosen: Any) -> Any:
        if is_quantized(weight):
            return QuantizedWeight.abstract(weight.format, weight.shape, model.dtype)
        if keep_types and len(weight.shape) == 1:  # as a GGUF file's float32 norms
            return jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        return chosen

    specs: Params = map_weights(spec, params, choose_weight_specs(model, quantization))
    return specs


class Preparer:
    """Prepares weights a group at a time. Outside a trace, the new arrays go in huge pages."""

    def __init__(self, model: Decoder) -> None:
        self._backend, self._mesh = model.backend, model.mesh
        self._pages = HugePages(model.backend.platform)
        self._host_packer = None if model.mesh else model.backend.host_packer(self._pages.zeros)
        # If so, a matrix may be mapped from its file.
        is_one_gpu = model.backend.platform == "gpu" and model.mesh is None
        self.copies_matrices = is_one_gpu or self._host_packer is not None

    def __call__(self, weights: Sequence[Weight]) -> list[Weight]:
        """Prepares one of `Decoder.weight_groups`. On a mesh, it takes ShardedWeights."""
        if self._host_packer:
            weights = list(map(self._host_packer, weights))
        if self._mesh is None:
            prepared = self._backend.prepare_group(weights)
        elif _are_prepared(self._backend, [sharded.weight for sharded in weights]):
            return list(weights)
        else:
            prepared = _prepare_shards(self._backend, self._mesh, weights)
        pairs = zip(prepared, weights, strict=True)
        return [
            new if new is old or is_traced(new) else self._pages.adopt(new) for new, old in pairs
        ]


def _are_prepared(backend: Backend, weights: list[Weight]) -> bool:
    """Whether preparing would leave the weights' structure and types as they are."""

    def layout(tree: Any) -> Any:
        return jax.tree.structure(tree), [leaf.dtype for leaf in jax.tree.leaves(tree)]

    def spec(weight: Weight) -> Any:
        if isinstance(weight, QuantizedWeight):  # its arrays hold the shards of all devices
            return QuantizedWeight.abstract(weight.format, weight.shape, weight.dtype)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weight)

    specs = list(map(spec, weights))
    return bool(layout(jax.eval_shape(backend.prepare_group, specs)) == layout(specs))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prepare_shards(backend: Backend, mesh: Mesh, weights: Sequence[ShardedWeight]) -> list[Weight]:
    """Each device prepares its own shards. The results are joined along their first axis."""
    wrappers = [replace(w, weight=None, dim=None if w.dim is None else 0) for w in weights]

    def prepare_local(shards: Sequence[Weight]) -> list[Weight]:
        pairs = zip(wrappers, backend.prepare_group(shards), strict=True)
        return [replace(wrapper, weight=shard) for wrapper, shard in pairs]

    return on_mesh(mesh, prepare_local)(weights)


def map_weights(function: Any, params: Any, *others: Any) -> Any:
    """Like jax.tree.map, with a prepared weight as one leaf, and any mapping as a dict."""
    if isinstance(params, Mapping):
        return {
            name: map_weights(function, value, *(other[name] for other in others))
            for name, value in params.items()
        }
    return function(params, *others)


def is_plain(weight: Weight) -> bool:
    return jax.tree_util.all_leaves([weight])


def is_quantized(weight: Weight) -> bool:
    return format_of(weight) is not None


def is_packed(weight: Weight) -> bool:
    """Whether the weight is in a backend's own layout, or is a ShardedWeight."""
    return not (is_plain(weight) or isinstance(weight, QuantizedWeight))


def weight_dtype(model: Decoder, params: Params) -> str:
    return str(params[model.head_name]["weight"].dtype.name)


def check_params(model: Decoder, params: Any, plain_for: str | None = None) -> None:
    """Raises an error that names the first path at which `params` is not the model's tree.

    `plain_for` names a caller that cannot take prepared weights.
    """
    check_model(model)
    _check(model, model.param_shapes(), params, "params", plain_for)


def _describe(weight: Weight) -> str:
    return str(weight.format.name if is_quantized(weight) else weight.dtype.name)


def _check(model: Decoder, expected: Any, given: Any, path: str, plain_for: str | None) -> None:
    if isinstance(expected, Mapping):
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{path} is a {type(given).__name__}; expected a dict")
        for name in [*expected, *(name for name in given if name not in expected)]:
            if name not in given or name not in expected:
                fault = "is missing" if name in expected else "is not a parameter of the model"
                raise ArgumentError(f"{path}[{name!r}] {fault}")
            _check(model, expected[name], given[name], f"{path}[{name!r}]", plain_for)
    elif not hasattr(given, "shape"):
        raise ArgumentError(f"{path} is a {type(given).__name__}; expected an array")
    elif given.shape != expected.shape:
        raise ArgumentError(f"{path} has shape {given.shape}; the model's is {expected.shape}")
    elif not jnp.issubdtype(given.dtype, jnp.floating):
        raise ArgumentError(f"{path} has type {given.dtype}; expected a floating-point type")
    elif is_packed(given):
        shared = isinstance(given, ShardedWeight)
        if not plain_for and not model.backend.can_read(given.weight if shared else given):
            plain_for = f"the {model.backend.name} backend"
        if plain_for:
            raise ArgumentError(f"{path} is prepared, and {plain_for} takes the plain parameters")
        if (given.count if shared else None) != (model.mesh and model.num_shards):
            raise ArgumentError(f"{path} was prepared for other devices; give the plain parameters")
