"""Where a checkpoint's files come from: a folder, or the Hugging Face hub by way of its cache."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from jaxllm.errors import JaxllmError, first_line
from jaxllm.files import read_text

log = logging.getLogger(__name__)

HUB_TIMEOUT = 10  # seconds to wait for the list of files before turning to the cache


class Source(Protocol):
    @property
    def name(self) -> str:
        """What the user called the model."""

    @property
    def folder(self) -> Path:
        """Holds config.json, and every file that has been fetched."""

    def fetch(self, file: str) -> bool:
        """Puts a file in the folder. False if the checkpoint has no such file."""


@dataclass(frozen=True)
class FolderSource:
    name: str
    folder: Path

    def fetch(self, file: str) -> bool:
        return (self.folder / file).is_file()


@dataclass(frozen=True)
class HubSource:
    name: str
    folder: Path  # the cache's snapshot, named for its commit
    files: frozenset[str]  # what the hub offers; nothing, when it cannot be reached
    token: str | None = field(repr=False)

    @classmethod
    def open(cls, name: str, revision: str | None, token: str | None) -> Self:
        """Settles on one commit, so that all files come from the same one."""
        try:
            info = hub.model_info(name, revision=revision, token=token, timeout=HUB_TIMEOUT)
        except hub_errors.HFValidationError:
            raise JaxllmError(f"{name!r} is neither a folder nor a hub id (owner/name)") from None
        except Exception as error:
            cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
            if not isinstance(cached, str):
                raise _explain(error, name, revision) from None
            log.info("Using the cached copy of %s, since the hub did not offer it", name)
            return cls(name, Path(cached).parent, frozenset(), token)
        files = frozenset(sibling.rfilename for sibling in info.siblings or ())
        if "config.json" not in files:
            raise JaxllmError(f"{name} has no config.json; it is not a Hugging Face checkpoint")
        # Asking by the revision's name records its commit in the cache, for starts without the hub.
        return cls(name, _download(name, "config.json", revision, token).parent, files, token)

    def fetch(self, file: str) -> bool:
        if file in self.files:
            _download(self.name, file, self.folder.name, self.token)
        return (self.folder / file).is_file()


def open_source(model: str, revision: str | None = None, token_path: Path | None = None) -> Source:
    """`model` is a folder or a hub id. With no `token_path`, the hub's usual token is used."""
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise JaxllmError(f"{path} has no config.json; give the folder of a Hugging Face model")
        return FolderSource(model, path)
    if path.exists():
        raise JaxllmError(f"{path} is a file; give the model's folder, or a hub id")
    if model.startswith((os.sep, ".", "~")):
        raise JaxllmError(f"the folder {path} does not exist")
    token = read_text(token_path).strip() if token_path else None
    if token is not None and not (token.isascii() and len(token.split()) == 1):
        raise JaxllmError(f"{token_path} must hold a Hugging Face token and nothing else")
    return HubSource.open(model, revision, token)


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
