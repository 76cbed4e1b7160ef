"""Finds a checkpoint's family by its `model_type`. A family's module has `DEFAULTS` and `Layer`."""

from collections.abc import Mapping
from typing import Any

from jaxllm.errors import JaxllmError
from jaxllm.models import llama, olmo2
from jaxllm.models.config import read_config
from jaxllm.models.decoder import Decoder
from jaxllm.ops.backend import Backend

FAMILIES = {"llama": llama, "olmo2": olmo2}


def build_model(fields: Mapping[str, Any], backend: Backend) -> Decoder:
    """The model that a config.json describes."""
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise JaxllmError(
            f"config.json has model_type {model_type!r}, an architecture that is not supported; "
            f"supported: {', '.join(FAMILIES)}"
        )
    family = FAMILIES[model_type]
    return Decoder(read_config(fields, family.DEFAULTS), family.Layer, backend)
