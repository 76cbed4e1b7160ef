"""Where a checkpoint's files come from: a folder, or the Hugging Face hub by way of its cache."""

import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from jaxllm.errors import JaxllmError, first_line
from jaxllm.files import read_text

log = logging.getLogger(__name__)

HUB_TIMEOUT = 10  # seconds to wait for the list of files before turning to the cache
CONFIG = "config.json"
PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")  # of a split GGUF file


class Source(Protocol):
    @property
    def name(self) -> str:
        """What the user called the model."""

    @property
    def folder(self) -> Path:
        """Holds config.json, and every file that has been fetched."""

    def fetch(self, file: str) -> bool:
        """Puts a file in the folder. False if the checkpoint has no such file."""

    def listing(self, folder: str) -> set[str]:
        """The names in one of its folders, fetched or not."""


@dataclass(frozen=True)
class FolderSource:
    name: str
    folder: Path

    def fetch(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def listing(self, folder: str) -> set[str]:
        return {path.name for path in (self.folder / folder).glob("*")}


@dataclass(frozen=True)
class HubSource:
    name: str
    folder: Path  # the cache's snapshot, named for its commit
    files: frozenset[str]  # what the hub offers; nothing, when it cannot be reached
    token: str | None = field(repr=False)

    @classmethod
    def open(cls, name: str, revision: str | None, token: str | None, first: str = CONFIG) -> Self:
        """Settles on one commit, so that all files come from the same one, and fetches `first`."""
        up = first.count("/")
        try:
            info = hub.model_info(name, revision=revision, token=token, timeout=HUB_TIMEOUT)
        except hub_errors.HFValidationError:
            raise JaxllmError(f"{name!r} is neither a folder nor a hub id (owner/name)") from None
        except Exception as error:
            cached = hub.try_to_load_from_cache(name, first, revision=revision)
            if not isinstance(cached, str):
                raise _explain(error, name, revision) from None
            log.info("Using the cached copy of %s, since the hub did not offer it", name)
            return cls(name, Path(cached).parents[up], frozenset(), token)
        files = frozenset(sibling.rfilename for sibling in info.siblings or ())
        if first == CONFIG:
            _refuse_only_gguf(name, ":", files)
            if first not in files:
                raise JaxllmError(f"{name} has no config.json; it is not a Hugging Face checkpoint")
        elif first not in files:
            offered = ", ".join(_gguf_files(files)) or "none"
            raise JaxllmError(f"{name} has no file {first!r}; its GGUF files: {offered}")
        # Asking by the revision's name records its commit in the cache, for starts without the hub.
        return cls(name, _download(name, first, revision, token).parents[up], files, token)

    def fetch(self, file: str) -> bool:
        if file in self.files:
            _download(self.name, file, self.folder.name, self.token)
        return (self.folder / file).is_file()

    def listing(self, folder: str) -> set[str]:
        offered = {path.name for path in map(Path, self.files) if path.parent == Path(folder)}
        return offered | {path.name for path in (self.folder / folder).glob("*")}


def open_source(model: str, revision: str | None = None, token_path: Path | None = None) -> Source:
    """`model` is a folder or a hub id. With no `token_path`, the hub's usual token is used."""
    path = Path(model).expanduser()
    if path.is_dir():
        _refuse_only_gguf(str(path), os.sep, [file.name for file in path.glob("*")])
        if not (path / "config.json").is_file():
            raise JaxllmError(f"{path} has no config.json; give the folder of a Hugging Face model")
        return FolderSource(model, path)
    if path.exists():
        raise JaxllmError(f"{path} is a file; give the model's folder, a .gguf file or a hub id")
    if model.startswith((os.sep, ".", "~")):
        raise JaxllmError(f"the folder {path} does not exist")
    return HubSource.open(model, revision, read_token(token_path))


def find_gguf(
    model: str, revision: str | None, token_path: Path | None
) -> tuple[Source, str] | None:
    """Where a GGUF file lies and its name there, if `model` is one's path, or `owner/name:file`."""
    path, named = Path(model).expanduser(), model.lower().endswith(".gguf")
    if path.exists():
        is_gguf = path.is_file() and (named or _starts_as_gguf(path))
        return (FolderSource(model, path.parent), path.name) if is_gguf else None
    if on_hub := re.fullmatch(r"(\w[\w.-]*/[\w.-]+):(.*)", model):
        name, file = on_hub.groups()
        return HubSource.open(name, revision, read_token(token_path), file), file
    if named:
        raise JaxllmError(f"the file {path} does not exist; one on the hub is owner/name:file.gguf")
    return None


def split_parts(file: str) -> list[str]:
    """All the parts of a GGUF file, from any of them."""
    count = int(match[1]) if (match := PART.search(file)) else 0
    return [PART.sub(f"-{n + 1:05}-of-{count:05}.gguf", file) for n in range(count)] or [file]


def _starts_as_gguf(path: Path) -> bool:
    """Some programs keep their models under other names."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _gguf_files(files: Collection[str]) -> list[str]:
    return sorted({split_parts(file)[0] for file in files if file.lower().endswith(".gguf")})


def _refuse_only_gguf(name: str, separator: str, files: Collection[str]) -> None:
    usable = CONFIG in files and any(file.endswith(".safetensors") for file in files)
    if not usable and (offered := _gguf_files(files)):
        raise JaxllmError(
            f"{name} holds GGUF files; choose one as {name}{separator}FILE, from: "
            f"{', '.join(offered)}"
        )


def read_token(token_path: Path | None) -> str | None:
    token = read_text(token_path).strip() if token_path else None
    if token is not None and not (token.isascii() and len(token.split()) == 1):
        raise JaxllmError(f"{token_path} must hold a Hugging Face token and nothing else")
    return token


def _download(name: str, file: str, revision: str | None, token: str | None) -> Path:
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision, token=token))
    except Exception as error:
        raise _explain(error, name, revision) from None


def _explain(error: BaseException, name: str, revision: str | None) -> JaxllmError:
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None
    log_in = "set HF_TOKEN, run `hf auth login` or pass --hf-token-path"
    if isinstance(error, hub_errors.GatedRepoError):
        return JaxllmError(f"{name} is gated: ask for access on its hub page, then {log_in}")
    if status == 404 and revision and not isinstance(error, hub_errors.RepositoryNotFoundError):
        return JaxllmError(f"{name} has no revision {revision!r}")
    if status in (401, 403, 404):
        return JaxllmError(
            f"{name} is not a folder, and the hub has no such model or refuses access to it: check "
            f"the spelling, and for a private or gated model {log_in}"
        )
    return JaxllmError(f"{name} is not in the cache, and cannot be downloaded: {first_line(error)}")
