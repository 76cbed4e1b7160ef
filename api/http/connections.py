"""Accepts connections, and drops those whose clients neither finish a request nor read a reply."""

import asyncio
import contextlib
import errno
import functools
import logging
import math
import resource
import socket
import ssl
import time
from collections.abc import Callable, Collection
from typing import Any, cast

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from jaxllm.api.errors import Failure
from jaxllm.api.http.outbox import Outlet

log = logging.getLogger(__name__)

MOST_FILES = 65_536  # the soft `ulimit -n` is raised to this, if the hard limit allows
SPARE_FILES = 64  # for the process's own files, and for the connections that are being refused
MOST_REFUSING = 32
REFUSAL_SECONDS = 1  # for a refused client to send its request and read the answer
HANDSHAKE_SECONDS = 10  # for TLS
PAUSE_SECONDS = 0.02  # before accepting again, when no file is left
WARNING_SECONDS = 10  # between two warnings that connections are refused

MAX_HEAD_BYTES = 64 << 10  # a request's line and headers
MOST_PIPELINED = 64  # requests that wait on one connection for the replies before theirs
SLOWEST_UPLOAD = 64 << 10  # each time that this many bytes arrive, a request gets a second more
# With more than this in replies that nobody has read for a while, the largest are dropped.
MOST_UNSENT_BYTES, UNSENT_SECONDS = 256 << 20, 5


def raise_file_limit() -> int:
    """Each connection is an open file, and many systems start at 1,024. Returns the new limit."""
    soft, hard = (
        math.inf if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    wanted = min(hard, MOST_FILES)
    while wanted > soft:
        try:
            unchanged = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (int(wanted), unchanged))
            soft = wanted
        except (ValueError, OSError):  # macOS has a lower limit than the hard one says
            wanted //= 2
    return int(min(soft, 2**31))


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with the timeouts and the limit on headers that it lacks."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # When the client began its unfinished request, moved later for the bytes sent since.
        self._sending_since: float | None = time.monotonic()
        self._head_bytes: int | None = None  # while its headers are arriving
        self._last_read = time.monotonic()  # when the client was last seen to read
        self.unsent_bytes = 0

    def data_received(self, data: bytes) -> None:
        if self._sending_since is None:  # even blank lines stop uvicorn's keep-alive timer
            self._sending_since = time.monotonic()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        else:
            self._sending_since += len(data) / SLOWEST_UPLOAD * self._wants_body()
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self._refuse(Failure(431, f"the headers are over {MAX_HEAD_BYTES >> 10} KiB"))
        elif len(self.pipeline) > MOST_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        Outlet(self.transport, self.flow).attach(self.scope)
        self._sending_since, self._head_bytes = time.monotonic(), 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._sending_since = None
        if self.cycle.response_complete:  # it was refused before the last of its body came
            self._sending_since = time.monotonic()

    def resume_writing(self) -> None:
        self._last_read = time.monotonic()
        super().resume_writing()

    def check(self, now: float, timeout: float) -> None:
        """Ends the connection if its client has kept the server waiting for `timeout` seconds."""
        before, self.unsent_bytes = self.unsent_bytes, self.transport.get_write_buffer_size()
        if not before or self.unsent_bytes < before:
            self._last_read = now
        if self.unread_for(now) > timeout:
            log.warning("Dropped a client that read nothing for %g s (--timeout-client)", timeout)
            self.transport.abort()
        elif self._sending_since is not None:
            if self.pipeline or (self.is_answering and not self._wants_body()):
                self._sending_since = now  # the client is waiting for the server
            elif now - self._sending_since > timeout:
                self._refuse(Failure(408, f"the request did not arrive within {timeout:g} s"))

    def unread_for(self, now: float) -> float:
        return now - self._last_read

    @property
    def is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _wants_body(self) -> bool:
        return self.is_answering and self.cycle.more_body

    def _refuse(self, failure: Failure) -> None:
        """Sends an error and closes. An idle connection gets no error, as it asked nothing."""
        unanswered = self._wants_body() or (self._head_bytes is not None and not self.is_answering)
        if unanswered and not self.transport.is_closing():
            self.transport.write(_response(failure))
            if self.cycle:
                self.cycle.disconnected = True
        self.transport.close()


