"""Takes an HTTP request through its protocol to the engine, and the reply back."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from litestar import Response
from litestar.exceptions.http_exceptions import RequestEntityTooLarge

from jaxllm.api import access, transport
from jaxllm.api.bodies import MAX_BODY_BYTES, B, GeneratingBody, parse
from jaxllm.api.job import Job, Json, Reply, Run
from jaxllm.api.transport import HttpRequest
from jaxllm.engine.background import BackgroundEngine, Mailbox
from jaxllm.engine.intake import RequestFactory
from jaxllm.errors import RequestError

log = logging.getLogger(__name__)

T = TypeVar("T")
SMALL_BODY_BYTES, FEW_PROMPTS = 32 << 10, 16


@dataclass(frozen=True)
class Service:
    """Work that may take long goes to a thread, so that the streams of others go on."""

    engine: BackgroundEngine
    model_name: str
    log_requests: bool
    # A grammar may take seconds, so those have threads of their own.
    compilers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(16))

    @property
    def factory(self) -> RequestFactory:
        return self.engine.engine.requests

    @property
    def names(self) -> tuple[str, ...]:
        """The model's, and then its adapters'."""
        return self.model_name, *self.factory.adapters

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            served = " or ".join(map(repr, self.names))
            message = f"the model {name!r} is not served here; use {served}"
            raise RequestError(message, "model", "model_not_found")

    async def compute(
        self, http: HttpRequest, kind: type[B], answer: Callable[[B, RequestFactory], Json]
    ) -> Response[Any]:
        """For a route that does not run the model."""
        body, large = await self._read(http, kind)
        data = await _call(large, lambda: msgspec.json.encode(answer(body, self.factory)))
        return Response(data, media_type="application/json")

    async def generate(self, http: HttpRequest, kind: type[GeneratingBody]) -> Response[Any]:
        """Everything that can be refused is, before any header goes out."""
        body, large = await self._read(http, kind)
        self.engine.check_room()
        job = await _call(large, body.job, self.factory)
        adapter = body.model if body.model in self.factory.adapters else None
        admit = functools.partial(self._admit, job, adapter, body.prefix_salt(access.caller(http)))
        if job.has_grammar:
            run = await asyncio.wrap_future(self.compilers.submit(admit))
        else:
            run = await _call(large or job.num_prompts > FEW_PROMPTS, admit)
        reply = body.reply(run)
        mailbox = self.engine.submit(reply.run.requests)
        close = functools.partial(self.engine.close, mailbox)
        if body.stream:
            return transport.event_stream(self._stream(reply, mailbox), reply.names_events, close)
        try:
            return await transport.while_connected(http, self._whole(reply, mailbox))
        finally:
            close()

    async def _read(self, http: HttpRequest, kind: type[B]) -> tuple[B, bool]:
        try:
            data = await http.body()
        except RequestEntityTooLarge:
            raise RequestEntityTooLarge(f"the body is over {MAX_BODY_BYTES >> 20} MiB") from None
        large = len(data) > SMALL_BODY_BYTES
        body = await _call(large, parse, data, kind)
        self.check_model(body.model)
        return body, large

    def _admit(self, job: Job, adapter: str | None, salt: bytes) -> Run:
        run = job.admit(self.factory, self.model_name, adapter, salt)
        for request in run.requests if self.log_requests else ():
            # As a literal, so that a prompt cannot forge a line or steer the terminal.
            log.info("Request %s: %r", run.key, run.tokenizer.decode_all(request.prompt))
        return run

    async def _whole(self, reply: Reply, mailbox: Mailbox) -> Json:
        events = [reply.run.event(delta) async for delta in self.engine.read(mailbox)]
        params = reply.run.requests[0].params
        return await _call(params.scores_prompt or params.logprobs is not None, reply.whole, events)

    async def _stream(self, reply: Reply, mailbox: Mailbox) -> AsyncIterator[list[Json]]:
        scores_prompt, started = reply.run.requests[0].params.scores_prompt, set()
        try:
            async for delta in self.engine.read(mailbox):
                event = reply.run.event(delta)
                if scores_prompt and event.choice not in started:
                    started.add(event.choice)
                    yield await asyncio.to_thread(reply.add, event)
                else:
                    yield reply.add(event)
            yield reply.end()
        except Exception as error:
            yield reply.failure(error)


async def _call(on_thread: bool, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(function, *arguments) if on_thread else function(*arguments)
