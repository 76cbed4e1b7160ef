"""Turns each failure into an error body, in the shape that the route's clients expect."""

import logging
from typing import Any, NamedTuple

from litestar import Request, Response
from litestar.exceptions import HTTPException

from jaxllm.errors import ContextError, EngineError, OverloadError, RequestError

log = logging.getLogger(__name__)

KINDS = {401: "authentication_error", 429: "rate_limit_error"}
ANTHROPIC_KINDS = KINDS | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class StreamedError(RequestError):
    """A refusal that must come as the server-sent `events` of a stream, with status 200."""

    def __init__(self, error: RequestError, events: bytes) -> None:
        super().__init__(str(error), error.param, error.code)
        self.events = events


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    overflow: tuple[int, int] | None = None  # a prompt's tokens, and the most that fit

    def for_openai(self) -> dict[str, Any]:
        kind = KINDS.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def for_anthropic(self) -> dict[str, Any]:
        kind = ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        kind = "api_error" if self.status >= 500 else kind
        opening = ""
        if self.overflow:  # Claude Code compacts its history by the gap between these numbers
            opening = "prompt is too long: {} tokens > {} maximum; ".format(*self.overflow)
        return {"type": "error", "error": {"type": kind, "message": opening + self.message}}


def describe(error: Exception) -> Failure:
    if isinstance(error, RequestError):
        status = 404 if error.code == "model_not_found" else 400
        overflow = (error.count, error.most) if isinstance(error, ContextError) else None
        return Failure(status, str(error), error.param, error.code, overflow)
    if isinstance(error, HTTPException):
        code = "invalid_api_key" if error.status_code == 401 else None
        return Failure(error.status_code, error.detail, code=code)
    if isinstance(error, OverloadError):
        return Failure(429, str(error), code="rate_limit_exceeded")
    if isinstance(error, EngineError):
        return Failure(500, str(error))
    log.error("A request failed unexpectedly", exc_info=error)
    return Failure(500, "internal error; the server's log has the details")


def is_anthropic(request: Request[Any, Any, Any]) -> bool:
    return "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]


def error_response(request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    if isinstance(error, StreamedError):
        return Response(error.events, status_code=200, media_type="text/event-stream")
    failure = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if failure.status == 429:
        headers = {"Retry-After": "1"}
    body = failure.for_anthropic() if is_anthropic(request) else failure.for_openai()
    return Response(body, status_code=failure.status, headers=headers)
