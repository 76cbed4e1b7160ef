"""Runs the app under uvicorn, on a socket that is bound before the model loads."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import logging
import math
import signal
import socket
import time
from collections.abc import Iterator
from types import FrameType
from typing import cast

import uvicorn

from jaxllm.api.app import create_app
from jaxllm.api.http.connections import Acceptor, Connection, check_all
from jaxllm.api.http.exchange import Observer, log_access, observed
from jaxllm.api.http.lanes import paced
from jaxllm.api.http.readiness import Readiness
from jaxllm.api.http.tls import tls_context
from jaxllm.api.options import ServerOptions
from jaxllm.api.status import StatusLog
from jaxllm.api.tracing import Tracer
from jaxllm.engine.async_engine import BackgroundEngine
from jaxllm.engine.engine import Engine
from jaxllm.errors import EngineError, JaxllmError

log = logging.getLogger(__name__)

BACKLOG = 2048
MOST_IMAGE_BYTES = 2 << 30  # of decoded images, beyond which requests with new ones get status 429
FAREWELL_SECONDS = 1  # for clients to read their error
CHECK_TICKS = 5  # tenths of a second, between two checks of all the connections


def bind(host: str, port: int) -> socket.socket:
    """Claims the port but does not listen yet, so connections are refused until all is ready."""
    with _explained(host, port):
        if not 0 <= port < 2**16:
            raise OSError(errno.EINVAL, "a port is a number from 0 to 65535")
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda a: a[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


class Server(uvicorn.Server):
    failing_seconds = 0.0  # how long /health says 503 between the engine's failure and the exit

    def __init__(
        self,
        engine: Engine,
        model_name: str,
        listener: socket.socket,
        options: ServerOptions,
        tracer: Tracer | None = None,
    ) -> None:
        self._engine = BackgroundEngine(engine, options.max_num_queued_reqs)
        engine.requests.prepare()
        if engine.requests.images:
            engine.requests.images.most_held_bytes = MOST_IMAGE_BYTES
        self._status = None if options.disable_log_stats else StatusLog(engine)
        self._tls, self._tracer = tls_context(options), tracer
        self._readiness = Readiness(options.shutdown_delay)
        self._model_name = model_name
        self._listener = listener
        self._out_of_time = EngineError("the server is shutting down")
        self._closes = math.inf
        self._drain_seconds = options.shutdown_timeout
        self._client_timeout = options.timeout_client
        on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        app = paced(create_app(self._engine, model_name, options, on_loopback, self._readiness))
        observers: list[Observer] = [] if options.disable_uvicorn_access_log else [log_access]
        observers += [tracer.record] if tracer else []
        config = uvicorn.Config(
            observed(app, options.root_path, self._readiness, observers),
            http=Connection,
            timeout_keep_alive=options.timeout_keep_alive,
            log_config=None,
            access_log=False,
            ws="none",
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        """Serves until a signal comes, or until the engine fails, in which case it raises."""
        host, port = self._listener.getsockname()[:2]
        with _explained(host, port):
            self._listener.listen(BACKLOG)
        host = f"[{host}]" if ":" in host else host
        address = f"{'https' if self._tls else 'http'}://{host}:{port}"
        log.info("Chat page: %s/", address)
        log.info("Serving %s at %s/v1", self._model_name, address)
        self.run()
        if self._engine.failure and self._engine.failure is not self._out_of_time:
            raise self._engine.failure

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn is given no socket, and so accepts nothing itself
        connect = functools.partial(Connection, self.config, self.server_state, self.lifespan.state)
        self._acceptor = Acceptor(self._listener, connect, self._tls)

    async def on_tick(self, counter: int) -> bool:
        if self._status:
            self._status.tick()
        if counter % CHECK_TICKS == 0:
            connections = cast(set[Connection], self.server_state.connections)
            self._engine.num_unsent = check_all(connections, self._client_timeout)
        if self._engine.failure:
            self._closes = min(self._closes, time.monotonic() + self.failing_seconds)
        if time.monotonic() >= self._readiness.stops_at and not self.should_exit:
            super().handle_exit(signal.SIGTERM, None)
        return await super().on_tick(counter) or time.monotonic() >= self._closes

    def abandon(self, reason: str) -> None:
        """Fails all requests and stops. Any thread may call it."""
        self._engine.abandon(EngineError(f"the engine has stopped: {reason}"))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM lets a proxy turn away, and then requests finish. Others are urgent."""
        if self.should_exit or self._readiness.is_leaving or sig == signal.SIGINT:
            self._drain_seconds = 0
        elif delay := self._readiness.leave():
            log.info("/ready now says 503, and requests are taken for %g s more", delay)
            return
        if not self.should_exit:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Lets requests finish for a while, then ends them with an error that says why."""
        start = time.monotonic()
        self._acceptor.close()
        self._listener.close()
        if self.server_state.tasks and self._drain_seconds and not self._engine.failure:
            log.info(
                "Running requests have %g s to finish; Ctrl-C ends them now", self._drain_seconds
            )
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and time.monotonic() < start + self._drain_seconds:
            await asyncio.sleep(0.05)
        self._engine.fail(self._engine.failure or self._out_of_time)
        await asyncio.wait([closing], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):  # their clients are not reading
            connection.transport.abort()
        await closing
        if self._tracer:
            self._tracer.close()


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
