"""Runs the app under uvicorn, on a socket that is bound before the model loads."""

import contextlib
import errno
import logging
import socket
from collections.abc import Iterator

import uvicorn

from jaxllm.api.app import create_app
from jaxllm.engine.background import BackgroundEngine
from jaxllm.engine.engine import Engine
from jaxllm.errors import JaxllmError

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
        config = uvicorn.Config(
            create_app(self._engine, model_name),
            backlog=BACKLOG,
            timeout_keep_alive=keep_alive,
            timeout_graceful_shutdown=DRAIN_SECONDS,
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
        if self._engine.failure:
            raise self._engine.failure

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.failure is not None


@contextlib.contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} on {host} is already in use; choose another with --port"
        else:
            message = f"cannot listen on {host}, port {port}: {error.strerror}"
        raise JaxllmError(message) from None
