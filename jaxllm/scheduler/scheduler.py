"""Continuous batching under one token budget.

There is no prefill or decode phase: every sequence has pending tokens, and a step computes as many
as the budget allows, oldest sequence first. Chunked prefill, prefix hits, forks and recomputation
after a preemption are all that one case. Only a group that is over its fair share (`shares.py`)
loses its place in that order.

A step counts as done from the moment that it is scheduled, since the device runs steps in order.
So the next can be scheduled while it runs, and blocks that it uses can be handed on at once.
"""

import itertools
import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from jaxllm.scheduler.kv.block_pool import BlockPool, SwapPool, block_key
from jaxllm.scheduler.needs import Needs
from jaxllm.scheduler.sequence import PLACEHOLDER, Sequence
from jaxllm.scheduler.shares import Shares
from jaxllm.scheduler.step import Chunk, Step
from jaxllm.spec_decode.ngram import Drafting


@dataclass
class Scheduler:
    """The pool must be able to hold the longest sequence, so that the oldest always advances."""

    pool: BlockPool
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool = True
    swap: SwapPool = field(default_factory=SwapPool)
    needs: Needs = field(default_factory=Needs)
    drafting: Drafting = field(default_factory=Drafting)
    running: list[Sequence] = field(default_factory=list)  # the last gives way first
    waiting: deque[Sequence] = field(default_factory=deque)  # the first starts next
    num_preemptions: int = 0
    num_swap_outs: int = 0  # the preemptions that kept their blocks
    num_drafted: int = 0  # tokens
    num_accepted: int = 0

    def __post_init__(self) -> None:
        self._free_rows = list(range(self.max_num_seqs))[::-1]
        self._arrivals = itertools.count()
        self._shares = Shares()
        self._had_excess = False  # if so, some may be due to return to their old places
        self._num_in_flight = 0
        self._switch = self.needs.short_length if self.needs.switches else math.inf
        self._forking: set[Sequence] = set()  # running ones that have had seats kept for them
        self._refused: Sequence | None = None  # for lack of blocks, and nothing has changed since
        self._squeezed: Sequence | None = None  # had too little budget left for its encoder

    def add(self, *sequences: Sequence, group: Hashable = None) -> None:
        """Queues a new sequence, or those of a request that were removed."""
        arrival = next(self._arrivals)
        for sequence in sequences:
            sequence.queue, sequence.arrival, sequence.group = self.waiting, arrival, group
            self._shares.join(group)
        self.waiting += sequences

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Queues `child` beside `parent`, on its blocks. Only its last token may be new."""
        child.queue, child.arrival, child.group = parent.queue, parent.arrival, parent.group
        if parent.queue is not None:
            parent.queue.insert(parent.queue.index(parent) + 1, child)
            self._shares.join(child.group)
        if parent.queue is self.running:
            child.num_computed = self._resume(parent.num_computed, len(child.tokens) - 1)
            child.blocks = parent.blocks[: self._blocks_for(child.num_computed)]
            child.keys = parent.keys[: child.num_computed // self.block_size]
            child.num_published = min(parent.num_published, len(child.keys))
            child.num_dropped = parent.num_dropped
            self.pool.share(child.blocks[child.num_dropped :])

    def remove(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds. A step in flight may still name it."""
        if sequence.queue is not None:
            sequence.queue.remove(sequence)
            self._shares.leave(sequence.group)
            self._clear(sequence)
            sequence.queue = None

    def take_back(self, sequence: Sequence) -> None:
        """Has it draw again the token that the latest step is drawing, which must be ignored."""
        if sequence.tokens[-1] == PLACEHOLDER:
            sequence.tokens.pop()
        self._clear(sequence)
        if sequence.queue is self.running:
            self.running.remove(sequence)
            self._requeue(sequence, 0)

    def reset(self) -> None:
        """For when the cache and the steps in flight are lost. Every sequence starts again."""
        while self.running:
            self._requeue(self.running.pop(), 0)
        self.pool.forget_idle()
        for sequence in self.waiting:
            self._clear(sequence)
        self._num_in_flight = 0

    def schedule(self) -> Step:
        """The next step. Its blocks must be moved, and its chunks, if any, run and finished."""
        step = Step()
        if self.waiting and not self.running:
            self.pool.shrink()
        if self._shares.contested:
            self._share_out(step)
        while len(self.running) > self.max_num_seqs:  # more forks than seats
            self._preempt(step)
        preemptions, going_last = self.num_preemptions, self._shares.going_last()
        put_off: list[Sequence] = []  # those that go last, and have their blocks
        running, chunks, size, shared = self.running, step.chunks, self.block_size, self.pool.shared
        budget, index, window = self.max_num_batched_tokens, 0, self.needs.window
        if self._squeezed:  # the older ones wait a step, or it would wait for them to end
            index, self._squeezed = running.index(self._squeezed), None
        while budget:
            if index == len(running):
                tight = self.num_preemptions > preemptions  # no time for newcomers
                if tight or not self._admit(step, put_off, budget):
                    break
            sequence = running[index]
            tokens, start = sequence.tokens, sequence.num_computed
            length = len(tokens)
            if start == length or sequence.held:  # it waits for its owner
                index += 1
                continue
            if length > self._switch >= sequence.planned:
                if tokens[-1] == PLACEHOLDER:
                    index += 1
                else:
                    self._replan(sequence)
                continue
            seated = sequence.row >= 0
            if window and seated and not sequence.num_forks:
                self._drop_blocks(sequence)
            blocks = sequence.blocks
            ready = seated and length <= len(blocks) * size and blocks[start // size] not in shared
            if not ready and not self._grow(sequence, step):
                self._preempt(step)
                continue
            index += 1
            if going_last and length - start > 1 and sequence.group in going_last:
                put_off.append(sequence)
            elif not start and budget < sequence.num_encoded:
                self._squeezed = sequence
                break
            else:
                budget -= self._add_chunk(step, sequence, budget)
        for sequence in put_off:
            if budget and (sequence.num_computed or budget >= sequence.num_encoded):
                budget -= self._add_chunk(step, sequence, budget)
        if not budget or put_off:
            self._shares.record(step, self.max_num_batched_tokens)
        stuck = not chunks and not self._num_in_flight and running and self.waiting
        if stuck and all(sequence.awaits_siblings for sequence in running):
            self._preempt(step)  # they have left their siblings no room, so they take turns
        step.num_tokens = self.max_num_batched_tokens - budget
        self._draft(step, min(budget, self.drafting.room(step.num_tokens)))
        step.extent = self.pool.extent
        self._num_in_flight += bool(chunks)
        return step

    def finish(self, step: Step, sound: list[bool]) -> None:
        """Offers the blocks that a step has filled for reuse, unless their chunk went NaN."""
        self._num_in_flight -= 1
        for index, filled in step.filled:
            chunk = step.chunks[index]
            sequence = chunk.sequence
            if sound[index] and sequence.blocks is chunk.blocks:
                for place in range(sequence.num_published, filled):
                    self.pool.publish(sequence.blocks[place], self._key(sequence, place))
                sequence.num_published = filled
                if len(chunk.tokens) > 1:  # part of a prompt, which the next one may start with
                    self._refused = None

    def settle(self, step: Step) -> None:
        """Keeps the guesses that their sequences have been given since the step was finished."""
        for chunk in (step.chunks[index] for index in step.drafted):
            sequence, blocks = chunk.sequence, chunk.blocks
            accepted = len(sequence.tokens) - chunk.start - 2
            self.num_drafted += len(chunk.tokens) - 1
            self.num_accepted += accepted
            assert sequence.lookup
            sequence.lookup.judge(accepted)
            if sequence.blocks is blocks:
                sequence.num_computed += accepted
                needed = self._blocks_for(sequence.num_computed)
                self.pool.release(blocks[needed:])
                del blocks[needed:]
                self._refused = None

    def _share_out(self, step: Step) -> None:
        """Moves the sequences that are over their group's share to the back of both queues.

        Running ones among them then give way to the oldest that waits, if it lacks room.
        """
        running, waiting, pool = self.running, self.waiting, self.pool
        if not waiting and len(running) <= min(self.max_num_seqs, pool.num_available):
            return  # there is enough for all
        room = self.max_num_seqs, pool.num_blocks - 1, self.block_size
        excess = self._shares.excess(itertools.chain(running, waiting), *room)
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
            crowded = len(running) > self.max_num_seqs
            if not crowded and (not first or self._find_room(first) is not None):
                break
            self._preempt(step, len(ahead))

    def _add_chunk(self, step: Step, sequence: Sequence, budget: int) -> int:
        """For as many of its pending tokens as the budget allows. Returns how many that is."""
        tokens, start, chunks = sequence.tokens, sequence.num_computed, step.chunks
        length = len(tokens)
        end = length if length - start <= budget else start + budget
        chunk = Chunk(sequence, tokens[start:end], start, sequence.blocks, end == length)
        if sequence.row < 0:
            sequence.row = self._free_rows.pop()
            step.seated.append(chunk)
        if sequence.unscored and end > sequence.unscored.start:
            count = end - sequence.unscored.start
            step.scored.append((len(chunks), sequence.unscored[:count]))
            sequence.unscored = sequence.unscored[count:]
        if end // self.block_size > sequence.num_published and self.prefix_caching:
            step.filled.append((len(chunks), end // self.block_size))
        if end == length and length + 1 < sequence.max_len:
            tokens.append(PLACEHOLDER)
        chunks.append(chunk)
        sequence.num_computed = end
        return end - start

    def _draft(self, step: Step, room: int) -> None:
        """Adds guesses to the chunks that decode. They take only blocks that nobody holds."""
        for index, chunk in enumerate(step.chunks if room > 0 else ()):
            sequence, blocks, end = chunk.sequence, chunk.blocks, chunk.start + 1
            if len(chunk.tokens) > 1 or sequence.num_forks or not sequence.lookup:
                continue
            slots = (len(blocks) + self.pool.num_available) * self.block_size
            switch = self._switch if sequence.planned <= self._switch else math.inf
            most = min(self.drafting.most, room, min(sequence.max_len - 1, slots, switch) - end)
            awaited = chunk.tokens[0] == PLACEHOLDER
            if most > 0 and (
                guesses := sequence.lookup.draft(sequence.tokens, end - awaited, awaited, int(most))
            ):
                self._extend(blocks, end + len(guesses))
                chunk.tokens += guesses
                step.drafted.append(index)
                step.num_tokens += len(guesses)
                room -= len(guesses)

    def _admit(self, step: Step, put_off: list[Sequence], budget: int) -> bool:
        """Starts the first waiting sequence, if all of its tokens have room."""
        waiting, place = self.waiting, 0
        if put_off and sum(len(s.tokens) - s.num_computed for s in put_off) >= budget:
            # Those groups have enough to go on with, and their next prompts may share a prefix.
            last = self._shares.going_last()
            place = next((i for i, s in enumerate(waiting) if s.group not in last), len(waiting))
        if place == len(waiting) or (sequence := waiting[place]).tokens[-1] == PLACEHOLDER:
            return False
        if (found := self._find_room(sequence)) is None:
            return False
        dropped, prefix = found
        known = dropped + len(prefix)
        self.pool.share(prefix)
        restored = [(block, self.pool.allocate()) for block in sequence.swapped[len(prefix) :]]
        step.swap_ins += restored
        self.swap.release(sequence.swapped)
        sequence.blocks = [0] * dropped + prefix + [block for _, block in restored]
        sequence.swapped, sequence.num_dropped, sequence.num_published = [], dropped, known
        resumed = self._resume(sequence.num_computed, _reusable(sequence))
        sequence.num_computed = max(known * self.block_size, resumed)
        if sequence.num_forks:
            self._forking.add(sequence)
        sequence.queue = self.running
        self.running.append(sequence)
        del waiting[place]
        return True

    def _find_room(self, sequence: Sequence) -> tuple[int, list[int]] | None:
        """Its cached prefix, if it can have a seat and blocks for the rest of its tokens."""
        most_kept = self._shares.part(self.max_num_seqs) - 1  # seats, for one sequence's forks
        kept = sum(min(s.num_forks, most_kept) for s in (*self._forking, sequence))
        if self.running and len(self.running) + kept >= self.max_num_seqs:
            return None
        if sequence is self._refused:
            return None
        if len(sequence.tokens) > self._switch >= sequence.planned:
            self._replan(sequence)
        dropped, prefix = self._find_prefix(sequence, _reusable(sequence) // self.block_size)
        needed = self._blocks_for(len(sequence.tokens)) - dropped - len(prefix)
        if needed + self.pool.count_idle(prefix) > self.pool.num_available:
            self._refused = sequence
            return None
        return dropped, prefix

    def _find_prefix(self, sequence: Sequence, most: int) -> tuple[int, list[int]]:
        """The longest start that the cache has: how many blocks need no reading, and the rest."""
        if self.needs.window and sequence.swapped:
            return sequence.num_dropped, []
        places = range(most if self.prefix_caching else 0)
        found = (self.pool.find(self._key(sequence, place)) for place in places)
        if not self.needs.window:
            return 0, list(itertools.takewhile(bool, found))
        blocks, gap, best = list(found), -1, (0, 0)
        for place, block in enumerate(blocks):
            gap = gap if block else place
            if (first := self._blocks_behind((place + 1) * self.block_size)) > gap:
                best = first, place + 1
        return best[0], blocks[slice(*best)]

    def _resume(self, computed: int, most: int) -> int:
        """From where a sequence can go on, if it may keep only `most` of the computed tokens."""
        if computed > most and self.needs.snapshots:
            return most - most % self.block_size
        return min(computed, most)

    def _drop_blocks(self, sequence: Sequence) -> None:
        """Frees those that its next token cannot see, once they have been offered for reuse."""
        first, end = sequence.num_dropped, self._blocks_behind(sequence.num_computed)
        if first < (end := min(end, sequence.num_published) if self.prefix_caching else end):
            self.pool.release(sequence.blocks[first:end])
            sequence.blocks[first:end] = [0] * (end - first)
            sequence.num_dropped, self._refused = end, None

    def _replan(self, sequence: Sequence) -> None:
        """Has a sequence that is no longer short computed again."""
        self._clear(sequence)
        sequence.planned, sequence.keys = len(sequence.tokens), []
        sequence.num_dropped = sequence.num_published = 0

    def _grow(self, sequence: Sequence, step: Step) -> bool:
        """Gives the sequence blocks of its own for all its pending tokens, if the pool has them."""
        blocks, first = sequence.blocks, sequence.num_computed // self.block_size
        missing = self._blocks_for(len(sequence.tokens)) - len(blocks)
        shares = first < len(blocks) and blocks[first] in self.pool.shared
        if missing + shares > self.pool.num_available:
            return False
        if shares:
            source, blocks[first] = blocks[first], self.pool.allocate()
            step.copies.append((source, blocks[first]))
            self.pool.release([source])
        self.pool.forget(blocks[first : first + 1])  # a parent may have filled it
        self._extend(blocks, len(sequence.tokens))
        return True

    def _extend(self, blocks: list[int], tokens: int) -> None:
        blocks += [self.pool.allocate() for _ in range(self._blocks_for(tokens) - len(blocks))]
        self.pool.reach(len(blocks))  # the device's tables are only as wide as its pool

    def _preempt(self, step: Step, place: int = 0) -> None:
        """Sends the last one back to wait. What the swap space cannot take is computed again."""
        sequence = self.running.pop()
        if sequence.awaits_siblings:  # behind them, or it would only take its own seat again
            places = (i for i, s in enumerate(self.waiting, 1) if s.arrival == sequence.arrival)
            place = max([place, *places])
        written = sequence.blocks[sequence.num_dropped : self._blocks_for(sequence.num_computed)]
        if 0 < len(written) <= self.swap.num_available:
            sequence.swapped = [self.swap.allocate() for _ in written]
            step.swap_outs += zip(written, sequence.swapped, strict=True)
            self.num_swap_outs += 1
        else:
            sequence.num_computed = 0
        self._requeue(sequence, place)
        self.num_preemptions += 1

    def _requeue(self, sequence: Sequence, place: int) -> None:
        self._release(sequence)
        sequence.queue = self.waiting
        self.waiting.insert(place, sequence)

    def _clear(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.swap.release(sequence.swapped)
        sequence.swapped, sequence.num_computed = [], 0

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks[sequence.num_dropped :])
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
        sequence.blocks, sequence.row, self._refused = [], -1, None
        self._forking.discard(sequence)
        if sequence is self._squeezed:
            self._squeezed = None

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _blocks_behind(self, position: int) -> int:
        return self.needs.first_seen(position) // self.block_size

    def _salt(self, sequence: Sequence) -> bytes:
        """All but its tokens that decides whose blocks a sequence may reuse."""
        return b"%d %b %b" % (sequence.adapter, self.needs.salt(sequence.planned), sequence.salt)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """The key of a full block. Blocks are asked for in order, and hashed once."""
        if index == len(sequence.keys):
            tokens = sequence.tokens[index * self.block_size : (index + 1) * self.block_size]
            parent = sequence.keys[-1] if index else self._salt(sequence)
            sequence.keys.append(block_key(parent, tokens))
        return sequence.keys[index]


def _reusable(sequence: Sequence) -> int:
    """A token whose prediction is wanted has to be computed, and so has the last one."""
    return sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
