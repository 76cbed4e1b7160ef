"""A model's parameter tree: checking one, and putting it in the form that its backend reads."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import Mesh

from jaxllm.arrays import is_traced
from jaxllm.distributed.mesh import ShardedWeight, on_mesh
from jaxllm.errors import ArgumentError
from jaxllm.models.decoder import Decoder, Params, check_model
from jaxllm.models.weight_specs import Quantization, choose_weight_specs, convert
from jaxllm.ops.backend import Backend, Weight
from jaxllm.ops.cpu.huge_pages import HugePages
from jaxllm.quantized import QuantizedWeight, format_of


def prepare(model: Decoder, params: Params) -> Params:
    """`params` in the form that the model's backend reads fastest. Pure and idempotent.

    `generate` does this itself on every call; doing it once saves that time. The result has no
    gradient, so `score` takes the plain parameters.
    """
    check_params(model, params)
    prepared: Params = map_weights(Preparer(model), model.share({"params": params})["params"])
    return prepared


def adopt_params(model: Decoder, forms: Params, params: Params) -> Params:
    """Like `prepare`, after giving the weights their forms and moving them to the device."""
    check_params(model, params)
    preparer, device = Preparer(model), jax.local_devices(backend=model.backend.platform)[0]
    placement = model.placement(forms) if model.mesh else None

    def adopt(weight: Weight, form: Any, path: tuple[str, ...]) -> Weight:
        held, wanted = _describe(weight), _describe(form)
        if held != wanted and not is_plain(weight):
            raise ArgumentError(f"params were prepared in {held}; expected {wanted}")
        if isinstance(weight, ShardedWeight):
            own = weight.weight
            typed = own if is_plain(own) else replace(own, dtype=form.dtype)
            weight = replace(weight, weight=typed)
        elif is_packed(weight):
            return replace(weight, dtype=form.dtype)
        else:
            weight = convert(weight, form)
        return preparer(
            placement.put(path, weight) if placement else jax.device_put(weight, device)
        )

    paths = traverse_util.path_aware_map(lambda path, _: path, forms)
    adopted: Params = map_weights(adopt, params, forms, paths)
    return adopted


def weight_specs_of(
    model: Decoder, params: Params, quantization: Quantization | None, keep_types: bool
) -> Params:
    """Those in which to serve `params`. What is quantized stays as it is."""

    def form(weight: Weight, chosen: Any) -> Any:
        if is_quantized(weight):
            return QuantizedWeight.abstract(weight.format, weight.shape, model.dtype)
        if keep_types and len(weight.shape) == 1:  # as a GGUF file's float32 norms
            return jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        return chosen

    forms: Params = map_weights(form, params, choose_weight_specs(model, quantization))
    return forms


class Preparer:
    """Prepares weights one at a time. New arrays outside any trace share huge pages."""

    def __init__(self, model: Decoder) -> None:
        self._backend, self._mesh = model.backend, model.mesh
        self._pages = HugePages(model.backend.platform)
        #: If there is one, it keeps nothing of a matrix it is given, which may then lie in a file.
        self.host_packer = None if model.mesh else model.backend.host_packer(self._pages.zeros)

    def __call__(self, weight: Weight) -> Weight:
        """On a mesh it takes ShardedWeights."""
        if self.host_packer and (packed := self.host_packer(weight)) is not weight:
            return packed
        if self._mesh is None:
            prepared = self._backend.prepare(weight)
        else:
            ready = _is_prepared(self._backend, weight.weight)
            prepared = weight if ready else _prepare_pieces(self._backend, self._mesh, weight)
        if prepared is weight or is_traced(prepared):
            return prepared
        return self._pages.adopt(prepared)


def _is_prepared(backend: Backend, weight: Weight) -> bool:
    def layout(tree: Any) -> Any:
        return jax.tree.structure(tree), [leaf.dtype for leaf in jax.tree.leaves(tree)]

    if isinstance(weight, QuantizedWeight):  # whose arrays are those of all devices
        weight = QuantizedWeight.abstract(weight.format, weight.shape, weight.dtype)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weight)
    return bool(layout(jax.eval_shape(backend.prepare, like)) == layout(weight))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prepare_pieces(backend: Backend, mesh: Mesh, pieces: ShardedWeight) -> ShardedWeight:
    """Whatever a backend makes of a weight has a first axis."""
    empty = replace(pieces, weight=None, dim=None if pieces.dim is None else 0)
    return on_mesh(mesh, lambda weight: replace(empty, weight=backend.prepare(weight)))(pieces)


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
    return not (is_plain(weight) or isinstance(weight, QuantizedWeight))


def weight_dtype(model: Decoder, params: Params) -> str:
    return str(params[model.head_name]["weight"].dtype.name)


def check_params(model: Decoder, params: Any, plain_for: str | None = None) -> None:
    """Names the first path at which `params` is not the model's tree.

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
