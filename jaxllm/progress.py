"""Progress bars for the slow parts of start-up."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    """Yields the items under a bar on stderr."""
    # A notebook would keep every frame, so like a log file it gets only the last.
    console = Console(stderr=True, force_jupyter=False, force_terminal=sys.stderr.isatty())
    return track(items, description=description.ljust(15), console=console)
