"""GgufSource: a GGUF file as a checkpoint, with its tensors matched to a model's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jaxllm.checkpoint import matching
from jaxllm.checkpoint.gguf.architectures import ARCHITECTURES
from jaxllm.checkpoint.gguf.config import EMBEDDINGS
from jaxllm.checkpoint.gguf.folder import Beside, translate
from jaxllm.checkpoint.gguf.header import Header, read_header
from jaxllm.checkpoint.gguf.layout import Layout
from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.checkpoint.source import PART, FolderSource, Source, split_parts
from jaxllm.errors import JaxllmError
from jaxllm.files import read_json
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping

# For activations and the cache beside quantized weights. A file does not say what its model was
# trained in, and some Qwen2 and T5 models overflow float16.
QUANTIZED_DTYPE = "bfloat16"


@dataclass(frozen=True)
class GgufSource(FolderSource):
    """A GGUF file's tensors, with a folder that holds its translated config and tokenizer."""

    files: tuple[Path, ...]  # several if it is split
    header: Header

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
        return cls(name, folder, tuple(files), header)

    @classmethod
    def of(cls, model: Decoder) -> Self:
        """Opens again the files that `model` was loaded from."""
        files = model.gguf_files
        return cls(str(files[0]), model.origin(), files, read_header(list(files)))

    @property
    def tensors(self) -> Mapping[str, GgufTensor]:
        return self.header.tensors

    def parameters(self, model: Decoder) -> matching.Parameters:
        """Finds each of the model's parameters among the tensors, and checks its shape."""
        if EMBEDDINGS not in self.tensors:  # it keeps Hugging Face's names, as candle's do
            return matching.match_parameters(self.name, self.tensors, model)
        model_type = read_json(self.folder / "config.json")["model_type"]  # if the file names none
        kind = ARCHITECTURES[self.header.metadata.get("general.architecture", model_type)]
        found = Layout(self.name, self.tensors, kind, model).find_all()
        return {
            path: matching.Parameter(tensor.shape, TensorMapping(tensor.name), [tensor])
            for path, tensor in found.items()
        }

    def dtype(self, model: Decoder) -> str:
        parameters = self.parameters(model)
        if any(parameter.format for parameter in parameters.values()):
            return QUANTIZED_DTYPE
        return matching.stored_dtype(parameters)
