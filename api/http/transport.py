"""Sends a reply as server-sent events or as one body, and notices when the client has left."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from litestar import Request, Response
from litestar.background_tasks import BackgroundTask
from litestar.exceptions import HTTPException
from litestar.response import Stream

HttpRequest = Request[Any, Any, Any]
CLIENT_LEFT = 499

T = TypeVar("T")


def event_stream(events: AsyncIterator[bytes], *on_close: Callable[[], None]) -> Response[Any]:
    """Streams server-sent events. Litestar's own class writes CRLF, which some clients reject."""

    # A stream that is cut off while it writes is dropped, not closed, so it cannot clean up.
    async def close() -> None:
        for callback in on_close:
            callback()

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Stream(
        events, media_type="text/event-stream", headers=headers, background=BackgroundTask(close)
    )


def encode_in_pieces(reply: dict[str, Any]) -> bytes:
    """Encodes each choice or item in a call of its own, since msgspec holds the GIL throughout."""
    pieces = {
        name: [msgspec.Raw(msgspec.json.encode(item)) for item in items]
        for name, items in reply.items()
        if isinstance(items, list) and items and isinstance(items[0], dict)
    }
    return msgspec.json.encode(reply | pieces)


async def while_connected(request: HttpRequest, awaited: Coroutine[Any, Any, T]) -> T:
    """Awaits a coroutine, and cancels it if the client leaves, which Litestar does not do."""
    work, watch = asyncio.create_task(awaited), asyncio.create_task(_disconnect(request))
    try:
        await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise HTTPException("the client has left", status_code=CLIENT_LEFT)
        return work.result()
    finally:
        work.cancel()
        watch.cancel()


async def _disconnect(request: HttpRequest) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
