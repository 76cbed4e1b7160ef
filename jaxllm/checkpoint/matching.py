"""Matches a checkpoint's tensors to a model's parameters, before the weights are loaded."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxllm.checkpoint.quantized.grouping import group_tensors
from jaxllm.checkpoint.quantized.scheme import Scheme
from jaxllm.checkpoint.quantized.tensor import QuantizedTensor
from jaxllm.checkpoint.sentence_transformers import dense_files
from jaxllm.checkpoint.settings import Settings
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.tensors import FLOATS, Tensor, Zeros, peek_tensors, read_header, read_tensors
from jaxllm.errors import ArgumentError, JaxllmError, brief
from jaxllm.models.decoder import Decoder, ParamPath, Params
from jaxllm.models.tensor_mapping import PerHeadMapping, TensorMapping
from jaxllm.models.weight_specs import Quantization, choose_weight_specs
from jaxllm.quantized import QuantFormat, QuantizedWeight

HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens", "weight")
REORDERABLE = "projection", "small_projection", "expert"  # the roles whose layers reorder an input


@dataclass(frozen=True)
class Parameter:
    """Where a parameter's values are: in one tensor, in a part of one, or in several."""

    shape: tuple[int, ...]
    mapping: TensorMapping
    tensors: list[Tensor]

    @property
    def format(self) -> QuantFormat | None:
        return self.tensors[0].format

    @property
    def size_order(self) -> tuple[int, str]:
        """Sorts the largest first."""
        first = self.tensors[0]
        return -len(self.tensors) * math.prod(first.shape), first.name


Parameters = dict[ParamPath, Parameter]


def find_tensors(source: Source) -> dict[str, Tensor]:
    """Downloads the weights. A quantized matrix is one tensor, under the name of a plain one."""
    scheme = Settings.read(source).scheme
    return group_tensors(read_tensors(source), scheme) if scheme else read_tensors(source)


def find_parameters(source: Source, model: Decoder) -> Parameters:
    """Returns the tensors for each parameter path. All are checked before any is read."""
    tensors = find_tensors(source) | _dense_tensors(source, model)
    parameters = match_parameters(source.name, tensors, model)
    for parameter in parameters.values():
        for tensor in parameter.tensors:
            tensor.check_type()
    return parameters


def peek_parameters(source: Source, scheme: Scheme, model: Decoder) -> Parameters:
    """Finds a quantized checkpoint's formats, if possible before its weights are downloaded."""
    tensors = group_tensors(peek_tensors(source), scheme) | _dense_tensors(source, model)
    return _locate(source.name, tensors, model, {})


def _dense_tensors(source: Source, model: Decoder) -> dict[str, Tensor]:
    """The tensors of a pooler's layers that are in folders of their own."""
    tensors: dict[str, Tensor] = {}
    for folder, file in dense_files(model.config.pooling).items():
        if not source.fetch(file):
            raise JaxllmError(
                f"{source.name} has no {file}, and jaxllm never unpickles a .bin file; if you "
                "trust it, convert it: SentenceTransformer(MODEL).save(FOLDER)"
            )
        tensors |= {f"{folder}/{own.name}": own for own in read_header(source.folder / file)}
    return tensors


def untie_own_head(tensors: Mapping[str, Tensor], model: Decoder) -> Decoder:
    """Unties a tied model if its stored head is not its embeddings, as transformers does."""
    mapping = model.stored(EMBEDDINGS)
    heads = _named(tensors, model, HEAD)
    embeddings = _named(tensors, model, mapping.name, *mapping.fallbacks)
    if not (heads and embeddings) or heads[0].equals(embeddings[0]):
        return model
    return model.with_config(tie_word_embeddings=False)


def match_parameters(checkpoint: str, tensors: Mapping[str, Tensor], model: Decoder) -> Parameters:
    """Finds each parameter among tensors that have Hugging Face's names.

    Every tensor must be a parameter, a copy of one, or one that the family names as unused. A tied
    model must have been through `untie_own_head`.
    """
    tied = model.config.tie_word_embeddings
    originals: dict[str, list[Tensor]] = {}
    parameters = _locate(checkpoint, tensors, model, originals)
    used = {tensor.name for parameter in parameters.values() for tensor in parameter.tensors}
    used |= {head.name for head in _named(tensors, model, HEAD)[:1] if tied}
    for name in sorted(name for name, tensor in tensors.items() if tensor.name not in used):
        if name in originals:
            if not any(map(tensors[name].equals, originals[name])):
                raise JaxllmError(
                    f"{checkpoint} has different values in {name} and {originals[name][0].name}, "
                    "which this model holds as one tensor"
                )
        elif not (model.is_unused(name) or tensors[name].is_spare()):
            raise JaxllmError(
                f"{checkpoint} has the tensor {brief(name)}, for which the model of its "
                "config.json has no place; correct config.json, or if the tensor is not needed, "
                "drop it with transformers: from_pretrained(MODEL).save_pretrained(FOLDER)"
            )
    return parameters


