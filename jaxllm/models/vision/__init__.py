"""Vision towers, one file for each kind. A file has the tower, its config and its processor."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from jaxllm.models.vision.tower import VisionConfig

# The module for each multimodal `model_type`.
MODULES = {
    **dict.fromkeys(("idefics3", "smolvlm"), "idefics3"),
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), "qwen3_vl"),
    **{name: name for name in ("gemma3", "gemma4", "mistral3")},
}


def vision_type(fields: Mapping[str, Any]) -> type[VisionConfig] | None:
    """Returns None unless config.json describes a vision tower that is implemented."""
    module = MODULES.get(str(fields.get("model_type")))
    if module is None or not isinstance(fields.get("vision_config"), dict):
        return None
    kind: type[VisionConfig] = pkgutil.resolve_name(f"{__name__}.{module}:Vision")
    return kind
