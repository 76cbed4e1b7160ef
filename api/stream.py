"""Streams one reply: most tokens the moment that they arrive, and the others in their turn."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from jaxllm.api.http.outbox import Outbox, Outlet
from jaxllm.api.jobs.job import Reply
from jaxllm.engine.async_engine import BackgroundEngine, Mailbox
from jaxllm.request.output import Delta


@dataclass(slots=True)
class ReplyStream:
    reply: Reply
    outlet: Outlet
    outbox: Outbox

    async def body(self, engine: BackgroundEngine, mailbox: Mailbox) -> AsyncIterator[bytes]:
        """The server-sent events that `_write_now` has not written."""
        reply, started = self.reply, set()
        params = reply.submission.requests[0].params
        # Each can be a long piece of work: a prompt's logprobs, or whole outputs in one step.
        takes_turns = params.scores_prompt or params.use_beam_search or params.best_of != params.n
        try:
            async for delta in engine.read(mailbox, None if takes_turns else self._write_now):
                if params.scores_prompt and (choice := (delta.request, delta.index)) not in started:
                    started.add(choice)
                    yield await asyncio.to_thread(reply.stream, delta)
                else:
                    yield reply.stream(delta)
            yield reply.encode(reply.end())
        except Exception as error:
            yield reply.encode(reply.failure(error))
        if not reply.names_events:
            yield b"data: [DONE]\n\n"

    def _write_now(self, delta: Delta) -> bool:
        if self.outlet.flow.write_paused:
            return False
        self.outbox.put(self.outlet, self.reply.stream(delta))
        return True
