"""Bounds the work that comes before the engine: reading, parsing, tokenizing and compiling.

Bodies queue in lanes by size, so that large ones wait for each other and never delay small ones.
"""

import asyncio
import contextlib
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from litestar.exceptions.http_exceptions import RequestEntityTooLarge
from litestar.types import ASGIApp, Receive, Scope, Send

from jaxllm import host
from jaxllm.api.http import access
from jaxllm.api.http.transport import HttpRequest, while_connected
from jaxllm.api.jobs.bodies import MAX_BODY_BYTES
from jaxllm.errors import OverloadError, RequestError

T = TypeVar("T")

SMALL_BODY_BYTES, MEDIUM_BODY_BYTES = 32 << 10, 1 << 20
# The limit on the bodies in one lane, counted from their first byte until they are done.
MOST_HELD_BYTES = 256 << 20
# While the engine is busy, a client's work that gives the engine nothing to do gets only SHARE of
# the time. The client may save up BURST_SECONDS of it, and never waits longer than LONGEST_REST.
SHARE, BURST_SECONDS, LONGEST_REST = 0.02, 0.1, 30
BRIEF_SECONDS = 0.25  # nearly all work takes less
TURN_SECONDS = 0.01  # of work on the loop, before it attends to its sockets again
POSTS_A_TURN = 8


