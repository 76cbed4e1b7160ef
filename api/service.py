"""Takes an HTTP request through its protocol to the engine, and the reply back."""

import asyncio
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from litestar import Response

from jaxllm.api.catalog import Catalog
from jaxllm.api.http import access, transport
from jaxllm.api.http.exchange import Exchange
from jaxllm.api.http.lanes import Lanes
from jaxllm.api.http.outbox import Outbox, Outlet
from jaxllm.api.http.transport import HttpRequest
from jaxllm.api.jobs.bodies import B, GeneratingBody, parse
from jaxllm.api.jobs.job import FEW_PROMPTS, Job, Json, Reply
from jaxllm.api.protocols.pooling import PoolingBody
from jaxllm.api.stream import ReplyStream
from jaxllm.engine.async_engine import BackgroundEngine, Mailbox
from jaxllm.errors import ContextError
from jaxllm.request.factory import RequestFactory
from jaxllm.request.request import Request
from jaxllm.request.tasks import Task

log = logging.getLogger(__name__)

FEW_TOKENS = 4096  # a whole reply with no more, and with no logprobs, is written on the loop
FEW_COMMAS = 128  # a small body with no more has few inputs, and is tokenized on the loop


@dataclass(frozen=True)
class Service:
    """Handles requests. Work that may take long goes to a thread, so that other streams go on."""

    engine: BackgroundEngine
    catalog: Catalog
    log_requests: bool
    outbox: Outbox = field(default_factory=Outbox)

    @functools.cached_property
    def lanes(self) -> Lanes:
        return Lanes(lambda: self.engine.engine.busy)

    @property
    def factory(self) -> RequestFactory:
        return self.engine.engine.requests

    async def compute(
        self, http: HttpRequest, kind: type[B], answer: Callable[[B, RequestFactory, bytes], Json]
    ) -> Response[Any]:
        """Handles a route that does not run the model."""

        def work() -> bytes:
            body = self._parse(upload.data, kind)
            return msgspec.json.encode(answer(body, self.factory, access.caller(http)))

        async with self.lanes.read(http) as upload:
            # Any list may have an image, which must not be fetched or decoded on the loop.
            if upload.lane or (self.factory.images and b"[" in upload.data):
                data = await (upload.lane or self.lanes.medium).run(http, work, generates=False)
            else:
                data = await self.lanes.on_loop(work)
        return Response(data, media_type="application/json")

    async def generate(self, http: HttpRequest, kind: type[GeneratingBody]) -> Response[Any]:
        """Handles a route that generates text. All checks come before any header is sent."""
        reply, streams = await self._prepare(http, kind)
        mailbox = self.engine.submit(reply.submission.requests)
        close = functools.partial(self.engine.close, mailbox)
        if streams:
            stream = ReplyStream(reply, Outlet.of(http.scope), self.outbox)
            return transport.event_stream(stream.body(self.engine, mailbox), close, stream.close)
        try:
            data = await transport.while_connected(http, self._whole(reply, mailbox))
        finally:
            close()
        return Response(data, media_type="application/json")

    async def pool(self, http: HttpRequest, kind: type[PoolingBody[Any]]) -> Response[Any]:
        """Handles a route that embeds, scores or classifies."""
        caller = access.caller(http)

        def admit() -> tuple[PoolingBody[Any], Task, str]:
            body = self._parse(upload.data, kind)
            self.engine.check_room()
            params = body.params(self.catalog.adapter_for(body.model), body.prefix_salt(caller))
            task = body.task(self.factory, params)
            self._note(http, task.requests)
            return body, task, params.adapter or self.catalog.name

        async def run() -> bytes:
            async for _ in self.engine.read(mailbox):
                pass
            reply = functools.partial(body.whole, task, model)
            if len(task.requests) <= FEW_PROMPTS:
                return msgspec.json.encode(reply())
            return await asyncio.to_thread(lambda: transport.encode_in_pieces(reply()))

        async with self.lanes.read(http) as upload:
            if upload.data.count(b",") > FEW_COMMAS or upload.lane:
                body, task, model = await (upload.lane or self.lanes.medium).run(http, admit)
            else:
                body, task, model = await self.lanes.on_loop(admit)
        mailbox = self.engine.submit(task.requests)
        try:
            data = await transport.while_connected(http, run())
        finally:
            self.engine.close(mailbox)
        return Response(data, media_type="application/json")

    async def _prepare(self, http: HttpRequest, kind: type[GeneratingBody]) -> tuple[Reply, bool]:
        """Reads, checks and admits a request. Returns its Reply, and whether to stream it."""
        caller = access.caller(http)

        def parse_job() -> tuple[GeneratingBody, Job]:
            self.factory.check_generates()
            body = self._parse(upload.data, kind)
            self.engine.check_room()
            return body, body.job(self.factory)

        def admit(body: GeneratingBody, job: Job) -> tuple[Reply, bool]:
            adapter, salt = self.catalog.adapter_for(body.model), body.prefix_salt(caller)
            try:
                submission = job.admit(self.factory, self.catalog.name, adapter, salt)
            except ContextError as error:
                raise body.overflow(error, adapter or self.catalog.name) from None
            self._note(http, submission.requests)
            return body.reply(submission), bool(body.stream)

        async with self.lanes.read(http) as upload:
            if upload.lane:  # in one piece, since a parsed body can be many times its size
                return await upload.lane.run(http, lambda: admit(*parse_job()))
            body, job = await self.lanes.on_loop(parse_job)
        if job.has_images:  # a small body may name a large image, or one that is slow to come
            return await self.lanes.medium.run(http, lambda: admit(body, job))
        if job.may_be_slow:
            return await self.lanes.run_small(http, lambda: admit(body, job))
        return await self.lanes.on_loop(lambda: admit(body, job))

    def _parse(self, data: bytes, kind: type[B]) -> B:
        body = parse(data, kind)
        self.catalog.adapter_for(body.model)
        return body

    def _note(self, http: HttpRequest, requests: list[Request]) -> None:
        exchange = Exchange.of(http)
        exchange.requests = requests
        for request in requests if self.log_requests else ():
            prompt = self.factory.tokenizer.decode_all(request.prompt)
            # %r keeps a prompt from forging a line of the log, or steering the terminal.
            log.info("Request %s: %r", exchange.id, prompt)

    async def _whole(self, reply: Reply, mailbox: Mailbox) -> bytes:
        events = [reply.submission.event(delta) async for delta in self.engine.read(mailbox)]
        params = reply.submission.requests[0].params
        if params.scores_prompt or params.logprobs is not None or len(events) > FEW_TOKENS:
            return await asyncio.to_thread(lambda: transport.encode_in_pieces(reply.whole(events)))
        return msgspec.json.encode(reply.whole(events))
