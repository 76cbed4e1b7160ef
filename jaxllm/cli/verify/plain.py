"""A checkpoint as a folder that transformers can read."""

from pathlib import Path
from typing import Any

from flax import traverse_util

from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.functional.saving import save


def plain_folder(found: Checkpoint, spare: Path) -> Path:
    """The checkpoint's folder. A GGUF file is first dequantized to float32 into `spare`."""
    if not found.gguf:
        return found.source.folder
    tensors: Any = {path: own.tensors[0] for path, own in found.parameters().items()}
    values = {path: tensor.dequantize() for path, tensor in tensors.items()}
    save(found.model, traverse_util.unflatten_dict(values), spare)
    return spare
