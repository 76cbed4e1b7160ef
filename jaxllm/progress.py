"""Progress bars for slow work."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yields the items under a bar on stderr. Unless they have a length, give their `total`."""
    # A notebook would keep every frame, so like a log file it gets only the last.
    console = Console(stderr=True, force_jupyter=False, force_terminal=sys.stderr.isatty())
    return track(items, description=description.ljust(15), total=total, console=console)
