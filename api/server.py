"""Runs the app under uvicorn, on a socket that is bound before the model loads."""

import asyncio
import contextlib
import errno
import logging
import math
import socket
import time
from collections.abc import Iterator
from types import FrameType

import uvicorn

from jaxllm.api.app import create_app
from jaxllm.engine.background import BackgroundEngine
from jaxllm.engine.engine import Engine
from jaxllm.errors import EngineError, JaxllmError

log = logging.getLogger(__name__)

BACKLOG = 2048
DRAIN_SECONDS = 10  # how long running requests may go on after a signal to stop


def bind(host: str, port: int) -> socket.socket:
    """Claims the port but does not listen yet, so connections are refused until all is ready."""
    with _explained(host, port):
        if not 0 <= port < 2**16:
            raise OSError(errno.EINVAL, "a port is a number from 0 to 65535")
        addresses = socket.getaddrinfo(
            host or None, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE
        )
        family, kind, protocol, _, address = min(addresses, key=lambda a: a[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


class Server(uvicorn.Server):
    def __init__(
        self, engine: Engine, model_name: str, listener: socket.socket, keep_alive: int
    ) -> None:
        self._engine = BackgroundEngine(engine)
        self._model_name = model_name
        self._listener = listener
        self._out_of_time = EngineError("the server is shutting down")
        self._deadline = math.inf
        config = uvicorn.Config(
            create_app(self._engine, model_name),
            backlog=BACKLOG,
            timeout_keep_alive=keep_alive,
            timeout_graceful_shutdown=DRAIN_SECONDS + 5,  # for clients that have stopped reading
            log_config=None,
            access_log=False,
            ws="none",
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        """Raises if it was the engine's failure that stopped it."""
        host, port = self._listener.getsockname()[:2]
        with _explained(host, port):
            self._listener.listen(BACKLOG)
        host = f"[{host}]" if ":" in host else host
        log.info("Serving %s at http://%s:%d/v1", self._model_name, host, port)
        self.run([self._listener])
        if self._engine.failure and self._engine.failure is not self._out_of_time:
            raise self._engine.failure

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:  # a second signal ends the requests, with an error that says why
            self._deadline = 0
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._deadline = min(self._deadline, time.monotonic() + DRAIN_SECONDS)
        if self.server_state.tasks and not self._engine.failure:
            log.info("Running requests have %d s to finish; Ctrl-C ends them now", DRAIN_SECONDS)
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and time.monotonic() < self._deadline:
            await asyncio.sleep(0.05)
        self._engine.fail(self._engine.failure or self._out_of_time)
        await closing


@contextlib.contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise JaxllmError(f"--host {host!r} is not an address or a host name") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} on {host} is already in use; choose another with --port"
        else:
            message = f"cannot listen on {host}, port {port}: {error.strerror}"
        raise JaxllmError(message) from None
