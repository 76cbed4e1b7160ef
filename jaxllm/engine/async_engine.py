"""Runs the engine on a thread of its own, for callers on an asyncio loop."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence

from jaxllm import host
from jaxllm.engine.engine import Engine
from jaxllm.errors import EngineError, OverloadError, first_line
from jaxllm.request.output import Delta
from jaxllm.request.request import Request

log = logging.getLogger(__name__)

MAX_UNREAD = 4096  # deltas, beyond which a reader's requests are paused until it has caught up
LOGPROBS_A_DELTA = 4  # this many top logprobs take as much memory as a delta, and count as one
IDLE_SECONDS = 1
TURN = 256  # deltas, after which a reader with a backlog lets the others run
MAX_LAG = 4  # steps that the loop may be behind the engine, and still take shortcuts
LARGE_STEP = 64  # deltas
QUICK_LAUNCH_SECONDS = 0.02

Action = Callable[[Request], None]
Shortcut = Callable[[Delta], bool]  # deals with a delta at once, or declines by returning False


class Mailbox:
    """The deltas of some requests, on their way to one reader."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.unfinished = {request: request.params.n for request in requests}  # outputs of each
        self.unread: deque[Delta] = deque()
        self.arrival = asyncio.Event()
        self.shortcut: Shortcut | None = None  # only while the reader waits, with nothing unread
        self.failure: Exception | None = None  # what the shortcut raised
        logprobs = max((request.params.logprobs or 0 for request in requests), default=0)
        self.most_unread = MAX_UNREAD // (1 + logprobs // LOGPROBS_A_DELTA)

    @property
    def is_awaited(self) -> bool:
        """Whether a reader that has started is waiting for more."""
        return bool(self.unfinished) and not self.arrival.is_set()

    def wake(self) -> None:
        self.shortcut = None
        self.arrival.set()


