"""The folder in which jaxllm keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns the folder's path. The folder may not exist, or may be read-only."""
    given = os.environ.get("VLLM_CACHE_ROOT") or os.environ.get("XDG_CACHE_HOME")
    caches = Path(given or Path.home() / ".cache")
    return Path(os.environ.get("JAXLLM_CACHE_DIR") or caches / "jaxllm")
