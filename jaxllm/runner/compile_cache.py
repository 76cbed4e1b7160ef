"""Keeps the engine's compiled programs on disk, so that later starts skip the compiler."""

import contextlib
import glob
import logging
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.checkpoint.user_cache import cache_folder
from jaxllm.errors import first_line

log = logging.getLogger(__name__)

_bypassing = ContextVar("bypassing", default=False)
_failures: list[Exception] = []  # of writing, which are reported in one line


@contextlib.contextmanager
def persistent_compile_cache() -> Iterator[None]:
    """Turns JAX's cache on inside the block only, in the user's own folder if they have set one."""
    folder = jax.config.values["jax_compilation_cache_dir"] or _default_folder()
    settings = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_traceback_in_locations_limit": 0,  # which would be in every line of a GPU kernel
    }
    before = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        with _repairing(folder):
            yield
    finally:
        _apply(before)


@contextlib.contextmanager
def bypassing_jax_cache() -> Iterator[None]:
    """Inside `persistent_compile_cache`, has this thread compile without JAX's cache."""
    token = _bypassing.set(True)
    try:
        yield
    finally:
        _bypassing.reset(token)


def note_failure(error: Exception) -> None:
    """For a program that could not be kept."""
    _failures.append(error)


@contextlib.contextmanager
def _repairing(folder: str | None) -> Iterator[None]:
    """JAX writes an entry in place and never replaces one, so a full disk would spoil it for good.

    Here an entry that cannot be read, or could not be written, is deleted.
    """
    read, write = jax_cache.get_executable_and_time, jax_cache.put_executable_and_time

    def delete(key: str) -> None:
        for file in Path(folder).glob(f"{glob.escape(key)}-*") if folder else ():
            with contextlib.suppress(OSError):
                file.unlink()

    def read_or_delete(key: str, *arguments: Any, **named: Any) -> Any:
        try:
            return (None, None) if _bypassing.get() else read(key, *arguments, **named)
        except Exception as error:  # of the file system, the decompressor or XLA
            log.debug("The compiled program %s is replaced: %s", key, error)
            delete(key)
            return None, None

    def write_or_delete(key: str, *arguments: Any, **named: Any) -> None:
        try:
            if not _bypassing.get():
                write(key, *arguments, **named)
        except Exception as error:
            note_failure(error)
            delete(key)

    jax_cache.get_executable_and_time = read_or_delete  # type: ignore[assignment]
    jax_cache.put_executable_and_time = write_or_delete  # type: ignore[assignment]
    try:
        yield
    finally:
        jax_cache.get_executable_and_time, jax_cache.put_executable_and_time = read, write
    if _failures:
        reason = getattr(_failures[0], "strerror", None) or first_line(_failures[0])
        _failures.clear()
        log.warning("Some compiled programs could not be kept in %s: %s", folder, reason)


def _default_folder() -> str | None:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return str(folder)
    log.warning("Cannot write to %s, so compiled programs will not be kept", folder)
    return None


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
