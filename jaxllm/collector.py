"""Python's garbage collector, while JAX is imported and programs are traced."""

import contextlib
import gc
from collections.abc import Iterator

YOUNG_OBJECTS = 100_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Most of what a start creates lives on, and walking it again and again takes a second."""
    young, *older = gc.get_threshold()
    if not 0 < young < YOUNG_OBJECTS:  # it is off, or another block will restore it
        yield
        return
    gc.set_threshold(YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
