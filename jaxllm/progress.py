"""Progress bars for the slow parts of start-up."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    """Yields the items under a bar on stderr."""
    console = Console(stderr=True, force_jupyter=False)  # a notebook's live bar needs widgets
    return track(items, description=description.ljust(15), console=console)
