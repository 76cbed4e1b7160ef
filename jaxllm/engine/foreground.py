"""Runs the engine on the caller's own thread, where Ctrl-C may come at any time."""

import contextlib
import signal
import threading
from collections.abc import Generator, Iterator, Sequence

from jaxllm.engine.engine import Engine
from jaxllm.errors import EngineError, first_line
from jaxllm.request.output import Delta
from jaxllm.request.request import Request


def run(engine: Engine, requests: Sequence[Request]) -> Generator[Delta, None, None]:
    """The deltas as they come. Closing it aborts what is unfinished."""
    try:
        with _uninterrupted():
            for request in requests:
                engine.add(request)
        while engine.busy:
            yield from step(engine)
    finally:
        with _uninterrupted():
            for request in requests:
                engine.abort(request)


def step(engine: Engine) -> list[Delta]:
    """Runs the engine until its oldest step has ended."""
    try:
        with _uninterrupted():
            engine.launch()
        engine.wait()
        with _uninterrupted():
            return engine.collect()
    except Exception as error:
        with _uninterrupted():
            engine.recover(error)
        raise EngineError(f"a step failed: {first_line(error)}") from error


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. In mid-launch it would lose the donated cache."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
