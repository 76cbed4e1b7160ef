"""Reads the text and JSON files that people edit, however their editor saved them."""

import json
from pathlib import Path
from typing import Any

from jaxllm.errors import JaxllmError


def read_text(path: Path) -> str:
    """The text with LF line ends, from UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise JaxllmError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise JaxllmError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise JaxllmError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise JaxllmError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value