def paced(app: ASGIApp) -> ASGIApp:
    """Starts a few POST requests in each turn of the loop, so that /health passes a burst."""
    gate = asyncio.Semaphore(POSTS_A_TURN)

    async def enter(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            await gate.acquire()
            asyncio.get_running_loop().call_soon(gate.release)
        await app(scope, receive, send)

    return enter


@dataclass
class _Client:
    """One API key at one address. The time that it wastes delays only its own later requests."""

    turns: asyncio.Semaphore
    num_requests: int = 0  # waiting or running
    # When the client may next have a turn. The routes that generate have their own entry, so that
    # heavy use of /tokenize does not delay them.
    rests_until: dict[bool, float] = field(default_factory=dict)


class Lane:
    """Runs a few pieces of work at a time, each on a thread."""

    def __init__(
        self, threads: int, per_client: int, is_busy: Callable[[], bool] = lambda: False
    ) -> None:
        """A client gets at most `per_client` threads, and is throttled only while `is_busy`."""
        self._free = asyncio.Semaphore(threads)
        self._per_client, self._is_busy = per_client, is_busy
        # Threads are reused, since glibc keeps tens of MB for each that has parsed a large body.
        self._threads = ThreadPoolExecutor(threads, "jaxllm-intake")
        self._held_bytes = 0
        self._clients: dict[tuple[bytes, str], _Client] = {}

    def hold(self, count: int) -> None:
        if self._held_bytes + count > MOST_HELD_BYTES:
            raise OverloadError(
                "the server is full: too many requests of this size are waiting to be read; "
                "try again"
            )
        self._held_bytes += count

    def release(self, count: int) -> None:
        self._held_bytes -= count

    async def run(self, http: HttpRequest, work: Callable[[], T], generates: bool = True) -> T:
        """Runs `work` on a thread when the client's turn comes.

        The time counts as wasted if the request is refused, or if its route is not one that
        `generates`. Other work needs no throttle, since the engine sets its pace.
        """
        with self._client(http) as client:
            if self._free.locked() or client.turns.locked() or self._rests(client, generates):
                await while_connected(http, self._take_turn(client, generates))
            else:
                await self._take_turn(client, generates)
            start, wasted = time.monotonic(), True
            try:
                result = await asyncio.wrap_future(self._threads.submit(_tidily, work))
                wasted = not generates
                return result
            finally:
                self._free.release()
                client.turns.release()
                if wasted and self._is_busy():
                    now, saved = time.monotonic(), start - BURST_SECONDS / SHARE
                    since = max(client.rests_until.get(generates, saved), saved)
                    until = since + (now - start) / SHARE
                    client.rests_until[generates] = min(until, now + LONGEST_REST)

    @contextlib.contextmanager
    def _client(self, http: HttpRequest) -> Iterator[_Client]:
        """Finds a request's client, and forgets the clients that are idle and owe no time."""
        long_ago = time.monotonic() - BURST_SECONDS / SHARE
        self._clients = {
            name: client
            for name, client in self._clients.items()
            if client.num_requests or max(client.rests_until.values(), default=long_ago) > long_ago
        }
        name = access.caller(http), http.client.host if http.client else ""
        client = self._clients.setdefault(name, _Client(asyncio.Semaphore(self._per_client)))
        client.num_requests += 1
        try:
            yield client
        finally:
            client.num_requests -= 1

    def _rests(self, client: _Client, generates: bool) -> bool:
        return time.monotonic() < client.rests_until.get(generates, -math.inf) and self._is_busy()

    async def _take_turn(self, client: _Client, generates: bool) -> None:
        await client.turns.acquire()
        while self._rests(client, generates):
            client.turns.release()
            await asyncio.sleep(0.1)
            await client.turns.acquire()
        try:
            await self._free.acquire()
        except asyncio.CancelledError:
            client.turns.release()
            raise


def _tidily(work: Callable[[], T]) -> T:
    """Runs `work`, and then releases the memory that it took."""
    start = time.monotonic()
    try:
        return work()
    except RequestError as error:
        # The error ends up in a cycle, and would keep the parsed body until a full collection.
        for raised in filter(None, (error, error.__context__)):
            traceback.clear_frames(raised.__traceback__)
        raise
    finally:
        if time.monotonic() - start > BRIEF_SECONDS:
            host.trim_heap()


@dataclass
class Upload:
    data: bytes
    lane: Lane | None  # None if it is small enough to be parsed on the loop


class Lanes:
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self.medium, self._large = Lane(6, 2, is_busy), Lane(1, 1, is_busy)
        self._small = Lane(32, 16)
        self._brief: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()

    @contextlib.asynccontextmanager
    async def read(self, http: HttpRequest) -> AsyncIterator[Upload]:
        """The body counts against its lane's limit until the block ends."""
        upload, parts, size, held = Upload(b"", None), [], 0, 0
        try:
            declared = http.content_length or 0
            async for part in http.stream():
                parts.append(part)
                size += len(part)
                lane = self._lane_for(max(size, declared))
                if upload.lane and lane is not upload.lane:
                    upload.lane.release(held)
                    held = 0
                upload.lane = lane
                if lane:
                    lane.hold(size - held)
                    held = size
            upload.data = b"".join(parts)
            parts.clear()
            yield upload
        except RequestEntityTooLarge:
            raise RequestEntityTooLarge(f"the body is over {MAX_BODY_BYTES >> 20} MiB") from None
        finally:
            parts.clear()
            upload.data = b""
            if upload.lane:
                upload.lane.release(held)

    async def run_small(self, http: HttpRequest, work: Callable[[], T]) -> T:
        """Runs the work for a small body that may take long, such as one with a grammar.

        Ordinary requests look the same, so this lane throttles nobody. Instead, a thread that does
        take long gets a low priority. That is safe, since a grammar is compiled without the GIL.
        """
        loop, working = asyncio.get_running_loop(), set[int]()

        def give_way() -> None:
            for thread_id in working.copy():
                host.lower_priority(thread_id)

        def watched() -> T:
            working.add(threading.get_native_id())
            loop.call_soon_threadsafe(loop.call_later, BRIEF_SECONDS, give_way)
            try:
                return work()
            finally:
                working.clear()

        def apart() -> T:
            with ThreadPoolExecutor(1) as thread:  # a new one, as a priority cannot be raised again
                return thread.submit(watched).result()

        self._small.hold(SMALL_BODY_BYTES)
        try:
            return await self._small.run(http, apart)
        finally:
            self._small.release(SMALL_BODY_BYTES)

    def on_loop(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Runs brief work on the event loop. A burst is spread over many turns of the loop."""
        loop = asyncio.get_running_loop()
        if not self._brief:
            loop.call_soon(self._work_for_a_turn)
        self._brief.append((work, loop.create_future()))
        return self._brief[-1][1]

    def _work_for_a_turn(self) -> None:
        end = time.monotonic() + TURN_SECONDS
        while self._brief and time.monotonic() < end:
            work, future = self._brief.popleft()
            if not future.cancelled():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
                except BaseException as error:  # a panic in a Rust library is no Exception
                    future.set_exception(RuntimeError(error))
        if self._brief:
            asyncio.get_running_loop().call_soon(self._work_for_a_turn)

    def _lane_for(self, size: int) -> Lane | None:
        if size <= SMALL_BODY_BYTES:
            return None
        return self.medium if size <= MEDIUM_BODY_BYTES else self._large
