"""Sends a reply as server-sent events or as one body, and notices when the client has left."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import msgspec
from litestar import Request, Response
from litestar.background_tasks import BackgroundTask
from litestar.response import Stream

HttpRequest = Request[Any, Any, Any]
CLIENT_LEFT = 499


def event_stream(
    batches: AsyncIterator[list[Any]], named: bool, on_close: Callable[[], None]
) -> Response[Any]:
    """Litestar's own ServerSentEvent ends lines with CRLF, which some clients never parse."""

    async def events() -> AsyncIterator[bytes]:
        async for payloads in batches:
            if payloads:
                yield b"".join([_event(payload, named) for payload in payloads])
        if not named:
            yield b"data: [DONE]\n\n"

    # A stream that is cut off while it writes is dropped, not closed, so it cannot clean up.
    async def close() -> None:
        on_close()

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Stream(
        events(), media_type="text/event-stream", headers=headers, background=BackgroundTask(close)
    )


async def while_connected(request: HttpRequest, body: Coroutine[Any, Any, Any]) -> Response[Any]:
    """Awaits `body`, but cancels it if the client leaves, which Litestar would not."""
    work, watch = asyncio.create_task(body), asyncio.create_task(_disconnect(request))
    try:
        await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        return Response(work.result()) if work.done() else Response(b"", status_code=CLIENT_LEFT)
    finally:
        work.cancel()
        watch.cancel()


async def _disconnect(request: HttpRequest) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _event(payload: Any, named: bool) -> bytes:
    data = b"data: " + msgspec.json.encode(payload) + b"\n\n"
    return f"event: {payload['type']}\n".encode() + data if named else data
