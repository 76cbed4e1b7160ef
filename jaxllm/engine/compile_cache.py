"""Keeps the engine's compiled programs on disk, so that later starts skip the compiler."""

import contextlib
import logging
import os
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.checkpoint.user_cache import cache_folder

log = logging.getLogger(__name__)


@contextlib.contextmanager
def persistent_compile_cache() -> Iterator[None]:
    """Turns JAX's cache on inside the block only, in the user's own folder if they have set one."""
    folder = jax.config.values["jax_compilation_cache_dir"] or _default_folder()
    settings = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)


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
