"""A checkpoint as a folder that transformers can read."""

from pathlib import Path
from typing import Any

from flax import traverse_util

from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.checkpoint.weights import load_params
from jaxllm.functional.saving import save


def plain_folder(found: Checkpoint, spare: Path) -> Path:
    """The checkpoint's folder. Quantized weights are first dequantized into `spare`."""
    if not found.has_own_formats:
        return found.source.folder
    model, parameters = found.model.clone(dtype="float32"), found.parameters()
    if found.gguf:  # by the gguf library
        tensors: Any = {path: own.tensors[0] for path, own in parameters.items()}
        params = traverse_util.unflatten_dict({path: t.dequantize() for path, t in tensors.items()})
    else:
        params = load_params(
            parameters, found.weight_specs(model, None), model.weight_groups(), list
        )
    save(model, params, spare)
    return spare
