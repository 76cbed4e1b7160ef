"""Writes what a GGUF file says, and what lies beside it, as a checkpoint's folder without weights.

The folder is kept in the user's cache under a hash of all that it is made from.
"""

import atexit
import contextlib
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.gguf import vocabulary
from jaxllm.checkpoint.gguf.config import check_architecture, model_config, sampling_defaults
from jaxllm.checkpoint.gguf.header import Header
from jaxllm.checkpoint.quantized import scheme
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.user_cache import cache_folder
from jaxllm.errors import JaxllmError, first_line
from jaxllm.files import read_bytes, read_json
from jaxllm.layers.config import Fields
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
GENERATION = "generation_config.json"
TEMPLATES = "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"


class Beside:
    """Finds files next to a GGUF file and, on the hub, at the top of its repository."""

    def __init__(self, source: Source, file: str) -> None:
        self._source, self._file = source, Path(file)

    def find(self, *names: str) -> dict[str, Path]:
        found = {}
        for name in names:
            places = (self._file.parent / name).as_posix(), name
            if place := next(filter(self._source.fetch, places), None):
                found[name] = self._source.folder / place
        return found

    def config(self) -> Path | None:
        """Finds the config as candle does: config-xl.json for model-xl.gguf, or config.json."""
        listed = self._source.listing(self._file.parent.as_posix())
        tags = [match[1] for name in listed if (match := re.fullmatch(r"config-(.+)\.json", name))]
        fitting = [tag for tag in tags if f"-{tag}-" in f"-{self._file.stem}-"]
        name = f"config-{max(sorted(fitting), key=len)}.json" if fitting else "config.json"
        return self.find(name).get(name)


def translate(header: Header, beside: Beside) -> Path:
    """Writes the folder unless it is cached, and returns it.

    Error messages call the GGUF file "it", and the caller adds its name.
    """
    config, borrowed = model_config(header), {}
    if config is None:
        if (file := beside.config()) is None:
            raise JaxllmError("it does not describe its model, and no config.json lies beside it")
        config, borrowed = read_json(file), beside.find(GENERATION)
        check_architecture(config.get("model_type"))
        config = {key: value for key, value in config.items() if key not in scheme.KEYS}
    else:
        try:
            build_model(config, XlaBackend())
        except JaxllmError as error:
            raise JaxllmError(str(error).replace("config.json", "its metadata")) from None
    if reason := vocabulary.unsupported_reason(header.metadata):
        borrowed |= beside.find(TOKENIZER, SETTINGS, "special_tokens_map.json", "added_tokens.json")
        if TOKENIZER not in borrowed:
            raise JaxllmError(f"{reason}; put the original model's {TOKENIZER} beside it")
    if not vocabulary.chat_templates(header.metadata):
        borrowed |= beside.find(SETTINGS, *TEMPLATES)

    texts = {name: read_bytes(file) for name, file in borrowed.items()}
    code = [f.read_bytes() for f in resources.files(__package__).iterdir() if f.is_file()]
    key = hashlib.sha256(header.digest + json.dumps([config, list(texts)]).encode())
    for part in *texts.values(), *sorted(code):
        key.update(part)
    settings = read_json(borrowed[SETTINGS]) if SETTINGS in borrowed else {}
    if TOKENIZER not in borrowed:  # the rest would change the file's own tokenizer
        settings = {k: v for k, v in settings.items() if k.endswith(("_token", "chat_template"))}
    generation = read_json(borrowed[GENERATION]) if GENERATION in borrowed else {}
    generation |= sampling_defaults(header)
    name = key.hexdigest()[:32]
    return _keep(name, lambda: _contents(header, config, settings, generation, texts))


def _contents(
    header: Header,
    config: Fields,
    settings: Fields,
    generation: Fields,
    borrowed: Mapping[str, bytes],
) -> dict[str, bytes]:
    """Returns the folder's files. What the GGUF file says overrides the files beside it."""
    words = vocabulary.Vocabulary(header.metadata)
    settings = settings | words.special_tokens()
    if templates := vocabulary.chat_templates(header.metadata):
        only_default = [entry["name"] for entry in templates] == ["default"]
        settings["chat_template"] = templates[0]["template"] if only_default else templates
    made: dict[str, Any] = {"config.json": config | words.special_ids(), SETTINGS: settings}
    if generation:
        made[GENERATION] = generation
    files = {**borrowed, **{name: json.dumps(v, indent=2).encode() for name, v in made.items()}}
    if TOKENIZER not in files:
        files[TOKENIZER] = words.tokenizer_json()
    return files


def _keep(key: str, contents: Callable[[], Mapping[str, bytes]]) -> Path:
    """Returns the cached folder for `key`, or a temporary one if the cache cannot be written."""
    folder = cache_folder().absolute() / "gguf" / key
    with contextlib.suppress(OSError):
        if all((folder / name).is_file() for name in ("config.json", TOKENIZER, SETTINGS)):
            return folder
    files = contents()
    with contextlib.suppress(OSError):
        return _write(files, folder)
    try:  # the cache is read-only, or full
        temporary = tempfile.mkdtemp(prefix="jaxllm-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return _write(files, Path(temporary, key))
    except OSError as error:
        raise JaxllmError(f"cannot write its tokenizer to {folder}: {first_line(error)}") from None


def _write(files: Mapping[str, bytes], folder: Path) -> Path:
    """Writes each file atomically, and config.json last, so that processes may race."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for name in sorted(files, key=lambda name: name == "config.json"):
            staged = Path(staging, "file")
            staged.write_bytes(files[name])
            (folder / name).parent.mkdir(exist_ok=True)
            staged.replace(folder / name)
    return folder
