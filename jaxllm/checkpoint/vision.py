"""Finds a multimodal checkpoint's vision tower, and the settings of its image processor."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.tensors import may_store
from jaxllm.errors import JaxllmError, brief
from jaxllm.files import read_json
from jaxllm.models.decoder import Decoder
from jaxllm.models.vision import vision_type
from jaxllm.models.vision.tower import VisionConfig

log = logging.getLogger(__name__)

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


def read_vision(
    source: Source, model: Decoder, overrides: Mapping[str, Any], has_weights: bool = True
) -> VisionConfig | None:
    """`overrides` are --mm-processor-kwargs. An unusable tower is left out, with a warning."""
    whole = read_json(source.folder / "config.json")
    kind = vision_type(whole)
    if kind is None or model.config.pooling:
        return None
    if unknown := overrides.keys() - kind.PROCESSOR.settings():
        raise JaxllmError(
            f"--mm-processor-kwargs has {brief(min(unknown))}; this model's settings are "
            f"{', '.join(kind.PROCESSOR.settings())}"
        )
    try:
        settings = _processor_settings(source)
        vision = kind.read_whole(whole, model.config, settings)
        if has_weights and not may_store(source, rf"^(model\.)?{kind.TOWER.TENSORS}"):
            raise JaxllmError("the checkpoint lacks its vision tower's tensors")
    except JaxllmError as error:
        log.warning("Only text is served, and no images: %s", error)
        return None
    return kind.read_whole(whole, model.config, settings | {**overrides}) if overrides else vision


def _processor_settings(source: Source) -> dict[str, Any]:
    """transformers 5 saves them in a section of the second file, and earlier ones in the first."""
    own, outer = (read_json(source.folder / n) if source.fetch(n) else {} for n in PROCESSOR_FILES)
    if isinstance(section := outer.get("image_processor"), dict):
        own = section
    if not own:
        raise JaxllmError(f"the checkpoint has no {PROCESSOR_FILES[0]}")
    return {key: value for key, value in outer.items() if key.endswith("_token")} | own
