"""Reads a checkpoint's pooling, dense layers and prompts from its sentence-transformers files."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, TypeVar, get_args

import msgspec

from jaxllm.checkpoint.source import SINGLE, Source
from jaxllm.errors import JaxllmError, brief, first_line
from jaxllm.files import read_text
from jaxllm.layers.config import Size
from jaxllm.layers.pooling import DenseActivation, DenseLayer, Mode, Pooling
from jaxllm.models.heads import with_score_activation

T = TypeVar("T")

MODULES, MODEL = "modules.json", "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
TOP_FILES = MODULES, MODEL, TRANSFORMER
DENSE = "/linear"  # ends the name of a dense layer, and follows the folder that has its weights
# The older flags for the pooling modes, in the order in which their results are concatenated.
MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class ModelConfig(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class TransformerConfig(msgspec.Struct):
    max_seq_length: Size | None = None
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


class PoolingConfig(msgspec.Struct):
    pooling_mode: Mode | tuple[Mode, ...] | None = None
    include_prompt: bool = True


class DenseConfig(msgspec.Struct):
    out_features: Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


def read_pooling(source: Source, usual: Pooling | None) -> Pooling | None:
    """Returns the model's pooling. `usual` is what config.json alone calls for."""
    files = _Files(source)
    modules = files.read(MODULES, list[Module]) or []
    if usual is None and not any(module.kind == "Pooling" for module in modules):
        return None
    pooling = usual or Pooling()
    if modules and modules[0].path:
        raise JaxllmError(f"{MODULES} has the model in a subfolder; give that folder's own path")
    for module in modules[1:]:
        pooling = _with_module(pooling, module, files)

    config = files.read(MODEL, ModelConfig) or ModelConfig()
    prompts = {name: text or "" for name, text in (config.prompts or {}).items()}
    if (default := config.default_prompt_name) is not None and default not in prompts:
        raise JaxllmError(f"{MODEL} has the default prompt {brief(default)}, and no text for it")
    if pooling.labels:
        pooling = with_score_activation(pooling, config.activation_fn)
    transformer = files.read(TRANSFORMER, TransformerConfig) or TransformerConfig()
    opens_turn = None
    if "message" in transformer.modality_config:
        template = transformer.processing_kwargs.get("chat_template", {})
        opens_turn = bool(template.get("add_generation_prompt"))
    return replace(
        pooling,
        prompts=tuple(prompts.items()),
        default_prompt=default,
        max_length=transformer.max_seq_length or _tokenizer_limit(source),
        add_generation_prompt=opens_turn,
        files=tuple(files.names),
    )


def dense_files(pooling: Pooling | None) -> dict[str, str]:
    """The weights of the dense layers that have files of their own, by the layers' folders."""
    names = [layer.name for layer in (pooling.dense if pooling else ())]
    folders = [name.removesuffix(DENSE) for name in names if name.endswith(DENSE)]
    return {folder: f"{folder}/{SINGLE}" for folder in folders}


class _Files:
    """Reads a checkpoint's files, and keeps the names of those that it has."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.names: list[str] = []

    def read(self, name: str, kind: type[T]) -> T | None:
        if not self._source.fetch(name):
            return None
        self.names += [] if name in self.names else [name]
        try:
            return msgspec.json.decode(read_text(self._source.folder / name), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise JaxllmError(f"{self._source.name}'s {name}: {first_line(error)}") from None

    def config_of(self, module: Module, kind: type[T]) -> T:
        folder = PurePosixPath(module.path)
        if len(folder.parts) != 1 or folder.name in ("", ".."):
            raise JaxllmError(f"{MODULES} has the path {brief(module.path)}, which is no subfolder")
        if (config := self.read(f"{folder}/config.json", kind)) is None:
            raise JaxllmError(f"{self._source.name} lacks {folder}/config.json, of {MODULES}")
        return config


def _with_module(pooling: Pooling, module: Module, files: _Files) -> Pooling:
    kind = None if pooling.labels or pooling.normalize else module.kind
    if kind == "Normalize":
        return replace(pooling, normalize=True)
    if kind == "Dropout":
        return pooling
    if kind == "Pooling":
        config, flags = files.config_of(module, PoolingConfig), files.config_of(module, dict)
        stated = config.pooling_mode
        older = tuple(mode for flag, mode in MODE_FLAGS.items() if flags.get(flag))
        modes = (stated,) if isinstance(stated, str) else stated or older or ("mean",)
        return replace(pooling, modes=modes, include_prompt=config.include_prompt)
    if kind == "Dense":
        dense = files.config_of(module, DenseConfig)
        activation: Any = dense.activation_function.rpartition(".")[2].lower()
        if activation not in get_args(DenseActivation) or dense.use_residual:
            setting = "use_residual" if dense.use_residual else brief(dense.activation_function)
            raise JaxllmError(f"{module.path}/config.json has {setting}, which is not supported")
        name = f"{PurePosixPath(module.path)}{DENSE}"
        layer = DenseLayer(name, dense.out_features, dense.bias, activation)
        return replace(pooling, dense=(*pooling.dense, layer))
    raise JaxllmError(
        f"{MODULES} has {brief(module.type)}, which is not supported there; an embedding model "
        "may have Pooling, then Dense layers, and then Normalize"
    )


def _tokenizer_limit(source: Source) -> int | None:
    settings = _Files(source).read("tokenizer_config.json", dict) or {}
    limit = settings.get("model_max_length")
    return int(limit) if isinstance(limit, int | float) and 0 < limit < 2**31 else None
