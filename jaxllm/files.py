"""Reads text and JSON files, with errors that name the file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxllm.errors import JaxllmError

#: tokenizer.json cannot list a token twice. Where a GGUF file does, the earlier ones are written
#: with this at their end: a noncharacter, which Unicode sets aside for a program's own use.
REPEAT = "\ufdd0"


def read_bytes(path: Path) -> bytes:
    with _reading(path):
        return path.read_bytes()


def read_text(path: Path) -> str:
    """UTF-8 text, with LF line ends and without a byte-order mark."""
    with _reading(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as empty."""
    # A link to a file that is gone is not an absent file.
    if optional and not path.exists() and not path.is_symlink():
        return {}
    try:
        with _reading(path):
            value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise JaxllmError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise JaxllmError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxllmError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise JaxllmError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
