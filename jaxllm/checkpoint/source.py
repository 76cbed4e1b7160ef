"""Where a checkpoint's files come from: a folder, or the Hugging Face hub by way of its cache."""

import contextlib
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from jaxllm.checkpoint.hub_cache import HubCache
from jaxllm.errors import JaxllmError, brief, first_line
from jaxllm.files import read_json, read_text

log = logging.getLogger(__name__)

HUB_TIMEOUT = 10  # seconds to wait for the list of files before turning to the cache
CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Nearly every checkpoint has these, so a cache that lacks one is taken to be incomplete.
USUAL = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", INDEX)
PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")  # of a split GGUF file


class Source(Protocol):
    @property
    def name(self) -> str:
        """What the user called the model."""

    @property
    def folder(self) -> Path:
        """The local folder that holds config.json and every file that has been fetched."""

    def fetch(self, file: str) -> bool:
        """Puts a file in the folder. Returns False if the checkpoint has no such file."""

    def listing(self, folder: str) -> set[str]:
        """Returns the file names in one of the checkpoint's folders, fetched or not."""


@dataclass(frozen=True)
class FolderSource:
    name: str
    folder: Path

    def fetch(self, file: str) -> bool:
        path = self.folder / file
        if path.is_symlink() and not path.exists():
            raise JaxllmError(f"{path} is a link to {path.readlink()}, which does not exist")
        return path.is_file()

    def listing(self, folder: str) -> set[str]:
        return {path.name for path in (self.folder / folder).glob("*")}


@dataclass
class HubSource:
    name: str
    folder: Path  # the cache's snapshot, named for its commit
    files: frozenset[str] | None  # what the hub offers, if it has said
    token: str | None = field(repr=False)
    expected: Collection[str]  # files that are never taken to be absent without the hub's word
    unreachable: BaseException | None = None  # why a connection failed, after all its retries

    @classmethod
    def open(
        cls,
        name: str,
        revision: str | None,
        token: str | None,
        first: str = CONFIG,
        weights: Sequence[str] = (),
    ) -> Self:
        """Pins one commit, so that all files come from it, and fetches the file `first`.

        `weights` names the large files, if they are not a model's safetensors. If the hub does not
        answer, the newest complete snapshot in the cache is used.
        """
        cache, info, expected = HubCache(name, revision), None, weights or USUAL
        try:
            info = hub.model_info(name, revision=revision, token=token, timeout=HUB_TIMEOUT)
        except hub_errors.HFValidationError:
            raise JaxllmError(f"{name!r} is neither a folder nor a hub id (owner/name)") from None
        except Exception as error:
            for folder in cache.snapshots():
                needed = first, *(weights or weight_files(folder))
                if all((folder / file).is_file() for file in needed):
                    reason = first_line(error)
                    log.info("Using %s at commit %s, from the cache: %s", name, folder.name, reason)
                    return cls(name, folder, None, token, expected)
        files = frozenset(sibling.rfilename for sibling in info.siblings or ()) if info else None
        if files is not None:
            _check_offer(name, first, files)
        cache.remember_commit()  # which the download is about to replace as the revision's
        try:
            path = Path(hub.hf_hub_download(name, first, revision=revision, token=token))
        except hub_errors.RemoteEntryNotFoundError:
            raise JaxllmError(f"{name} has no {first}") from None
        except Exception as error:
            raise _explain(error, name, revision, first) from None
        cache.remember_commit()
        folder = path.parents[first.count("/")]
        listed = info is not None and info.sha == folder.name
        return cls(name, folder, files if listed else None, token, expected)

    def fetch(self, file: str) -> bool:
        cache = HubCache(self.name, self.folder.name)
        if (self.folder / file).is_file():
            return True
        if self.files is None and cache.is_absent(file):
            return False
        if self.files is not None and file not in self.files:
            cache.mark_absent(file)
            return False
        if self.unreachable is None:
            try:
                hub.hf_hub_download(self.name, file, revision=self.folder.name, token=self.token)
                return True
            except Exception as error:
                if self.files is None and isinstance(error, hub_errors.RemoteEntryNotFoundError):
                    cache.mark_absent(file)
                    return False
                if self.files is not None or not _is_offline(error):
                    raise _explain(error, self.name, None, file) from None
                self.unreachable = error
        # Other programs fill the cache without noting which files a repository does not have.
        if file in self.expected or (file.endswith(".safetensors") and file != SINGLE):
            lacking = "safetensors weights" if file == INDEX else file
            raise _explain(self.unreachable, self.name, None, lacking)
        return False

    def peek(self, file: str) -> Mapping[str, Any] | None:
        """Asks the hub for the tensors' types and shapes, without downloading their file.

        Returns None if the file is already here, or if the hub does not tell.
        """
        if file not in (self.files or ()) or (self.folder / file).is_file():
            return None
        try:
            return hub.parse_safetensors_file_metadata(
                self.name, file, revision=self.folder.name, token=self.token
            ).tensors
        except Exception:  # the download will be retried, and its error explained
            return None

    def listing(self, folder: str) -> set[str]:
        offered = {path.name for path in map(Path, self.files or ()) if path.parent == Path(folder)}
        return offered | {path.name for path in (self.folder / folder).glob("*")}


