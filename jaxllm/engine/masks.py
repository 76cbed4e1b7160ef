"""Computes constraints' token masks, so that a slow grammar delays only its own outputs.

A mask is normally computed on the engine's thread, while the forward pass runs. Once a tenant's
constraints have proved slow, its sequences sit out steps until a second thread has their masks
ready. That thread takes a core from the kernels, and `advance` still runs on the engine's. So while
other sequences run, all slow constraints together get only a small share of the time.
"""

import time
from collections.abc import Collection, Hashable, Iterable, Mapping
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from jaxllm.request.output import Output
from jaxllm.request.request import Request
from jaxllm.runner.pending import PendingStep
from jaxllm.scheduler.sequence import Sequence

# Times are in seconds of the thread's own CPU time, so a busy machine makes none look slow.
FREE = 0.001  # for each mask and each advance; a JSON schema's take about a twentieth of it
GRACE = 0.05  # by which a tenant may overrun that before it counts as slow
SHARE = 0.03  # of the time, for all slow constraints together
SLICE = 0.1  # of one tenant's masks in a step, or of all the masks that the thread takes at once
POLL = 0.01  # after which an engine that only waits for masks looks for new requests


@dataclass(eq=False)
class Account:
    """What one tenant's constraints have cost."""

    debt: float = 0
    mask_seconds: float = 0  # the latest
    advance_seconds: float = 0


class Mask(NamedTuple):
    position: int  # of the token that it is for
    bits: bytes
    seconds: float


class Masks:
    """Only the engine's thread calls it."""

    def __init__(self) -> None:
        self.constrained: dict[Request, Account] = {}  # the requests that have a constraint
        self._accounts = WeakValueDictionary[Hashable, Account]()  # by tenant
        self._slow: set[Account] = set()
        self._held: list[Sequence] = []
        self._due: dict[Output, float] = {}  # slow outputs take turns in the order of these times
        self._ready: dict[Output, Mask] = {}
        self._working: list[Output] = []  # whose constraints the thread has
        self._work: futures.Future[list[Mask]] | None = None
        self._thread = futures.ThreadPoolExecutor(1, "jaxllm-masks")
        self._rests_until = 0.0

    def add(self, request: Request, tenant: Hashable) -> None:
        if request not in self.constrained and any(output.constraint for output in request.outputs):
            key = request if tenant is None else tenant
            self.constrained[request] = self._accounts.setdefault(key, Account())

    def end(self, output: Output) -> None:
        self._ready.pop(output, None)
        self._due.pop(output, None)
        if not output.request.outputs:
            self.constrained.pop(output.request, None)

    def compute(self, outputs: Mapping[int, Output], positions: list[int]) -> dict[int, bytes]:
        """The masks of a step's rows. A tenant that runs out of time gets none for the rest."""
        masks: dict[int, bytes] = {}
        spent: dict[Account, float] = {}
        for row, output in outputs.items():
            account = self.constrained[output.request]
            ready = self._ready.pop(output, None)
            if ready and ready.position == positions[row]:
                masks[row] = ready.bits
            elif account not in self._slow or spent.get(account, 0) < SLICE:
                assert output.constraint
                start = time.thread_time()
                masks[row] = output.constraint.mask(output.request.stop_ids)
                account.mask_seconds = seconds = time.thread_time() - start
                spent[account] = spent.get(account, 0) + seconds
                self._charge(account, seconds)
        return masks

    def advanced(self, account: Account, seconds: float) -> None:
        """Takes the time in which a constrained request accepted a token."""
        account.advance_seconds = seconds
        self._charge(account, seconds)

    def hold(self, running: Collection[Sequence], steps: Iterable[PendingStep]) -> None:
        """Call it before each step is scheduled. It holds the slow sequences that lack a mask."""
        if not (self._slow or self._held or self._work):
            return
        self._take_results()
        self._slow.intersection_update(self.constrained.values())
        slow = [o for r, a in self.constrained.items() if a in self._slow for o in r.outputs]
        for sequence in self._held:
            sequence.held = False
        lacking = [output for output in slow if not self._is_ready(output)]
        self._held = [output.sequence for output in (*lacking, *self._working)]
        for sequence in self._held:
            sequence.held = True
        if self._work:
            return
        own = {output.sequence for output in slow}
        if all(s in own or s.awaits_siblings for s in running):
            self._rests_until = 0
        if time.monotonic() >= self._rests_until:
            drawing = {sequence for pending in steps for sequence in pending.sequences}
            self._start([o for o in lacking if _needs_mask(o.sequence, drawing)])

    def wait(self) -> None:
        """For an engine that has no step to wait for."""
        if self._work:
            futures.wait([self._work], POLL)

    def _is_ready(self, output: Output) -> bool:
        mask = self._ready.get(output)
        return mask is not None and mask.position == len(output.sequence.tokens)

    def _charge(self, account: Account, seconds: float) -> None:
        account.debt = min(max(account.debt + seconds - FREE, 0), 2 * GRACE)
        if account.debt > GRACE:
            self._slow.add(account)
            self._rests_until = max(self._rests_until, time.monotonic() - seconds) + seconds / SHARE
        else:
            self._slow.discard(account)

    def _start(self, outputs: list[Output]) -> None:
        """Gives the thread those whose turn it is. The more a tenant asks, the later it is due."""
        now, total, jobs = time.monotonic(), 0.0, []
        accounts = [self.constrained[output.request] for output in outputs]
        asked: dict[Account, float] = {}
        for output, account in zip(outputs, accounts, strict=True):
            asked[account] = asked.get(account, 0) + _turn_seconds(account)
            self._due.setdefault(output, now + asked[account] / SHARE)
        for output in sorted(outputs, key=self._due.__getitem__):
            if total >= SLICE:
                break
            total += _turn_seconds(self.constrained[output.request])
            assert output.constraint
            # A beam that was preempted may be forked before it has run again.
            constraint = output.constraint if output.sequence.max_len else output.constraint.fork()
            jobs.append(
                (len(output.sequence.tokens), partial(constraint.mask, output.request.stop_ids))
            )
            self._working.append(output)
            del self._due[output]
        if jobs:
            self._work = self._thread.submit(_compute_for_a_slice, jobs)

    def _take_results(self) -> None:
        if self._work and self._work.done():
            work, outputs, self._work, self._working = self._work, self._working, None, []
            if work.exception():  # the engine's thread will meet it too, and fail that step
                self._slow.clear()
                return
            for output, mask in zip(outputs, work.result(), strict=False):
                if account := self.constrained.get(output.request):
                    account.mask_seconds = mask.seconds
                    if output in output.request.outputs:
                        self._ready[output] = mask
                self._charge(account or Account(2 * GRACE), mask.seconds)


def _needs_mask(sequence: Sequence, drawing: Collection[Sequence]) -> bool:
    """One whose last token is being drawn has yet to advance its constraint."""
    return sequence.queue is not None and not sequence.awaits_siblings and sequence not in drawing


def _turn_seconds(account: Account) -> float:
    return account.mask_seconds + account.advance_seconds


def _compute_for_a_slice(jobs: "list[tuple[int, partial[bytes]]]") -> list[Mask]:
    """Leaves the last ones undone if the first take longer than was expected."""
    masks: list[Mask] = []
    first = start = time.thread_time()
    for position, compute in jobs:
        bits, end = compute(), time.thread_time()
        masks.append(Mask(position, bits, end - start))
        if (start := end) - first > SLICE:
            break
    return masks
