"""`save`: parameters back to a Hugging Face folder, or an adapter to PEFT's."""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxllm.checkpoint.adapters import WEIGHTS, WRAPPER, factor_names, hub_id
from jaxllm.checkpoint.adapters_config import CONFIG, describe_adapter
from jaxllm.checkpoint.weights import INDEX, SINGLE
from jaxllm.errors import JaxllmError, first_line
from jaxllm.files import read_json
from jaxllm.functional import checks
from jaxllm.functional.params import check_params, map_weights, weight_dtype
from jaxllm.models.adapters import Adapter, check_adapter, find_targets, is_adapter
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.families import text_fields
from jaxllm.models.stored import EXPERT, Stored
from jaxllm.ops.xla_quantized import widen
from jaxllm.text.tokenizer import FILES

SHARD_BYTES = 5 * 10**9  # and so the most that is in host memory at once
SHARDS = "model-?????-of-?????.safetensors"


def save(model: Decoder, params: Params | Adapter, folder: str | os.PathLike[str]) -> None:
    """Writes `params` with the config and the tokenizer that the model was loaded with.

    Quantized weights are written as the values that they stand for, in the model's type. Given an
    adapter in place of `params`, it writes only that, in PEFT's format.

    An earlier checkpoint in the folder is replaced once the new one is completely written.
    """
    target = Path(folder).expanduser()
    if is_adapter(params):
        checks.model(model)
        params = check_adapter(model, params)
        with _staging(target, ()) as staged:
            _write_adapter(model, params, staged)
        return
    check_params(model, params, plain_for="save")
    origin, copied = model.origin(), ("generation_config.json", *FILES)
    config = text_fields(read_json(origin / "config.json"))
    for key in {"dtype", "torch_dtype"} & config.keys() or ["dtype"]:
        config[key] = weight_dtype(model, params)
    with _staging(target, (SHARDS, SINGLE, INDEX, *copied)) as staged:
        (staged / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for file in copied:
            if (origin / file).is_file():
                shutil.copyfile(origin / file, staged / file)
        _write_weights(model, params, staged)


@contextlib.contextmanager
def _staging(target: Path, earlier: Sequence[str]) -> Iterator[Path]:
    """A folder whose files then move to `target`, where others that match `earlier` are deleted."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=".saving-") as name:
            yield Path(name)
            written = {file.replace(target / file.name) for file in list(Path(name).iterdir())}
        # What is left of an earlier checkpoint would be read in place of the new one.
        for stale in {file for pattern in earlier for file in target.glob(pattern)} - written:
            stale.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise JaxllmError(f"cannot save to {target}: {first_line(error)}") from None


def _write_adapter(model: Decoder, adapter: Adapter, folder: Path) -> None:
    targets = find_targets(model)
    parts = [stored for name in adapter for stored in targets[name].parts.values()]
    # A short name such as "up_proj" must not choose an expert's module too.
    paths = traverse_util.flatten_dict(model.param_shapes())
    others = [model.stored(path).name.rpartition(".")[0] for path in paths if "experts" in path[-2]]
    config = describe_adapter(adapter, [*targets, *others]) | {
        "task_type": "CAUSAL_LM" if model.config.marker is None else "SEQ_2_SEQ_LM",
        "base_model_name_or_path": hub_id(model) or (model.folder and str(model.folder)),
        "fan_in_fan_out": any(stored.transposed for stored in parts),
        "bias": "none",
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    arrays = {
        f"{WRAPPER}{name}.{factor}": np.ascontiguousarray(array)
        for name, lora in adapter.items()
        for factor, array in zip(factor_names(targets[name]), (lora.a, lora.b), strict=True)
    }
    save_file(arrays, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)


class _Piece(NamedTuple):
    """What one parameter gives to one tensor."""

    stored: Stored
    array: Any
    expert: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape(self.array.shape)


Tensors = dict[str, list[_Piece]]


def _write_weights(model: Decoder, params: Params, folder: Path) -> None:
    tensors: Tensors = {}
    for path, array in traverse_util.flatten_dict(map_weights(lambda x: x, params)).items():
        stored, prefix = model.stored(path), "" if path[0] == "lm_head" else model.PREFIXES[0]
        for expert, name in enumerate(stored.names(array.shape)):
            piece = _Piece(stored, array, expert if EXPERT in stored.name else None)
            tensors.setdefault(prefix + name, []).append(piece)
    shards: list[Tensors] = [{}]
    for name, pieces in tensors.items():
        if shards[-1] and _size(shards[-1] | {name: pieces}) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = pieces
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    if len(shards) == 1:
        files = [SINGLE]
    else:
        homes = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        index = {"metadata": {"total_size": sum(map(_size, shards))}, "weight_map": homes}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    for file, shard in zip(files, shards, strict=True):
        arrays = {name: _assemble(pieces) for name, pieces in shard.items()}
        save_file(arrays, folder / file, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / file)  # safetensors writes for its owner


def _assemble(pieces: list[_Piece]) -> NDArray[Any]:
    tensor = np.empty(pieces[0].shape, pieces[0].array.dtype)
    for stored, array, expert in pieces:
        view = stored.view(tensor)
        own = widen(array if expert is None else array[expert], array.dtype)
        view[...] = np.asarray(own).reshape(view.shape)
    return tensor


def _size(shard: Tensors) -> int:
    return sum(math.prod(own[0].shape) * own[0].array.dtype.itemsize for own in shard.values())