class BackgroundEngine:
    """The loop never waits for a step, and a step never waits for a reader.

    Only the engine's thread changes the engine: the loop sends it commands. Only the loop touches
    the mailboxes: the thread sends it each step's deltas in one call.
    """

    def __init__(self, engine: Engine, max_requests: int) -> None:
        self.engine = engine
        self.failure: EngineError | None = None  # once set, every request gets it
        self.abandoned = False
        self.num_unsent = 0  # finished replies that wait for their clients; the server counts them
        self._max_requests = max_requests
        self._commands: queue.SimpleQueue[tuple[Action, list[Request]] | None] = queue.SimpleQueue()
        self._mailboxes: dict[Request, Mailbox] = {}
        self._paused: set[Mailbox] = set()
        self._finished: set[Mailbox] = set()  # those with nothing to come, and some left to read
        self._collected: list[Delta] = []  # the deltas that the thread has yet to send to the loop
        self._num_steps = 0  # whose deltas it has sent
        self._thread = threading.Thread(target=self._run, name="jaxllm-engine", daemon=True)

    def start(self) -> None:
        """Call it on the loop that will use the engine."""
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step in progress, unless that may be waiting for a host that is gone."""
        self._commands.put(None)
        while self._thread.is_alive() and not self.abandoned:
            self._thread.join(0.1)

    def abandon(self, failure: EngineError) -> None:
        """Like `fail`, from any thread."""
        self.failure, self.abandoned = failure, True
        with contextlib.suppress(AttributeError, RuntimeError):  # the loop is not running
            self._loop.call_soon_threadsafe(self.fail, failure)

    def check_room(self) -> None:
        if self.failure:
            raise self.failure
        if len(self._mailboxes) + len(self._finished) + self.num_unsent >= self._max_requests:
            raise OverloadError(
                f"the server is full: --max-num-queued-reqs is {self._max_requests:,}; try again"
            )

    def submit(self, requests: Sequence[Request]) -> Mailbox:
        """Queues all of them or none, with one fair share. The caller must `close` the mailbox."""
        self.check_room()
        mailbox = Mailbox(requests)
        self._mailboxes |= dict.fromkeys(requests, mailbox)
        self._add(mailbox)
        return mailbox

    async def read(
        self, mailbox: Mailbox, shortcut: Shortcut | None = None
    ) -> AsyncIterator[Delta]:
        """The deltas as they come. If one request fails, all do.

        Waking a task for each token costs more than all the engine's work on it. So while the
        reader waits, each delta that does not end an output is first offered to `shortcut`. Those
        that it takes are not yielded. The reader has by then dealt with all the earlier ones.
        """
        count = 0
        try:
            while mailbox.unread or mailbox.unfinished:
                if mailbox.failure:
                    raise mailbox.failure
                if mailbox.unread:
                    delta = mailbox.unread.popleft()
                    if delta.finish_reason == "error" and delta.request.error:
                        raise delta.request.error
                    yield delta
                    if (count := count + 1) % TURN == 0:
                        await asyncio.sleep(0)
                elif self.failure:
                    raise self.failure
                else:
                    if mailbox in self._paused:
                        self._paused.remove(mailbox)
                        self._add(mailbox)
                    mailbox.arrival.clear()
                    mailbox.shortcut = shortcut
                    await mailbox.arrival.wait()
        finally:
            self.close(mailbox)

    def close(self, mailbox: Mailbox) -> None:
        """Frees the blocks of its unfinished requests before the next step."""
        self._command(self.engine.abort, mailbox)
        for request in mailbox.unfinished:
            del self._mailboxes[request]
        mailbox.unfinished.clear()
        mailbox.unread.clear()
        mailbox.shortcut = None
        self._paused.discard(mailbox)
        self._finished.discard(mailbox)

    def fail(self, failure: EngineError) -> None:
        """Ends all requests, present and future, with this error."""
        self.failure = failure
        for mailbox in self._mailboxes.values():
            mailbox.wake()

    def _add(self, mailbox: Mailbox) -> None:
        self._command(functools.partial(self.engine.add, tenant=mailbox), mailbox)

    def _command(self, action: Action, mailbox: Mailbox) -> None:
        if mailbox.unfinished:
            self._commands.put((action, list(mailbox.unfinished)))

    def _run(self) -> None:
        try:
            while self._run_commands():
                self._step()
        except EngineError as failure:
            self._loop.call_soon_threadsafe(self.fail, failure)
        except BaseException as error:  # a panic in a Rust library is no Exception
            log.exception("The engine has stopped")
            message = f"the engine has stopped: {first_line(error)}"
            self._loop.call_soon_threadsafe(self.fail, EngineError(message))

    def _step(self) -> None:
        """Launches what it can, and collects the oldest pending step.

        The loop holds the GIL while it writes, which would stall the next launch halfway. So the
        deltas of a large step wait for that launch, unless launches are slow, as where they block.
        """
        start = time.monotonic()
        try:
            self.engine.launch()
            is_quick = time.monotonic() - start < QUICK_LAUNCH_SECONDS
            self._hand_over()
            self._collected = self.engine.collect()
            if is_quick and len(self._collected) >= LARGE_STEP:
                return
        except Exception as error:
            self._hand_over()
            self._collected = self.engine.recover(error)
        self._hand_over()

    def _hand_over(self) -> None:
        deltas, self._collected = self._collected, []
        if deltas:
            self._num_steps += 1
            self._loop.call_soon_threadsafe(self._deliver, deltas, self._num_steps)

    def _run_commands(self) -> bool:
        """Carries out the commands, sleeping while there is no work. False when told to stop."""
        while not self.engine.busy or not self._commands.empty():
            if not self.engine.busy:
                self._hand_over()
            command = self._next_command()
            if command is None:
                return False
            action, requests = command
            for request in requests:
                action(request)
        return True

    def _next_command(self) -> tuple[Action, list[Request]] | None:
        """Once it has been idle for a moment, gives back the memory that a burst has freed."""
        try:
            return self._commands.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            host.trim_heap()
            return self._commands.get()

    def _deliver(self, deltas: list[Delta], step: int) -> None:
        # A loop that lags must leave its backlog in the mailboxes, where it is limited and is read
        # in turns.
        keeps_up = self._num_steps - step <= MAX_LAG
        woken: set[Mailbox] = set()
        for delta in deltas:
            request = delta.request
            mailbox = self._mailboxes.get(request)
            if mailbox is None:
                continue
            if (shortcut := mailbox.shortcut) and keeps_up and not delta.finish_reason:
                try:
                    if shortcut(delta):
                        continue
                except Exception as error:
                    mailbox.failure = error
            if mailbox not in woken:  # only what earlier steps left counts as unread
                woken.add(mailbox)
                mailbox.wake()
                if len(mailbox.unread) > mailbox.most_unread and mailbox not in self._paused:
                    self._paused.add(mailbox)
                    self._command(self.engine.pause, mailbox)
            mailbox.unread.append(delta)
            if delta.finish_reason:
                mailbox.unfinished[request] -= 1
                if not mailbox.unfinished[request]:
                    del mailbox.unfinished[request], self._mailboxes[request]
                    if not mailbox.unfinished:
                        self._finished.add(mailbox)
