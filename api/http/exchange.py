"""What surrounds every request: its id, the root path, and a report once it has been answered."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from litestar.types import ASGIApp

from jaxllm.api.http.readiness import Readiness
from jaxllm.api.http.transport import CLIENT_LEFT, HttpRequest
from jaxllm.request.request import Request

log = logging.getLogger(__name__)

PLAIN_ID = re.compile(rb"[\w.:/=+-]{1,128}")  # a client's own id is kept if it is safe to log
ID_HEADERS = b"x-request-id", b"request-id"  # OpenAI's clients read one, and Anthropic's the other


@dataclass(slots=True)
class Exchange:
    """One HTTP request and its answer."""

    id: str
    path: str
    headers: Sequence[tuple[bytes, bytes]]
    start: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    requests: Sequence[Request] = ()  # what it gave the engine

    @staticmethod
    def of(http: HttpRequest) -> "Exchange":
        exchange: Exchange = http.state["exchange"]
        return exchange

    @property
    def outcome(self) -> str:
        """A stream's status is sent before it can fail."""
        reasons = {request.finish_reason or "abort" for request in self.requests}
        return "failed" if "error" in reasons else "aborted" if "abort" in reasons else ""


Observer = Callable[[Exchange], None]


def observed(
    app: ASGIApp, root_path: str, readiness: Readiness, observers: Sequence[Observer]
) -> ASGIApp:
    """The observers get each POST request once it has been answered."""

    async def enter(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        if root_path and f"{scope['path']}/".startswith(f"{root_path}/"):
            scope["path"] = scope["path"].removeprefix(root_path) or "/"
        given = next((value for name, value in scope["headers"] if name == ID_HEADERS[0]), b"")
        key = given.decode() if PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        exchange = scope["state"]["exchange"] = Exchange(key, scope["path"], scope["headers"])

        async def send_with_id(message: Any) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                added = [(name, key.encode()) for name in ID_HEADERS]
                # A connection that is closed while idle can lose a request that was on its way.
                added += [(b"connection", b"close")] * readiness.is_leaving
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            for observer in observers if scope["method"] == "POST" else ():
                observer(exchange)
            exchange.requests = ()  # an idle connection keeps its last scope

    return enter


def log_access(exchange: Exchange) -> None:
    facts = [f"{exchange.status} in {time.monotonic() - exchange.start:.2f} s", exchange.outcome]
    if requests := exchange.requests:
        facts.append(f"{sum(len(request.prompt) for request in requests)} tokens in")
        facts.append(f"{sum(request.num_generated for request in requests)} out")
    summary = ", ".join(filter(None, facts))
    log.info("Request %s: POST %.100r %s", exchange.id, exchange.path, summary)
