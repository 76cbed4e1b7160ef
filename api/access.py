"""Who may use the server: API keys, and the origins that browsers may call it from."""

import hashlib
import hmac
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from litestar.config.cors import CORSConfig
from litestar.connection import ASGIConnection
from litestar.exceptions import NotAuthorizedException
from litestar.handlers import BaseRouteHandler

Connection = ASGIConnection[Any, Any, Any, Any]
Guard = Callable[[Connection, BaseRouteHandler], Coroutine[Any, Any, None]]


def key_guards(keys: Sequence[str]) -> list[Guard]:
    """They run before a body is read, on every route that does not say that it is public."""
    digests = list(map(_digest, keys))

    async def guard(connection: Connection, handler: BaseRouteHandler) -> None:
        if handler.opt.get("public"):
            return
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        offered = [connection.headers.get("x-api-key", "")]
        offered += [token] if scheme.lower() == "bearer" else []
        # Digests have one length, so the time taken tells nothing of a key's.
        if not sum(hmac.compare_digest(_digest(o.strip()), d) for o in offered for d in digests):
            raise NotAuthorizedException(
                "the API key is missing or wrong; send it as a Bearer token, or in x-api-key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    return [guard] if keys else []


def cors(origins: Sequence[str]) -> CORSConfig | None:
    allowed = [origin.rstrip("/") for origin in origins]
    return CORSConfig(allow_origins=allowed, expose_headers=["Retry-After"]) if allowed else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
