"""Finds a checkpoint's family by its `model_type`. A family is a subclass of Decoder."""

import pkgutil
import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from jaxllm.errors import ArgumentError, JaxllmError, brief, first_line
from jaxllm.layers.rope import for_text
from jaxllm.models.decoder import Decoder
from jaxllm.models.heads import find_pooling
from jaxllm.ops.backend import Backend

ENTRY_POINTS = "jaxllm.families"
# Each built-in family is the class `Model` of the module with its name, in which - is _.
MODULES = {module.name: module.name for module in pkgutil.iter_modules(__path__)}
MODULES["xlm-roberta"] = MODULES.pop("xlm_roberta")
BUILT_IN = tuple(MODULES)
# The multimodal types, each with the type of its text model.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",  # unless its text_config names another
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3",
    "smolvlm": "llama",
}
_registered: dict[str, type[Decoder]] = {}


def register(model_type: str, family: type[Decoder]) -> None:
    """Makes `family` the one for checkpoints of this `model_type`, in this process."""
    if not (isinstance(family, type) and issubclass(family, Decoder)):
        raise ArgumentError(
            f"the family for {model_type!r} is {family!r}; expected a Decoder class"
        )
    _registered[model_type] = family


def text_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the model that is served: of a multimodal one, its text tower."""
    model_type = str(fields.get("model_type"))
    if model_type not in MULTIMODAL or not isinstance(fields.get("text_config"), dict):
        return dict(fields)
    shared = ["dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"]
    shared += "quantization_config", "compression_config"
    shared += "id2label", "num_labels", "problem_type"
    outer = {key: fields[key] for key in shared if fields.get(key) is not None}
    text, text_type = fields["text_config"], MULTIMODAL[model_type]
    if model_type == "mistral3":
        text_type = str(text.get("model_type", text_type))
    if model_type == "qwen3_vl":
        text = for_text(text)
    names = fields.get("architectures")
    if not names or (isinstance(names, list) and "ForConditionalGeneration" in str(names[0])):
        names = [f"{_class_prefix(text_type)}ForCausalLM"]
    return {**text, **outer, "model_type": text_type, "architectures": names}


def _class_prefix(model_type: str) -> str:
    """How the names of transformers' classes begin: qwen3_5_moe_text has Qwen3_5Moe."""
    return re.sub(r"(?:^|_)([a-z])", lambda m: m[1].upper(), model_type.removesuffix("_text"))


def build_model(fields: Mapping[str, Any], backend: Backend) -> Decoder:
    """Builds the model that a config.json describes."""
    fields = text_fields(fields)
    family = _find(fields.get("model_type"), "auto_map" in fields)
    model = family(family.CONFIG.read(fields), backend)
    return model.with_config(pooling=find_pooling(model, fields))


def _find(model_type: Any, has_code: bool) -> type[Decoder]:
    name = str(model_type)
    if name in BUILT_IN and name not in _registered:
        register(name, pkgutil.resolve_name(f"{__name__}.{MODULES[name]}:Model"))
    if name in _registered:
        return _registered[name]
    outside = entry_points(group=ENTRY_POINTS)
    if name not in outside.names:
        code = "jaxllm never runs a checkpoint's own code; " if has_code else ""
        raise JaxllmError(
            f"config.json has model_type {brief(model_type)}, an architecture that is not "
            f"supported; {code}supported: "
            f"{', '.join(sorted({*BUILT_IN, *MULTIMODAL, *_registered, *outside.names}))}"
        )
    try:
        register(name, outside[name].load())
    except Exception as error:
        message = f"cannot load {outside[name].value}, the family for {name!r}: {first_line(error)}"
        raise JaxllmError(message) from error
    return _registered[name]