def _locate(
    checkpoint: str,
    tensors: Mapping[str, Tensor],
    model: Decoder,
    originals: dict[str, list[Tensor]],
) -> Parameters:
    """For each second name of a parameter, it adds the tensor that was taken to `originals`."""

    def find(names: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        found = _named(tensors, model, *names)
        if not found:
            raise JaxllmError(
                f"{checkpoint} has no tensor {names[0]}, which its config.json calls for"
            )
        for other in found[1:]:
            originals.setdefault(other.name, []).append(found[0])
        return found[0].expecting(shape)

    def find_all(mapping: TensorMapping, whole: tuple[int, ...]) -> list[Tensor]:
        shape = mapping.shape(whole)
        if mapping.optional and not _named(tensors, model, mapping.name):
            return [Zeros(Path(), mapping.name, shape, "F32", 0)]
        first, *others = (find((name, *mapping.fallbacks), shape) for name in mapping.names(whole))
        if unlike := [other for other in others if other.format != first.format]:
            raise JaxllmError(
                f"the tensors {first.name} and {unlike[0].name} are not quantized alike, as a "
                "layer's experts must be"
            )
        return [first, *others]

    parameters = {}
    for path, leaf in traverse_util.flatten_dict(model.param_shapes()).items():
        mapping = model.mapping(path)
        if (other := mapping.otherwise) and _named(tensors, model, other.name, *other.fallbacks):
            mapping = other
        if model.config.tie_word_embeddings and path == EMBEDDINGS:
            mapping = replace(mapping, fallbacks=(*mapping.fallbacks, HEAD))
        if any(isinstance(t, QuantizedTensor) for t in _named(tensors, model, mapping.name)):
            mapping = replace(mapping, transposed=False)  # its groups lie along the inputs
        parameters[path] = Parameter(leaf.shape, mapping, find_all(mapping, leaf.shape))
    return parameters


def _named(tensors: Mapping[str, Tensor], model: Decoder, *names: str) -> list[Tensor]:
    """Returns the tensors with one of the names, prefixed or not, in the order of the names."""
    spellings = dict.fromkeys(prefix + name for name in names for prefix in (*model.PREFIXES, ""))
    return [tensors[name] for name in spellings if name in tensors]


def stored_dtype(parameters: Parameters) -> str:
    """Returns the type of the largest tensor that is not quantized."""
    plain = (own for own in parameters.values() if not own.format)
    largest = min(plain, key=lambda own: own.size_order).tensors[0]
    largest.check_type()
    return FLOATS[largest.dtype]


def stored_specs(
    checkpoint: str,
    parameters: Parameters,
    model: Decoder,
    quantization: Quantization | None,
    kept: Collection[str] = (),
) -> Params:
    """Returns each parameter's weight spec.

    A quantized tensor keeps its format, and a tensor whose type is in `kept` keeps that type.
    """
    choices, infos = choose_weight_specs(model, quantization), model.param_info()
    if formats := {own.format.name.lower() for own in parameters.values() if own.format}:
        if quantization and not (quantization == "fp8" and "fp8" in formats):
            raise ArgumentError(
                f"{checkpoint} is quantized already, and {quantization} would round it twice; "
                "leave out --quantization, or take an unquantized copy"
            )
        choices = choose_weight_specs(model)

    def spec(path: Any, chosen: Any) -> Any:
        own = parameters[path]
        if (format := own.format) is None:
            dtype = FLOATS.get(own.tensors[0].dtype, "float32")
            is_kept = dtype in kept and not isinstance(chosen, QuantizedWeight)
            return jax.ShapeDtypeStruct(own.shape, jnp.dtype(dtype)) if is_kept else chosen
        # Codes cannot be transposed, and not every layer can reorder its input. Those are expanded.
        is_absorbed = isinstance(own.mapping, PerHeadMapping) and own.mapping.absorbed
        if is_absorbed or (format.is_reordered and infos[path].role not in REORDERABLE):
            return chosen
        return QuantizedWeight.abstract(format, own.shape, model.dtype)

    return dict(traverse_util.path_aware_map(spec, choices))
