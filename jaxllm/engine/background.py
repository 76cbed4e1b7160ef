"""Runs the engine on a thread of its own, for callers on an asyncio loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Sequence

from jaxllm.engine.engine import Engine
from jaxllm.engine.request import NAN_MESSAGE, Delta, Request
from jaxllm.errors import EngineError, first_line

log = logging.getLogger(__name__)

Mailbox = asyncio.Queue[Delta | EngineError]


class BackgroundEngine:
    """The loop never waits for a step, and a step never waits for a reader.

    Only the engine's thread touches the engine: the loop sends it commands. Only the loop touches
    the mailboxes: the thread sends it each step's deltas in one call.
    """

    def __init__(self, engine: Engine) -> None:
        self.requests = engine.requests
        self.failure: EngineError | None = None  # once set, every request gets it
        self._engine = engine
        self._commands: queue.SimpleQueue[tuple[Callable[[Request], None], Request] | None]
        self._commands = queue.SimpleQueue()
        self._mailboxes: dict[Request, Mailbox] = {}
        self._thread = threading.Thread(target=self._run, name="jaxllm-engine", daemon=True)

    def start(self) -> None:
        """Call it on the loop that will use the engine."""
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step in progress."""
        self._commands.put(None)
        self._thread.join()

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[Delta, None]:
        """The requests' deltas as they come. Closing or cancelling the iterator aborts them."""
        if self.failure:
            raise self.failure
        mailbox: Mailbox = asyncio.Queue()
        for request in requests:
            self._mailboxes[request] = mailbox
            self._commands.put((self._engine.add, request))
        try:
            unfinished = len(requests)
            while unfinished:
                delta = await mailbox.get()
                if isinstance(delta, EngineError):
                    raise delta
                if delta.finish_reason == "error":
                    raise EngineError(NAN_MESSAGE)
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            self.abort(requests)

    def abort(self, requests: Sequence[Request]) -> None:
        """Frees the requests' blocks before the next step. Harmless if they have ended."""
        for request in requests:
            if self._mailboxes.pop(request, None) is not None:
                self._commands.put((self._engine.remove, request))

    def fail(self, failure: EngineError) -> None:
        """Ends all requests, present and future, with this error."""
        self.failure = failure
        for mailbox in self._mailboxes.values():
            mailbox.put_nowait(failure)

    def _run(self) -> None:
        try:
            while self._obey():
                if deltas := self._engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, deltas)
        except BaseException as error:  # a panic in a Rust library is no Exception
            # The failed step may have consumed the donated cache, so no other can follow it.
            log.exception("The engine has stopped")
            failure = EngineError(f"the engine has stopped: {first_line(error)}")
            self._loop.call_soon_threadsafe(self.fail, failure)

    def _obey(self) -> bool:
        """Carries out the commands, sleeping while there is no work. False when told to stop."""
        while not self._engine.busy or not self._commands.empty():
            command = self._commands.get()
            if command is None:
                return False
            action, request = command
            action(request)
        return True

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if (mailbox := self._mailboxes.get(delta.request)) is not None:
                mailbox.put_nowait(delta)
