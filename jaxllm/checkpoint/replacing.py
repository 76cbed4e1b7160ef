"""Puts a checkpoint's files in a folder, all or none, and destroys only an earlier checkpoint."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from jaxllm.errors import JaxllmError, first_line

log = logging.getLogger(__name__)

WRITTEN = "jaxllm.files"  # in the weights' metadata: the digests of the files saved with them


@dataclass(frozen=True)
class Layout:
    """The file names that count as parts of a checkpoint in the target folder."""

    config: str
    weights: Collection[str]  # every such file that the folder has, whole or not
    others: Collection[str]
    is_whole: bool  # whether the folder holds an earlier checkpoint


def weights_metadata(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns safetensors metadata that holds a digest of each of the small files.

    A later save uses it to tell which of them have been edited since.
    """
    digests = {name: _digest(content) for name, content in files.items()}
    return {"format": "pt", WRITTEN: json.dumps(digests)}


@contextlib.contextmanager
def replacing(target: Path, layout: Layout, files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yields a folder to write the weights in, and then moves them and `files` to `target`.

    An earlier checkpoint's config and weights are deleted. Its other files are deleted if a save
    wrote them, and are otherwise renamed, since they may be someone's own work.
    """
    try:
        same = {name for name, content in files.items() if _content(target / name) == content}
        names = dict.fromkeys((layout.config, *layout.weights, *layout.others))
        old = [name for name in names if name not in same and os.path.lexists(target / name)]
        _check_target(target, layout, old, files.keys() - same)
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=".saving-") as temporary:
            staged = Path(temporary)
            for name in files.keys() - same:
                (staged / name).parent.mkdir(exist_ok=True)
                (staged / name).write_bytes(files[name])
            yield staged
            _swap(staged, target, layout, old)
    except (OSError, SafetensorError) as error:
        raise JaxllmError(f"cannot save to {target}: {first_line(error)}") from None


def _check_target(target: Path, layout: Layout, old: list[str], new: Collection[str]) -> None:
    real = target.resolve()
    if any(p.name == "snapshots" and p.parent.name.startswith("models--") for p in real.parents):
        raise JaxllmError(
            f"cannot save to {target}: it is in the Hugging Face cache, where it would pass for "
            "the hub's model; choose another folder"
        )
    if old and not layout.is_whole:
        raise JaxllmError(
            f"cannot save to {target}: it has {', '.join(old[:5])}, and no earlier checkpoint "
            "that they belong to; move them away, or choose another folder"
        )
    for name in (*old, *new):
        if (target / name).is_dir() or not (target / name).parent.resolve().is_relative_to(real):
            raise JaxllmError(
                f"cannot save to {target}: its {name} is a folder, or lies in a link to one; "
                "move it away, or choose another folder"
            )


def _swap(staged: Path, target: Path, layout: Layout, old: list[str]) -> None:
    """Moves the `old` files out of `target`, and the staged ones in.

    A link is moved like a file, so what it points to is not touched.
    """
    new = [path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()]
    for name in new:
        with (staged / name).open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could leave neither checkpoint
    old = list(dict.fromkeys([*old, *(name for name in new if os.path.lexists(target / name))]))
    written = _written(target, layout)
    kept = {
        name: _free_name(target / name)
        for name in old
        if name not in (layout.config, *layout.weights)
        and written.get(name) != _digest(_content(target / name) or b"")
    }
    if len(new) == 1 and set(old) <= set(new) and not kept:
        (staged / new[0]).replace(target / new[0])
        return

    earlier = Path(tempfile.mkdtemp(dir=target, prefix=".earlier-"))
    # The config leaves first and comes last, so a process that is killed here leaves no mixture of
    # two checkpoints that would load.
    config = layout.config
    if config not in new:
        shutil.copyfile(target / config, staged / config)
    leaving = [name for name in dict.fromkeys((config, *old)) if os.path.lexists(target / name)]
    moves = [(target / name, kept.get(name, earlier / name)) for name in leaving]
    moves += [(staged / name, target / name) for name in new if name != config]
    moves.append((staged / config, target / config))
    try:
        _move_all(moves)
    except BaseException:
        if not any(path.is_file() or path.is_symlink() for path in earlier.rglob("*")):
            shutil.rmtree(earlier)
        raise
    shutil.rmtree(earlier, ignore_errors=True)
    for name, path in kept.items():
        log.warning("The earlier %s is not the saved model's, and is kept as %s", name, path)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Makes all of the moves, or undoes them after an error or an interrupt."""
    begun = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, destination))
            source.replace(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                destination.replace(source)
        raise


def _written(target: Path, layout: Layout) -> dict[str, str]:
    """Returns the digests in the earlier weights' metadata, if a save wrote them."""
    for name in layout.weights:
        unreadable = contextlib.suppress(OSError, SafetensorError, KeyError, TypeError, ValueError)
        with unreadable, safe_open(target / name, framework="numpy") as file:
            return dict(json.loads(file.metadata()[WRITTEN]))
    return {}


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