def check_all(connections: Collection[Connection], timeout: float) -> int:
    """Drops the clients that have timed out. Returns how many finished replies are unread."""
    now = time.monotonic()
    for connection in list(connections):
        connection.check(now, timeout)
    behind = [connection for connection in connections if connection.unsent_bytes]
    stalled = [connection for connection in behind if connection.unread_for(now) > UNSENT_SECONDS]
    total = 0
    for connection in sorted(stalled, key=lambda connection: connection.unsent_bytes):
        if (total := total + connection.unsent_bytes) > MOST_UNSENT_BYTES:
            log.warning(
                "Dropped a client: unread replies take over %d MiB", MOST_UNSENT_BYTES >> 20
            )
            connection.transport.abort()
    return sum(not connection.is_answering for connection in behind)


class Acceptor:
    """Accepts all waiting connections at once.

    uvloop takes one in each turn of the loop, which is far too few when streams make turns long,
    and it resets connections in silence when no file is left.
    """

    def __init__(
        self,
        listener: socket.socket,
        make_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Must be called on the event loop."""
        self._listener, self._make_protocol, self._tls = listener, make_protocol, tls
        self._file_limit = raise_file_limit()
        self._first_spare = max(self._file_limit - SPARE_FILES, self._file_limit // 2)
        self._starting: set[asyncio.Task[Any]] = set()
        self._refusing: set[socket.socket] = set()
        self._warned = -math.inf
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._resuming = self._loop.call_later(0, self._resume)

    def close(self) -> None:
        self._resuming.cancel()
        self._loop.remove_reader(self._listener)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        while len(self._refusing) < MOST_REFUSING:
            try:
                client, _ = self._listener.accept()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    return  # none is left, or this one has gone
                self._warn()
                break
            if client.fileno() < self._first_spare:  # a new file gets the lowest free number
                self._start(client, self._make_protocol)
            else:
                self._warn()
                self._refusing.add(client)
                self._start(client, functools.partial(_Refusal, self._refusing, client))
        self._loop.remove_reader(self._listener)
        self._resuming = self._loop.call_later(PAUSE_SECONDS, self._resume)

    def _start(self, client: socket.socket, make: Callable[[], asyncio.Protocol]) -> None:
        async def start() -> None:
            patience = REFUSAL_SECONDS if client in self._refusing else HANDSHAKE_SECONDS
            try:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._loop.connect_accepted_socket(
                    make,
                    client,
                    ssl=self._tls,
                    ssl_handshake_timeout=patience if self._tls else None,
                )
            except OSError:  # the client has gone, or has failed its handshake
                client.close()
                self._refusing.discard(client)

        task = self._loop.create_task(start())
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)

    def _warn(self) -> None:
        if time.monotonic() > self._warned + WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                f"New connections are being refused: each is an open file, and the limit on those "
                f"is {self._file_limit:,}. To serve more, raise it with `ulimit -n`."
            )


class _Refusal(asyncio.Protocol):
    """Answers 503 to whatever comes. Closing with a request unread would reset the connection."""

    def __init__(self, refusing: set[socket.socket], client: socket.socket) -> None:
        self._refusing, self._client = refusing, client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._answered = False
        self._timer = asyncio.get_running_loop().call_later(REFUSAL_SECONDS, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        if not self._answered:
            self._answered = True
            failure = Failure(503, "the server has all the connections that it can hold; try again")
            with contextlib.suppress(OSError):
                self._transport.write(_response(failure))
                if self._transport.can_write_eof():  # TLS cannot
                    self._transport.write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._refusing.discard(self._client)


def _response(failure: Failure) -> bytes:
    body = msgspec.json.encode(failure.for_openai())
    headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
    return STATUS_LINE[failure.status] + headers % len(body) + body