def open_source(model: str, revision: str | None = None, token_path: Path | None = None) -> Source:
    """Opens `model`, a folder or a hub id.

    Without a `token_path`, the hub library's usual token is used.
    """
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
    """Returns the source of a GGUF file and its name there, or None for any other model.

    A GGUF file is given by its path, or as `owner/name:file` on the hub.
    """
    path, named = Path(model).expanduser(), model.lower().endswith(".gguf")
    if path.exists():
        is_gguf = path.is_file() and (named or _starts_as_gguf(path))
        return (FolderSource(model, path.parent), path.name) if is_gguf else None
    if on_hub := re.fullmatch(r"(\w[\w.-]*/[\w.-]+):(.*)", model):
        (name, file), token = on_hub.groups(), read_token(token_path)
        return HubSource.open(name, revision, token, file, split_parts(file)), file
    if named:
        raise JaxllmError(f"the file {path} does not exist; one on the hub is owner/name:file.gguf")
    return None


def read_index(folder: Path) -> dict[str, str]:
    """Returns the name of the shard file that holds each tensor."""
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise JaxllmError(f"{folder / INDEX} has no weight_map of tensor names to files")
    for shard in set(shards.values()):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise JaxllmError(f"{INDEX} names the shard {brief(shard)}, outside the checkpoint")
    return shards


def weight_files(folder: Path) -> list[str]:
    """Lists the files that a model in this folder needs for its weights, even missing ones."""
    if not (folder / SINGLE).is_file():
        with contextlib.suppress(JaxllmError):
            return [INDEX, *sorted(set(read_index(folder).values()))]
    return [SINGLE]


def split_parts(file: str) -> list[str]:
    """Returns the names of all the parts of a GGUF file, given the name of any one."""
    count = int(match[1]) if (match := PART.search(file)) else 0
    return [PART.sub(f"-{n + 1:05}-of-{count:05}.gguf", file) for n in range(count)] or [file]


def _starts_as_gguf(path: Path) -> bool:
    """Checks the file's magic bytes, since some programs drop the .gguf suffix."""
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


def _check_offer(name: str, first: str, files: Collection[str]) -> None:
    """Raises an error that explains why, if the repository lacks the file `first`."""
    if first == CONFIG:
        _refuse_only_gguf(name, ":", files)
    if first in files:
        return
    if first.endswith("config.json"):
        kind = "a Hugging Face checkpoint" if first == CONFIG else "a PEFT adapter"
        raise JaxllmError(f"{name} has no {first}, so it is not {kind}")
    offered = ", ".join(_gguf_files(files)) or "none"
    raise JaxllmError(f"{name} has no file {first!r}; its GGUF files: {offered}")


def _is_offline(error: Exception) -> bool:
    """Whether the hub gave no answer at all, not even an error."""
    uncached = isinstance(error, hub_errors.LocalEntryNotFoundError)
    return uncached and not isinstance(error.__cause__, hub_errors.HfHubHTTPError)


def _explain(error: BaseException, name: str, revision: str | None, file: str) -> JaxllmError:
    """Turns an error of the hub library into one that names the cause and the way out."""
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
    return JaxllmError(
        f"{name} is not in the cache (it lacks {file:.200}), and cannot be downloaded: "
        f"{first_line(error)}"
    )
