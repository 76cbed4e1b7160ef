"""Writes pieces of streamed bodies straight to their connections, a step's worth at a time.

ASGI's `send` is a coroutine, so only a request's own task can call it, through each layer of the
framework. This is an ASGI extension that any callback on the event loop can use.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

from uvicorn.protocols.http.flow_control import FlowControl

EXTENSION = "jaxllm.outlet"


@dataclass(slots=True)
class Outlet:
    """The connection of one request."""

    transport: asyncio.Transport
    flow: FlowControl  # its `write_paused` is set while the client is behind with its reading

    def attach(self, scope: Any) -> None:
        scope.setdefault("extensions", {})[EXTENSION] = {"outlet": self}

    @classmethod
    def of(cls, scope: Any) -> Self:
        outlet: Self = scope["extensions"][EXTENSION]["outlet"]
        return outlet


class Outbox:
    """Holds the pieces until the running callback ends.

    A system call evicts the interpreter from the processor's caches, so making all the pieces and
    then writing them all is faster than taking turns.
    """

    def __init__(self) -> None:
        self._pieces: dict[asyncio.Transport, bytes] = {}

    def put(self, outlet: Outlet, data: bytes) -> None:
        """For a response that has sent its headers with no Content-Length, and is not in `send`.

        The loop runs callbacks in order, so this is written before any task woken later can send.
        """
        pieces, transport = self._pieces, outlet.transport
        if not pieces:
            asyncio.get_running_loop().call_soon(self._write)
        pieces[transport] = pieces[transport] + data if transport in pieces else data

    def _write(self) -> None:
        pieces, self._pieces = self._pieces, {}
        for transport, data in pieces.items():
            if data and not transport.is_closing():  # an empty HTTP chunk would end the body
                transport.write(b"%x\r\n%b\r\n" % (len(data), data))
