"""What the Hugging Face cache knows of a repository, for starts without the hub."""

import contextlib
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants


class HubCache:
    """One revision of a repository in the cache.

    Writes may fail silently, since the cache may be read-only.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision or "main"
        self._root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        # The library points a branch at a new commit with its first file, and forgets the old one.
        self._history = self._root / ".jaxllm" / f"{quote(self._revision, safe='')}.commits"

    def snapshots(self) -> list[Path]:
        """Returns the folders of the commits that the revision has pointed to, newest first."""
        named = _words(self._root / "refs" / self._revision) or [self._revision]
        commits = dict.fromkeys([*named, *reversed(_words(self._history))])
        return [self._root / "snapshots" / commit for commit in commits]

    def remember_commit(self) -> None:
        """Adds the commit that the revision points to now to its history."""
        named = _words(self._root / "refs" / self._revision)
        if named and named != _words(self._history)[-1:]:
            with contextlib.suppress(OSError):
                self._history.parent.mkdir(exist_ok=True)
                with self._history.open("a") as file:
                    file.write(f"{named[0]}\n")

    def is_absent(self, file: str) -> bool:
        """Whether the hub has said that the revision has no such file."""
        known = hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        return known is hub._CACHED_NO_EXIST

    def mark_absent(self, file: str) -> None:
        """Leaves the mark that the library leaves after a 404. The revision must be a commit."""
        mark = self._root / ".no_exist" / self._revision / file
        with contextlib.suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
