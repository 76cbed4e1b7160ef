"""PEFT's adapter_config.json: which modules an adapter changes, at what rank and scale."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, get_type_hints

import msgspec

from jaxllm.errors import JaxllmError, brief, first_line
from jaxllm.layers.config import Size
from jaxllm.models.adapters import Adapter

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
ALL_LINEAR = "all-linear"
# Settings that change what an adapter computes, with what they are called.
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "bias": "training the model's biases",
    "lora_bias": "a bias in the adapter",
    "trainable_token_indices": "replacing tokens' embeddings",
    "target_parameters": "adapting experts and other bare parameters",
    "layer_replication": "repeating layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
# Settings that only describe an adapter, or that matter only while it is made and trained.
INERT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "init_lora_weights", "qalora_group_size", "runtime_config"),
    *("megatron_config", "megatron_core", "loftq_config", "eva_config", "corda_config"),
    *("lora_ga_config", "astra_config", "velora_config"),
}
# The others, such as PiSSA, OLoRA and LoftQ, subtract the new adapter from the base weights.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
MERGE = "merge it into its model with peft's merge_and_unload, and serve that"

Names = str | tuple[str, ...]  # a regular expression for whole names, or their last parts


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """The settings that affect inference, with PEFT's names and defaults."""

    r: Size = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    target_modules: Names | None = None
    exclude_modules: Names = ()
    layers_to_transform: int | tuple[int, ...] = ()
    layers_pattern: Names = ()
    ensure_weight_tying: bool = False
    base_model_name_or_path: str = ""

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        """Parses the file's fields, and refuses unsupported settings.

        A null counts as absent. Unknown fields are logged and ignored, as they are by peft.
        """
        given = {key: value for key, value in fields.items() if value is not None}
        if (kind := given.get("peft_type", "LORA")) != "LORA":
            raise JaxllmError(f"{CONFIG} has peft_type {brief(kind)}, and only LORA is supported")
        for key, meaning in UNSUPPORTED.items():
            if (value := given.get(key)) and value != "none":
                raise JaxllmError(
                    f"{CONFIG} sets {key} to {brief(value)}, and {meaning} is not supported; "
                    f"{MERGE}"
                )
        init = given.get("init_lora_weights", True)
        if (init.lower() if isinstance(init, str) else init) not in PLAIN_INITS:
            raise JaxllmError(
                f"{CONFIG} sets init_lora_weights to {brief(init)}, which is not supported, since "
                f"the adapter then belongs to changed base weights; {MERGE}"
            )
        for key in sorted(given.keys() - get_type_hints(cls).keys() - UNSUPPORTED.keys() - INERT):
            if given[key]:
                log.warning("%s has the unknown setting %s, which is ignored", CONFIG, brief(key))
        try:
            return msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError as error:
            raise JaxllmError(f"{CONFIG}: {first_line(error)}") from None

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (self.lora_alpha, *self.alpha_pattern.values()))):
            raise ValueError("lora_alpha and alpha_pattern must be finite")

    def selects(self, module: str, is_inner: bool) -> bool:
        """Whether peft would adapt the module. It assumes that `target_modules` is set."""
        targets = self.target_modules or ()
        if _matches(self.exclude_modules, module):
            return False
        if isinstance(targets, str):
            return is_inner if targets.lower() == ALL_LINEAR else _matches(targets, module)
        return module in targets or (_matches(targets, module) and self._in_layers(module))

    def rank(self, module: str) -> int:
        return int(_look_up(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _look_up(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _in_layers(self, module: str) -> bool:
        layers, lists = self.layers_to_transform, self.layers_pattern or r"[^.]+"
        if layers == ():
            return True
        choices = lists if isinstance(lists, str) else "|".join(lists)
        found = _match(rf"(?:.*?\.)??(?:{choices})\.(?P<layer>\d+)\..*", module)
        wanted = (layers,) if isinstance(layers, int) else layers
        return found is not None and int(found["layer"]) in wanted


def describe_adapter(adapter: Adapter, modules: Collection[str]) -> dict[str, Any]:
    """Returns the config that makes peft build this adapter in a model with these `modules`."""

    def alpha(name: str) -> float:
        value = round(float(adapter[name].scale) * adapter[name].rank, 10)
        return int(value) if value.is_integer() else value

    def settings(key: str, patterns: str, values: dict[str, float]) -> dict[str, Any]:
        usual = Counter(values.values()).most_common(1)[0][0]
        return {key: usual, patterns: {re.escape(n): v for n, v in values.items() if v != usual}}

    # People expect short names such as "q_proj", so those are used unless they match too much.
    endings = tuple(sorted({name.rpartition(".")[2] for name in adapter}))
    exact = {name for name in modules if _matches(endings, name)} == adapter.keys()
    return {
        "peft_type": "LORA",
        "target_modules": list(endings) if exact else sorted(adapter),
        **settings("r", "rank_pattern", {name: lora.rank for name, lora in adapter.items()}),
        **settings("lora_alpha", "alpha_pattern", {name: alpha(name) for name in adapter}),
    }


def _matches(names: Names, module: str) -> bool:
    if isinstance(names, str):
        return _match(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names)


def _look_up(patterns: Mapping[str, float], module: str, default: float) -> float:
    found = (value for key, value in patterns.items() if _match(rf"(.*\.)?({key})", module))
    return next(found, patterns.get(module, default))


def _match(pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise JaxllmError(f"{brief(pattern)} is not a regular expression: {error}") from None
