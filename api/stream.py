"""Streams one reply: most tokens the moment that they arrive, and the others in their turn."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from jaxllm.api.http.outbox import Outbox, Outlet
from jaxllm.api.jobs.job import Reply
from jaxllm.engine.async_engine import BackgroundEngine, Mailbox
from jaxllm.request.output import Delta

QUIET_SECONDS = 5  # no stream is silent for over twice this


@dataclass(slots=True)
class ReplyStream:
    reply: Reply
    outlet: Outlet
    outbox: Outbox
    _is_silent: bool = True  # whether nothing has been sent since `_keep_alive` last ran
    _timer: asyncio.TimerHandle | None = None

    async def body(self, engine: BackgroundEngine, mailbox: Mailbox) -> AsyncIterator[bytes]:
        """The server-sent events that `_write_now` has not written."""
        reply, started = self.reply, set()
        params = reply.submission.requests[0].params
        # Each can be a long piece of work: a prompt's logprobs, or whole outputs in one step.
        takes_turns = params.scores_prompt or params.use_beam_search or params.best_of != params.n
        try:
            if opening := reply.encode(reply.begin()):
                yield opening
            self._wait(mailbox)
            async for delta in engine.read(mailbox, None if takes_turns else self._write_now):
                self._is_silent = False
                if params.scores_prompt and (choice := (delta.request, delta.index)) not in started:
                    started.add(choice)
                    yield await asyncio.to_thread(reply.stream, delta)
                else:
                    yield reply.stream(delta)
            yield reply.encode(reply.end())
        except Exception as error:
            yield reply.encode(reply.failure(error))
        self.close()
        if not reply.names_events:
            yield b"data: [DONE]\n\n"

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _write_now(self, delta: Delta) -> bool:
        if self.outlet.flow.write_paused:
            return False
        if data := self.reply.stream(delta):
            self._is_silent = False
            self.outbox.put(self.outlet, data)
        return True

    def _wait(self, mailbox: Mailbox) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            QUIET_SECONDS, self._keep_alive, mailbox
        )

    def _keep_alive(self, mailbox: Mailbox) -> None:
        """Breaks a silence, as during a long prefill. Some clients do not count a comment."""
        if self._is_silent and mailbox.is_awaited and not self.outlet.flow.write_paused:
            self.outbox.put(self.outlet, self.reply.encode(self.reply.keep_alive()) or b":\n\n")
        self._is_silent = True
        if mailbox.unfinished:
            self._wait(mailbox)
