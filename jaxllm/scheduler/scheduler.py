"""Continuous batching under one token budget: who runs, with how many tokens, and who gives way.

There is no prefill or decode phase. Every sequence has pending tokens, and a step computes as many
as the budget allows, oldest sequence first. Chunked prefill, prefix hits, forks and recomputation
after a preemption are all that one case. Only a tenant that is over its fair share (`shares.py`)
loses its place in that order. Blocks are the cache manager's job (`kv/manager.py`).
"""

import itertools
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from jaxllm.scheduler.images import PatchBudget
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.sequence import PLACEHOLDER, Sequence
from jaxllm.scheduler.shares import Shares
from jaxllm.scheduler.speculation import Speculation
from jaxllm.scheduler.step import Step


@dataclass
class Scheduler:
    cache: CacheManager
    max_num_seqs: int
    max_num_batched_tokens: int
    speculation: Speculation = field(default_factory=Speculation)
    max_num_patches: int = 0  # of images, in a step
    running: list[Sequence] = field(default_factory=list)  # the last gives way first
    waiting: deque[Sequence] = field(default_factory=deque)  # the first starts next
    num_preemptions: int = 0
    num_swap_outs: int = 0  # the preemptions that kept their blocks

    def __post_init__(self) -> None:
        self._free_rows = list(range(self.max_num_seqs))[::-1]
        self._arrivals = itertools.count()
        self._shares = Shares()
        self._had_excess = False  # if so, some may be due to return to their old places
        self._num_pending_steps = 0
        self._forking: set[Sequence] = set()  # running ones that have had rows kept for them
        self._admitted = False  # whether this step has started a sequence
        self._goes_first: Sequence | None = None  # the last step could not fit its smallest chunk

    def add(self, *sequences: Sequence, tenant: Hashable = None) -> None:
        """Queues a new sequence, or those of a request that were removed."""
        arrival = next(self._arrivals)
        for sequence in sequences:
            sequence.queue, sequence.arrival, sequence.tenant = self.waiting, arrival, tenant
            self._shares.join(tenant)
        self.waiting += sequences

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Queues `child` beside `parent`, on its blocks. Only its last token may be new."""
        child.queue, child.arrival, child.tenant = parent.queue, parent.arrival, parent.tenant
        if parent.queue is not None:
            parent.queue.insert(parent.queue.index(parent) + 1, child)
            self._shares.join(child.tenant)
        if parent.queue is self.running:
            self.cache.fork(parent, child)

    def remove(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds. A pending step may still name it."""
        if sequence.queue is not None:
            sequence.queue.remove(sequence)
            self._shares.leave(sequence.tenant)
            self.cache.free(sequence)
            self._free_row(sequence)
            sequence.queue = None

    def restart(self, sequence: Sequence) -> None:
        """Has a sequence computed again. A token that is being drawn for it must be ignored."""
        if sequence.tokens[-1] == PLACEHOLDER:
            sequence.tokens.pop()
        self.cache.free(sequence)
        if sequence.queue is self.running:
            self.running.remove(sequence)
            self._requeue(sequence, 0)

    def reset(self) -> None:
        """For when the cache and the pending steps are lost. Every sequence starts again."""
        while self.running:
            self._requeue(self.running.pop(), 0)
        for sequence in self.waiting:
            self.cache.free(sequence)
        self.cache.clear_prefix_cache()
        self._num_pending_steps = 0

    def schedule(self) -> Step:
        """The next step. Its blocks must be moved, and its chunks, if any, run and finished."""
        step = self.cache.begin_step(is_empty=bool(self.waiting) and not self.running)
        self._patches = PatchBudget(self.max_num_patches)
        self._enforce_shares(step)
        going_last, deferred = self._shares.going_last(), list[Sequence]()
        for sequence in self._in_turn(step, deferred):
            if sequence.tenant in going_last and _num_pending(sequence) > 1:
                deferred.append(sequence)
            elif not self._run(sequence, step):
                self._goes_first = sequence
                break
        for sequence in deferred:
            if sequence.queue is self.running:
                self._run(sequence, step)
        if deferred or step.num_tokens == self.max_num_batched_tokens:
            self._shares.record(step, self.max_num_batched_tokens)
        if not step.chunks:
            self._break_deadlock(step)
        self.speculation.add_drafts(step, self.cache, self.max_num_batched_tokens)
        self.cache.end_step(step)
        self._num_pending_steps += bool(step.chunks)
        return step

    def finish(self, step: Step, failed: Collection[Sequence] = ()) -> None:
        """Takes a step that has run, and the sequences for which it computed NaN."""
        self._num_pending_steps -= 1
        self.cache.finish(step, failed)

    def commit_drafts(self, step: Step) -> None:
        """Call it once the sequences of a finished step have been given their tokens."""
        self.speculation.commit(step, self.cache)

    def _in_turn(self, step: Step, deferred: list[Sequence]) -> Iterator[Sequence]:
        """The running sequences that have work, and then new ones, while there is budget.

        Those that only decode, in a block that they have, go straight into the step.
        """
        running, preemptions = self.running, self.num_preemptions
        # The older ones wait a step for this one, or else it would wait for them to end.
        index = running.index(self._goes_first) if self._goes_first else 0
        self._goes_first, self._admitted = None, False
        while True:
            index = self.cache.allocate_decodes(running, index, self.max_num_batched_tokens, step)
            if step.num_tokens >= self.max_num_batched_tokens:
                return
            # A step that has preempted is too short of blocks for newcomers.
            if index >= len(running) and (
                self.num_preemptions > preemptions or not self._admit(step, deferred)
            ):
                return
            sequence = running[index]
            index += 1
            if sequence.num_computed < len(sequence.tokens) and not sequence.held:
                yield sequence

    def _run(self, sequence: Sequence, step: Step) -> bool:
        """Gives the sequence a chunk, for which younger ones may have to give way.

        Returns False if what is left of the budget is less than its smallest chunk.
        """
        count = len(sequence.tokens) - sequence.num_computed
        budget = self.max_num_batched_tokens - step.num_tokens
        if count > budget and (count := budget) < self.cache.smallest_chunk(sequence):
            return False
        if not (count := self._patches.fit(sequence.tiles, sequence.num_computed, count)):
            return True
        while (chunk := self.cache.allocate(sequence, count, step)) is None:
            youngest = self.running[-1]
            if self._admitted or any(chunk.sequence is youngest for chunk in step.chunks):
                return True  # this step already counts on that one
            self._preempt(step)
            if youngest is sequence:
                return True
        self._patches.spend(sequence.tiles, chunk.start, len(chunk.tokens))
        if sequence.row < 0:
            sequence.row = self._free_rows.pop()
            step.new_rows.append(chunk)
        return True

    def _admit(self, step: Step, deferred: list[Sequence]) -> bool:
        """Starts the first waiting sequence, if it has room."""
        waiting, place = self.waiting, 0
        budget = self.max_num_batched_tokens - step.num_tokens
        if deferred and sum(map(_num_pending, deferred)) >= budget:
            # Those tenants have enough to go on with, and their next prompts may share a prefix.
            last = self._shares.going_last()
            place = next((i for i, s in enumerate(waiting) if s.tenant not in last), len(waiting))
        if place == len(waiting) or (sequence := waiting[place]).tokens[-1] == PLACEHOLDER:
            return False
        if not (self._has_row_for(sequence) and self.cache.start(sequence, step)):
            return False
        if sequence.num_forks:
            self._forking.add(sequence)
        sequence.queue, self._admitted = self.running, True
        self.running.append(sequence)
        del waiting[place]
        return True

    def _has_row_for(self, sequence: Sequence) -> bool:
        most_kept = self._shares.part(self.max_num_seqs) - 1  # rows, for one sequence's forks
        kept = sum(min(s.num_forks, most_kept) for s in (*self._forking, sequence))
        return not self.running or len(self.running) + kept < self.max_num_seqs

    def _enforce_shares(self, step: Step) -> None:
        running, most = self.running, self.max_num_seqs
        if self._shares.contested and (
            self.waiting or len(running) > most or not self.cache.has_room_for(len(running))
        ):
            self._demote_excess(step)
        while len(running) > most:  # there are more forks than rows
            self._preempt(step)

    def _demote_excess(self, step: Step) -> None:
        """Moves the sequences that are over their tenant's share to the back of both queues.

        Running ones among them then give way to the oldest that waits, if it lacks room.
        """
        running, waiting = self.running, self.waiting
        queued = itertools.chain(running, waiting)
        excess = self._shares.excess(queued, self.max_num_seqs, self.cache.num_tokens)
        if not (excess or self._had_excess):
            return
        self._had_excess = bool(excess)
        running.sort(key=excess.__contains__)
        ahead = sorted((s for s in waiting if s not in excess), key=attrgetter("arrival"))
        behind = [sequence for sequence in waiting if sequence in excess]
        waiting.clear()
        waiting.extend(ahead + behind)
        first = ahead[0] if ahead and ahead[0].tokens[-1] != PLACEHOLDER else None
        while running and running[-1] in excess:
            content = not first or (self._has_row_for(first) and self.cache.can_start(first))
            if content and len(running) <= self.max_num_seqs:
                break
            self._preempt(step, len(ahead))

    def _break_deadlock(self, step: Step) -> None:
        """If all that run await siblings for which they have left no room, they take turns."""
        idle = self.running and self.waiting and not self._num_pending_steps
        if idle and all(sequence.awaits_siblings for sequence in self.running):
            self._preempt(step)

    def _preempt(self, step: Step, place: int = 0) -> None:
        """Sends the last one back to wait. What the swap space cannot take is computed again."""
        sequence = self.running.pop()
        if sequence.awaits_siblings:  # it goes behind them, or it would only take its row again
            places = (i for i, s in enumerate(self.waiting, 1) if s.arrival == sequence.arrival)
            place = max([place, *places])
        if self.cache.swap_out(sequence, step):
            self.num_swap_outs += 1
        else:
            self.cache.free(sequence)
        self._requeue(sequence, place)
        self.num_preemptions += 1

    def _requeue(self, sequence: Sequence, place: int) -> None:
        self._free_row(sequence)
        sequence.queue = self.waiting
        self.waiting.insert(place, sequence)

    def _free_row(self, sequence: Sequence) -> None:
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
        sequence.row = -1
        self._forking.discard(sequence)
        if sequence is self._goes_first:
            self._goes_first = None


def _num_pending(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.num_computed
