"""Who may use the server: API keys, the pages that may call it, and the names that it goes by."""

import contextlib
import hashlib
import hmac
import ipaddress
from collections.abc import Callable, Coroutine, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

from litestar.config.cors import CORSConfig
from litestar.connection import ASGIConnection
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException
from litestar.handlers import BaseRouteHandler

from jaxllm.api.options import ServerOptions

AnyConnection = ASGIConnection[Any, Any, Any, Any]
Guard = Callable[[AnyConnection, BaseRouteHandler], Coroutine[Any, Any, None]]

# Nobody can register these, so no site on the web goes by them.
LOCAL_HOSTS = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
MOST_QUOTED = 200  # characters of a header, in an error


def guards(options: ServerOptions, on_loopback: bool) -> list[Guard]:
    """The checks that each request must pass before its body is read.

    A site can point its own name at 127.0.0.1 (DNS rebinding), and so pass for the server's own
    origin. If no API key keeps it out, only the Host header reveals it.
    """
    found = []
    if options.allowed_hosts or (on_loopback and not options.api_key):
        found.append(_host_guard([*LOCAL_HOSTS, options.host, *options.allowed_hosts]))
    found.append(_origin_guard(cors(options.allowed_origins)))
    if options.api_key is not None:
        found.append(_key_guard(options.api_key))
    return found


def cors(origins: Sequence[str]) -> CORSConfig | None:
    allowed = [origin.rstrip("/") for origin in origins]
    exposed = ["Retry-After", "X-Request-Id", "Request-Id"]
    return CORSConfig(allow_origins=allowed, expose_headers=exposed) if allowed else None


def caller(connection: AnyConnection) -> bytes:
    """The digest of the key that let this request in. It is empty on a server with no keys."""
    return bytes(connection.state.get("caller", b""))


def _key_guard(keys: Sequence[str]) -> Guard:
    digests = list(map(_digest, keys))

    async def guard(connection: AnyConnection, handler: BaseRouteHandler) -> None:
        if handler.opt.get("public"):
            return
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        offered = [token] if scheme.lower() == "bearer" else []
        offered.append(connection.headers.get("x-api-key", ""))
        # Digests all have one length, so the time taken reveals nothing about a key's length.
        right = [d for o in offered for d in digests if hmac.compare_digest(_digest(o.strip()), d)]
        if not right:
            raise NotAuthorizedException(
                "the API key is missing or wrong; send it as a Bearer token, or in x-api-key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        connection.state["caller"] = right[0]

    return guard


def _origin_guard(allowed: CORSConfig | None) -> Guard:
    """Refuses requests from other sites' pages. CORS alone would only hide the answer."""

    async def guard(connection: AnyConnection, _: BaseRouteHandler) -> None:
        headers = connection.headers
        origin = headers.get("origin", "")
        scheme, _separator, site = origin.lower().partition("://")
        if scheme not in ("http", "https", "null"):  # a program, or a desktop app's own scheme
            return
        host = headers.get("host", "").lower().removesuffix(":443" if scheme == "https" else ":80")
        # No page can set Sec-Fetch-Site, and it survives a proxy that rewrites Host.
        is_own = (site and site == host) or headers.get("sec-fetch-site") == "same-origin"
        if not (is_own or (allowed and allowed.is_origin_allowed(origin))):
            raise PermissionDeniedException(
                f"pages from {origin[:MOST_QUOTED]!r} may not call this server; "
                "to let them, name that origin in --allowed-origins"
            )

    return guard


def _host_guard(allowed: Sequence[str]) -> Guard:
    patterns = list(map(_host_name, allowed))

    async def guard(connection: AnyConnection, _: BaseRouteHandler) -> None:
        host = connection.headers.get("host", "localhost")  # a browser always sends one
        name = _host_name(host)
        if not (_is_address(name) or any(fnmatchcase(name, pattern) for pattern in patterns)):
            raise PermissionDeniedException(
                f"this server does not answer to the host {host[:MOST_QUOTED]!r}; "
                "if that is its name, list it in --allowed-hosts"
            )

    return guard


def _host_name(host: str) -> str:
    """A host's name in lower case, without a scheme, a port or a final dot."""
    with contextlib.suppress(ValueError):
        host = urlsplit(host if "://" in host else f"//{host}").hostname or host
    return host.removesuffix(".")


def _is_address(name: str) -> bool:
    """An IP address involves no DNS, so nobody can point it elsewhere."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
