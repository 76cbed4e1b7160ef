"""GgufSource: a GGUF file as a checkpoint, with its tensors matched to a model's parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import gguf
from flax import traverse_util

from jaxllm.checkpoint import weights
from jaxllm.checkpoint.gguf.config import EMBEDDINGS, ROPE_FACTORS
from jaxllm.checkpoint.gguf.folder import Beside, translate
from jaxllm.checkpoint.gguf.header import read_header
from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.checkpoint.source import PART, FolderSource, Source, split_parts
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.errors import ArgumentError, JaxllmError
from jaxllm.files import read_json
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.models.weight_specs import Quantization, choose_weight_specs
from jaxllm.quantized import QuantizedWeight

# For activations and the cache beside quantized weights. A file does not say what its model was
# trained in, and some Qwen2 and T5 models overflow float16.
QUANTIZED_DTYPE = "bfloat16"
UNUSED = {ROPE_FACTORS, "dec.blk.0.cross_attn_rel_b.weight"}  # T5 never reads the second
PAIRED = re.compile(r"\.attn_[qk]\.")  # the tensors whose rows llama.cpp permutes for a Llama


@dataclass(frozen=True)
class GgufSource(FolderSource):
    """A GGUF file's tensors, with a folder that holds its translated config and tokenizer."""

    files: tuple[Path, ...]  # several if it is split
    tensors: Mapping[str, GgufTensor]

    @classmethod
    def open(cls, name: str, home: Source, file: str) -> Self:
        """Opens `file` of the source `home`. It may be any part of a split file."""
        parts = split_parts(file)
        for part in parts:
            if not home.fetch(part):
                raise JaxllmError(f"{name} is split, and its part {part} is missing")
        files = [home.folder.absolute() / part for part in parts]
        header = read_header(files)
        try:
            folder = translate(header, Beside(home, PART.sub(".gguf", file)))
        except JaxllmError as error:
            raise JaxllmError(f"{name}: {error}") from None
        return cls(name, folder, tuple(files), header.tensors)

    @classmethod
    def of(cls, model: Decoder) -> Self:
        """Opens again the files that `model` was loaded from."""
        files = model.gguf_files
        return cls(str(files[0]), model.origin(), files, read_header(list(files)).tensors)

    def parameters(self, model: Decoder) -> weights.Parameters:
        """Finds each of the model's parameters among the tensors, and checks its shape."""
        if EMBEDDINGS not in self.tensors:  # it keeps Hugging Face's names, as candle's do
            return weights.match_parameters(self.name, self.tensors, model)
        family = read_json(self.folder / "config.json")["model_type"]
        family = "llama" if family in ("mistral", "mixtral") else family
        shapes = traverse_util.flatten_dict(model.param_shapes())
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], _depth(shapes))
        parameters = {}
        for path, leaf in shapes.items():
            name = _gguf_name(model, path, names)
            if (tensor := self.tensors.get(name)) is None:
                raise JaxllmError(f"{self.name} has no tensor {name}")
            if tensor.shape != leaf.shape:
                raise JaxllmError(
                    f"{self.name}: tensor {name} has shape {tensor.shape}; expected {leaf.shape}"
                )
            if family == "llama" and PAIRED.search(name):
                tensor = replace(tensor, paired=model.config.head_size)
            parameters[path] = weights.Parameter(leaf.shape, TensorMapping(name), [tensor])
        used = {parameter.mapping.name for parameter in parameters.values()}
        # Variants share an architecture's name, and would give wrong results without theirs.
        if others := sorted(self.tensors.keys() - used - UNUSED):
            raise JaxllmError(
                f"{self.name} has the tensor {others[0]:.100}, which a {family} model has no "
                "place for"
            )
        return parameters

    def dtype(self, model: Decoder) -> str:
        parameters = self.parameters(model)
        if any(map(_is_quantized, parameters.values())):
            return QUANTIZED_DTYPE
        return weights.stored_dtype(parameters)

    def weight_specs(
        self, model: Decoder, quantization: Quantization | None, kept: set[str]
    ) -> Params:
        """Returns each parameter's weight spec.

        A quantized tensor keeps its format, and a tensor whose type is in `kept` keeps that type.
        """
        parameters = self.parameters(model)
        if quantization and any(map(_is_quantized, parameters.values())):
            raise ArgumentError(
                f"{self.name} is quantized already, and {quantization} would round it twice; leave "
                "out --quantization, or take an F16, BF16 or F32 file"
            )

        def spec(path: Any, chosen: Any) -> Any:
            tensor: Any = parameters[path].tensors[0]
            own = tensor.weight_spec(model.dtype)
            plain = not isinstance(chosen, QuantizedWeight)
            return own if tensor.is_quantized or (plain and own.dtype.name in kept) else chosen

        return dict(traverse_util.path_aware_map(spec, choose_weight_specs(model, quantization)))


def _gguf_name(model: Decoder, path: tuple[str, ...], names: gguf.TensorNameMap) -> str:
    if model.param_info()[path].role == "expert":  # GGUF stacks the experts too
        layer, matrix = path[0].removeprefix("layers_"), path[-2].removeprefix("experts_")
        return f"blk.{layer}.ffn_{matrix}_exps.weight"
    own = model.stored(path).name
    found = (names.get_name(p + own, (".weight", ".bias")) for p in (*model.PREFIXES, ""))
    return next(filter(None, found), own)


def _depth(paths: Mapping[tuple[str, ...], Any]) -> int:
    """Returns the number of layers, or the larger number for an encoder-decoder."""
    return 1 + max(int(number) for path in paths for number in re.findall(r"\d+", "".join(path)))


def _is_quantized(parameter: weights.Parameter) -> bool:
    return parameter.tensors[0].dtype not in FLOATS
