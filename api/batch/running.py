"""Keeps the engine's queue full from a batch's lines, and answers them as the server would."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxllm.api import errors, routes
from jaxllm.api.batch.files import Line, Result
from jaxllm.api.catalog import Catalog
from jaxllm.api.jobs.bodies import MAX_BODY_BYTES, Body, convert, parse
from jaxllm.api.jobs.job import Json
from jaxllm.engine import foreground
from jaxllm.engine.engine import Engine
from jaxllm.errors import RequestError, brief
from jaxllm.request.output import Delta
from jaxllm.request.request import Request

MOST_IMAGE_BYTES = 1 << 30  # of decoded images, beyond which no further line is read


class Envelope(Body):
    """A line. Its other fields are checked later, so that their errors have its `custom_id`."""

    custom_id: str | int
    method: Any = "POST"
    url: Any = None
    body: Any = None


@dataclass
class _Running:
    number: int
    custom_id: Any
    requests: list[Request]
    answer: Callable[[list[Delta]], Json]
    deltas: list[Delta] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_outputs = sum(request.params.n for request in self.requests)  # yet to end
        tiles: Any = (
            tile for request in self.requests for tile in request.outputs[0].sequence.tiles
        )
        self.image_bytes = sum(placed.tile.patches.nbytes for placed in tiles)


class BatchRunner:
    def __init__(self, engine: Engine, catalog: Catalog) -> None:
        self._engine, self._factory, self._catalog = engine, engine.requests, catalog
        self._running: dict[Request, _Running] = {}
        self._image_bytes = 0

    def run(self, lines: Iterable[Line]) -> Iterator[Result]:
        """The results, as they finish."""
        for line in lines:
            yield from self._start(line)
            while self._is_full():
                yield from self._step()
        while self._running:
            yield from self._step()

    def _is_full(self) -> bool:
        """Enough are waiting to fill the batch again, even if all that run end in one step."""
        scheduler = self._engine.scheduler
        has_enough = len(scheduler.waiting) >= scheduler.max_num_seqs
        return has_enough or self._image_bytes > MOST_IMAGE_BYTES

    def _start(self, line: Line) -> Iterator[Result]:
        custom_id = None
        try:
            if len(line.data) > MAX_BODY_BYTES:
                raise RequestError(f"the line is over {MAX_BODY_BYTES >> 20} MiB")
            envelope = parse(line.data, Envelope)
            custom_id = envelope.custom_id
            running = _Running(line.number, custom_id, *self._admit(envelope))
        except Exception as error:
            yield _failure(line.number, custom_id, error)
            return
        self._image_bytes += running.image_bytes
        for request in running.requests:
            self._running[request] = running
            self._engine.add(request)

    def _admit(self, line: Envelope) -> tuple[list[Request], Callable[[list[Delta]], Json]]:
        if line.method != "POST" or not isinstance(line.body, dict):
            raise RequestError('a line needs the method "POST", and an object as its body')
        url, factory, name = str(line.url), self._factory, self._catalog.name
        if url in routes.POOLING:
            pooling = convert(line.body, routes.POOLING[url][0])
            adapter = self._catalog.adapter_for(pooling.model)
            task = pooling.task(factory, pooling.params(adapter, pooling.prefix_salt(b"")))
            return task.requests, lambda _: pooling.whole(task, adapter or name)
        if url not in routes.GENERATING:
            known = ", ".join([*routes.GENERATING, *routes.POOLING])
            raise RequestError(f"the url is {brief(line.url)}; it must be one of {known}", "url")
        factory.check_generates()
        body = convert(line.body | {"stream": None}, routes.GENERATING[url][0])
        adapter = self._catalog.adapter_for(body.model)
        submission = body.job(factory).admit(factory, name, adapter, body.prefix_salt(b""))
        reply = body.reply(submission)
        return submission.requests, lambda deltas: reply.whole(list(map(submission.event, deltas)))

    def _step(self) -> Iterator[Result]:
        for delta in foreground.step(self._engine):
            if (running := self._running.get(delta.request)) is None:
                continue
            running.deltas.append(delta)
            running.num_outputs -= delta.finish_reason is not None
            if delta.request.error or not running.num_outputs:
                yield self._finish(running, delta.request.error)

    def _finish(self, running: _Running, error: Exception | None) -> Result:
        self._image_bytes -= running.image_bytes
        for request in running.requests:
            del self._running[request]
            self._engine.abort(request)
        if error:
            return _failure(running.number, running.custom_id, error)
        return Result(running.number, running.custom_id, 200, running.answer(running.deltas))


def _failure(number: int, custom_id: Any, error: Exception) -> Result:
    failure = errors.describe(error)
    if custom_id is None:
        failure = failure._replace(message=f"request {number}: {failure.message}")
    return Result(number, custom_id, failure.status, failure.for_openai())
