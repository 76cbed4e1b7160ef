"""`save`: parameters back to a Hugging Face folder, or an adapter to PEFT's."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util
from numpy.typing import NDArray
from safetensors.numpy import save as to_bytes
from safetensors.numpy import save_file

from jaxllm.checkpoint import sentence_transformers
from jaxllm.checkpoint.peft.adapter_file import WEIGHTS, WRAPPER, factor_names, hub_id
from jaxllm.checkpoint.peft.config import CONFIG, describe_adapter
from jaxllm.checkpoint.preparing import check_params, map_weights, weight_dtype
from jaxllm.checkpoint.quantized import scheme
from jaxllm.checkpoint.replacing import Layout, replacing, weights_metadata
from jaxllm.checkpoint.settings import generation_fields
from jaxllm.checkpoint.source import INDEX, SINGLE, FolderSource, read_index
from jaxllm.checkpoint.vision import PROCESSOR_FILES
from jaxllm.errors import JaxllmError
from jaxllm.files import read_bytes, read_json
from jaxllm.layers.config import Config
from jaxllm.models.adapters import Adapter, check_adapter, find_targets, is_adapter
from jaxllm.models.decoder import Decoder, Params, check_model
from jaxllm.models.families import text_fields
from jaxllm.models.tensor_mapping import EXPERT, TensorMapping
from jaxllm.ops.xla.quantized import dequantize
from jaxllm.text.tokenizer import FILES
from jaxllm.text.wordpiece import WORDPIECES

SHARD_BYTES = 5 * 10**9  # the most in one file, and so in host memory at once
COPIED = sorted({"generation_config.json", *FILES, WORDPIECES, *PROCESSOR_FILES} - {"config.json"})


def save(model: Decoder, params: Params | Adapter, folder: str | os.PathLike[str]) -> None:
    """Writes `params` with the config and the tokenizer that the model was loaded with.

    Quantized weights are written as the values that they stand for, in the model's type. Given an
    adapter in place of `params`, it writes only that, in PEFT's format.

    An earlier checkpoint in the folder is replaced once the new one is completely written. If the
    folder has files by a checkpoint's names and no checkpoint, it is refused and left as it is.
    """
    target = Path(folder).expanduser()
    if is_adapter(params):
        check_model(model)
        _save_adapter(model, check_adapter(model, params), target)
    else:
        check_params(model, params, plain_for="save")
        _save_model(model, params, target)


def _save_model(model: Decoder, params: Params, target: Path) -> None:
    origin, pooling = FolderSource("", model.origin()), model.config.pooling
    copied = {*COPIED, *(pooling.files if pooling else ())}
    copied -= set() if model.config.vision else {*PROCESSOR_FILES}
    files = {
        name: read_bytes(origin.folder / name) for name in sorted(copied) if origin.fetch(name)
    }
    tensors = _tensors(model, params)
    for folder, file in sentence_transformers.dense_files(pooling).items():
        own = [name for name in tensors if name.startswith(f"{folder}/")]
        arrays = {name.rpartition("/")[2]: _assemble(tensors.pop(name)) for name in own}
        files[file] = to_bytes(arrays, {"format": "pt"})
    files["config.json"] = _json(_config(model, weight_dtype(model, params)))
    with replacing(target, _model_layout(model, target, files), files) as staged:
        _write_weights(tensors, staged, weights_metadata(files))


def _config(model: Decoder, dtype: str) -> dict[str, Any]:
    """Without its vision tower, a multimodal checkpoint is saved as its text model."""

    def typed(fields: dict[str, Any]) -> dict[str, Any]:
        fields = {key: value for key, value in fields.items() if key not in scheme.KEYS}
        return fields | dict.fromkeys({"dtype", "torch_dtype"} & fields.keys() or ["dtype"], dtype)

    stated = read_json(model.origin() / "config.json")
    if not model.config.vision:
        return typed(model.config.with_tying(text_fields(stated)) | generation_fields(stated))
    tying = {"tie_word_embeddings": model.config.tie_word_embeddings}
    parts = {"text_config": stated["text_config"] | tying, "vision_config": stated["vision_config"]}
    no_audio = dict.fromkeys(stated.keys() & {"audio_config"})
    return typed(stated | tying | no_audio | {name: typed(own) for name, own in parts.items()})


def _model_layout(model: Decoder, target: Path, new: Iterable[str]) -> Layout:
    config, weights = _earlier_config(target / "config.json"), [SINGLE, INDEX]
    lacks_vision = text_fields(config) != config and not model.config.vision
    if lacks_vision or config.get("audio_config"):
        tower = "a vision tower" if lacks_vision else "an audio tower"
        raise JaxllmError(
            f"cannot save to {target}: its checkpoint has {tower}, which would be lost, since this "
            "model has none; choose another folder"
        )
    with contextlib.suppress(JaxllmError):
        weights += sorted({s for s in read_index(target).values() if s.endswith(".safetensors")})
    is_whole = "model_type" in config and any((target / n).is_file() for n in (SINGLE, INDEX))
    others = sorted({*COPIED, *sentence_transformers.TOP_FILES, *new} - {"config.json"})
    return Layout("config.json", weights, others, is_whole)


def _earlier_config(file: Path) -> dict[str, Any]:
    try:
        return read_json(file)
    except JaxllmError:
        return {}


def _save_adapter(model: Decoder, adapter: Adapter, target: Path) -> None:
    def renamed(by_module: Mapping[str, Any]) -> dict[str, Any]:
        usual = re.compile(f"^{re.escape(model.PREFIXES[0])}")
        return {usual.sub(model.prefix, name): own for name, own in by_module.items()}

    targets, adapter = renamed(find_targets(model)), renamed(adapter)
    parts = [mapping for name in adapter for mapping in targets[name].parts.values()]
    # A short name such as "up_proj" must not choose an expert's module too.
    others = [model.stored(path).name.rpartition(".")[0] for path in model.with_role("expert")]
    config = describe_adapter(adapter, [*targets, *others]) | {
        "task_type": _task_type(model.config),
        "base_model_name_or_path": hub_id(model) or (model.folder and str(model.folder)),
        "fan_in_fan_out": any(mapping.transposed for mapping in parts),
        "bias": "none",
    }
    arrays = {
        f"{WRAPPER}{name}.{factor}": np.ascontiguousarray(array)
        for name, lora in adapter.items()
        for factor, array in zip(factor_names(targets[name]), (lora.a, lora.b), strict=True)
    }
    is_whole = "peft_type" in _earlier_config(target / CONFIG) and (target / WEIGHTS).is_file()
    layout = Layout(CONFIG, [WEIGHTS], (), is_whole)
    with replacing(target, layout, {CONFIG: _json(config)}) as staged:
        _write_tensors(arrays, staged / WEIGHTS, {"format": "pt"})


def _task_type(config: Config) -> str | None:
    """With SEQ_CLS, peft would look for a copy of the classifier in the adapter."""
    if config.pooling:
        return None if config.pooling.labels else "FEATURE_EXTRACTION"
    return "CAUSAL_LM" if config.marker is None else "SEQ_2_SEQ_LM"


def _json(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


def _write_tensors(arrays: dict[str, NDArray[Any]], file: Path, metadata: dict[str, str]) -> None:
    file.touch()
    mode = file.stat().st_mode  # the usual one; safetensors writes for the file's owner alone
    save_file(arrays, file, metadata=metadata)
    file.chmod(mode)


class _Part(NamedTuple):
    """The part of one tensor that one parameter fills."""

    mapping: TensorMapping
    array: Any
    expert: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mapping.shape(self.array.shape)


Tensors = dict[str, list[_Part]]


def _tensors(model: Decoder, params: Params) -> Tensors:
    tensors: Tensors = {}
    outside = {
        "pooler",
        "vision",
        *(path[0] for path in model.with_role("head")),
    }  # of the base model
    flat = traverse_util.flatten_dict(map_weights(lambda x: x, params))
    for path in model.with_role("cache_scale"):  # they belong to the quantized checkpoint
        del flat[path]
    for path, array in flat.items():
        mapping, prefix = model.mapping(path), "" if path[0] in outside else model.prefix
        for expert, name in enumerate(mapping.names(array.shape)):
            part = _Part(mapping, array, expert if EXPERT in mapping.name else None)
            tensors.setdefault(prefix + name, []).append(part)
    return tensors


def _write_weights(tensors: Tensors, folder: Path, metadata: dict[str, str]) -> None:
    shards: list[Tensors] = [{}]
    for name, parts in tensors.items():
        if shards[-1] and _size(shards[-1] | {name: parts}) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = parts
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    if len(shards) == 1:
        files = [SINGLE]
    else:
        homes = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        index = {"metadata": {"total_size": sum(map(_size, shards))}, "weight_map": homes}
        (folder / INDEX).write_bytes(_json(index))
    for file, shard in zip(files, shards, strict=True):
        arrays = {name: _assemble(parts) for name, parts in shard.items()}
        _write_tensors(arrays, folder / file, metadata)


def _assemble(parts: list[_Part]) -> NDArray[Any]:
    tensor = np.empty(parts[0].shape, parts[0].array.dtype)
    for mapping, array, expert in parts:
        view = mapping.view(tensor)
        own = dequantize(array if expert is None else array[expert], array.dtype)
        view[...] = np.asarray(own).reshape(view.shape)
    return tensor


def _size(shard: Tensors) -> int:
    return sum(math.prod(own[0].shape) * own[0].array.dtype.itemsize for own in shard.values())
