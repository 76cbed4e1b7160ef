"""A state machine that drives the scheduler as the engine does, against a model of the device."""

from collections import Counter, deque
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxllm.scheduler.kv.block_pool import BlockPool, SwapPool
from jaxllm.scheduler.needs import Needs
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import PLACEHOLDER, Sequence
from jaxllm.spec_decode.ngram import Drafting

BLOCK = 4
MAX_LEN = 16
NEEDS = [
    Needs(),
    Needs(snapshots=True),
    Needs(short_length=6),
    *(Needs(window=window) for window in (1, 3, 6)),
    Needs(window=5, short_length=8, switches=True),
]


def successor(tokens):
    return (sum(tokens) + len(tokens) // 3) % 2  # few tokens, so that prefixes collide


class Guesser:
    """Knows the successors, and gets some wrong."""

    def __init__(self, random):
        self.random = random

    def draft(self, tokens, known, skipped, most):
        text = tokens[:known]
        assert PLACEHOLDER not in text
        for _ in range(skipped + self.random.randint(0, most)):
            text.append(successor(text) ^ (len(text) % 5 == 0))
        return text[known + skipped :]

    def judge(self, accepted):
        assert accepted >= 0


class Device:
    """A slot holds the whole prefix that its key and value depend on, so a wrong read shows."""

    def __init__(self, needs):
        self.needs = needs
        self.blocks, self.swap, self.tables, self.history = {}, {}, {}, {}

    def run(self, step):
        """Returns each chunk's tokens from the start of its sequence."""
        self.blocks = {block: held for block, held in self.blocks.items() if block <= step.extent}
        assert all(max(len(chunk.blocks), *chunk.blocks) <= step.extent for chunk in step.chunks)
        for moves, source, target in (
            (step.swap_outs, self.blocks, self.swap),
            (step.copies, self.blocks, self.blocks),
            (step.swap_ins, self.swap, self.blocks),
        ):
            for old, new in moves:
                target[new] = dict(source[old])
        for chunk in step.seated:
            self.tables[chunk.sequence.row] = dict(enumerate(chunk.blocks if chunk.start else ()))
            self.history[chunk.sequence.row] = {}
        prefixes = list(map(self._write, step.chunks))
        for chunk, prefix in zip(step.chunks, prefixes, strict=True):
            table = self.tables[chunk.sequence.row]
            for at in range(self.needs.first_seen(chunk.start), len(prefix)):
                assert self.blocks[table[at // BLOCK]][at % BLOCK] == self._kept(chunk, prefix, at)
            if chunk.samples:
                self.history[chunk.sequence.row][len(prefix)] = successor(prefix)
        return prefixes

    def _write(self, chunk):
        row, prefix = chunk.sequence.row, chunk.sequence.tokens[: chunk.start]
        if self.needs.snapshots and chunk.start:
            assert self.blocks[self.tables[row][(chunk.start - 1) // BLOCK]]["state"] == prefix
        for at, token in enumerate(chunk.tokens, chunk.start):
            prefix = [*prefix, self.history[row][at] if token == PLACEHOLDER else token]
            block = self.tables[row][at // BLOCK] = chunk.blocks[at // BLOCK]
            self.blocks.setdefault(block, {})[at % BLOCK] = self._kept(chunk, prefix, at)
            self.blocks[block]["state"] = prefix
        assert PLACEHOLDER not in prefix
        return prefix

    def _kept(self, chunk, prefix, at):
        """With the length that its RoPE saw. One that switches must be alike for all tokens."""
        planned, short = chunk.sequence.planned, self.needs.short_length
        if self.needs.switches:
            return prefix[: at + 1], max(planned, len(prefix)) > short
        return prefix[: at + 1], max(planned, at + 1, short)


@dataclass(eq=False)
class Request:
    sequences: list
    max_len: int
    width: int  # of its beams, or 0
    unscored: list
    reported: set = field(default_factory=set)
    paused: bool = False
    group: int = 0


class Machine(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(MAX_LEN // BLOCK, 9),
        max_idle=st.none() | st.integers(0, 3),
        first=st.integers(0, 2),
        seqs=st.integers(1, 5),
        budget=st.integers(1, 20),
        caching=st.booleans(),
        swap=st.sampled_from([0, 2, 5, 30]),
        needs=st.sampled_from(NEEDS),
        drafted=st.sampled_from([0, 2, 6]),
        groups=st.sampled_from([1, 2, 9]),
        random=st.randoms(use_true_random=False),
    )
    def start(self, blocks, max_idle, first, seqs, budget, caching, swap, needs, **more):
        drafted, random, self.num_groups = more["drafted"], more["random"], more["groups"]
        self.in_order = self.num_groups == 1  # nothing has had a reason to change places
        pool = BlockPool(blocks + 1, max_idle, first)
        self.scheduler = Scheduler(pool, BLOCK, seqs, budget, caching, SwapPool(swap), needs)
        self.scheduler.drafting = Drafting(0 if needs.snapshots else drafted, 12)
        self.device, self.random = Device(needs), random
        self.owners, self.flights = {}, deque()

    @property
    def requests(self):
        return list(dict.fromkeys(self.owners.values()))

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=MAX_LEN - 3),
        more=st.integers(1, 9),
        forks=st.integers(0, 4),
        beams=st.booleans(),
        scored=st.booleans(),
        group=st.integers(0, 8),
    )
    def arrive(self, prompt, more, forks, beams, scored, group):
        max_len, unscored = min(len(prompt) + more, MAX_LEN), range((len(prompt) - 1) * scored)
        sequence = Sequence(prompt.copy(), Sampler(), 0 if beams else max_len, forks, unscored)
        sequence.planned, sequence.lookup = len(prompt), Guesser(self.random)
        if not (self.scheduler.prefix_caching or scored) and self.device.needs == Needs():
            sequence.num_encoded = min(len(prompt) - 1, self.scheduler.max_num_batched_tokens)
        self.owners[sequence] = Request([sequence], max_len, (forks + 1) * beams, list(unscored))
        self.owners[sequence].group = group % self.num_groups
        self.scheduler.add(sequence, group=self.owners[sequence].group)

    @precondition(lambda self: self.owners)
    @rule(index=st.integers(0, 9))
    def hold_or_release(self, index):
        sequence = list(self.owners)[index % len(self.owners)]
        sequence.held = not sequence.held

    @precondition(lambda self: len(self.flights) == 1)
    @rule(index=st.integers(0, 9))
    def take_back(self, index):
        step = self.flights[0][0]
        chunk = step.chunks[index % len(step.chunks)]
        if chunk.samples and not step.drafted and chunk.sequence in self.owners:
            chunk.samples = self.in_order = False
            self.scheduler.take_back(chunk.sequence)

    @precondition(lambda self: self.owners)
    @rule(index=st.integers(0, 9), action=st.sampled_from(["abort", "stop", "pause", "blink"]))
    def interfere(self, index, action):
        request = self.requests[index % len(self.requests)]
        if action == "pause":
            self.toggle(request)
        elif action == "blink":  # it is back while its last token is still being drawn
            self.launch()
            self.toggle(request)
            self.toggle(request)
            self.launch()
        elif action == "abort":
            for sequence in request.sequences.copy():
                self.end(sequence)
        elif not request.width:
            self.end(request.sequences[index % len(request.sequences)])

    @precondition(lambda self: self.flights)
    @rule(really=st.sampled_from([False] * 5 + [True]))
    def lose_the_cache(self, really):
        if really:
            lost = {chunk.sequence for step, _ in self.flights for chunk in step.chunks}
            for request in self.requests:
                for sequence in request.sequences.copy() if lost & {*request.sequences} else ():
                    self.end(sequence)
            self.flights.clear()
            self.scheduler.reset()
            self.device = Device(self.device.needs)

    @rule(count=st.integers(1, 5), run_ahead=st.booleans())
    def work(self, count, run_ahead):
        for _ in range(count):
            self.launch()
            if run_ahead:
                self.launch()
            self.collect()

    @rule()
    def launch(self):
        flying = [chunk.sequence for step, _ in self.flights for chunk in step.chunks]
        if len(self.flights) == 2 or any(sequence.max_len == 0 for sequence in flying):
            return
        if any(step.drafted for step, _ in self.flights):
            return
        scheduler = self.scheduler
        oldest = next((s for s in [*scheduler.running, *scheduler.waiting]), None)
        oldest, step = scheduler._squeezed or oldest, scheduler.schedule()
        assert step.num_tokens == sum(len(chunk.tokens) for chunk in step.chunks)
        assert step.num_tokens <= scheduler.max_num_batched_tokens
        rows = [chunk.sequence.row for chunk in step.chunks]
        assert len(set(rows)) == len(rows)
        assert set(rows) <= set(range(scheduler.max_num_seqs))
        assert all(chunk.samples for chunk in step.chunks[:-1]), "only the last stops short"
        assert not any(chunk.sequence.held for chunk in step.chunks)
        if oldest and oldest.max_len and not oldest.held and not self.flights:
            if self.num_groups == 1:
                assert step.chunks[0].sequence is oldest, "the oldest always advances"
            elif all(s.max_len and not s.held for s in self.owners):
                assert step.chunks

        users = self.users()
        for chunk in step.chunks:
            assert chunk.start or len(chunk.tokens) >= chunk.sequence.num_encoded
            assert not 0 < chunk.start < chunk.sequence.num_encoded
            written = chunk.blocks[chunk.start // BLOCK :]
            assert all(users[block] == 1 for block in written), "a shared block is never written"
            assert not any(block in scheduler.pool._key_of for block in written), "nor one on offer"
        for index, positions in step.scored:
            chunk = step.chunks[index]
            assert (
                chunk.start <= positions.start < positions.stop <= chunk.start + len(chunk.tokens)
            )
            for position in positions:
                assert self.owners[chunk.sequence].unscored.pop(0) == position
        prefixes = self.device.run(step)
        if step.chunks:
            self.flights.append((step, prefixes))

    @rule()
    def collect(self):
        if not self.flights:
            return
        step, prefixes = self.flights.popleft()
        self.scheduler.finish(step, [True] * len(step.chunks))
        for index, (chunk, guessed) in enumerate(zip(step.chunks, prefixes, strict=True)):
            sequence = chunk.sequence
            if not chunk.samples or not (request := self.owners.get(sequence)):
                continue
            prefix = guessed[: chunk.start + 1] if index in step.drafted else guessed
            assert sequence.tokens[: len(prefix)] == prefix
            assert not request.unscored
            forks, sequence.num_forks = sequence.num_forks, 0
            if request.width:
                request.reported.add(sequence)
                self.select(request)
                continue
            for _ in range(forks):
                self.fork(sequence, prefix.copy())
            assert len(guessed) < request.max_len
            for length in range(len(prefix), len(guessed) + 1):
                sequence.tokens[length : length + 1] = [successor(guessed[:length])]
                if sequence.tokens[: length + 1] != guessed[: length + 1]:
                    break
            if length + 1 == request.max_len:
                self.end(sequence)
        self.scheduler.settle(step)

    def select(self, request):
        parents = request.sequences.copy()
        if len(request.reported) < len(parents):
            return
        request.reported = set()
        width = request.width if len(parents[0].tokens) + 1 < request.max_len else 0
        children = Counter(self.random.choice(parents) for _ in range(width))
        for parent in parents:
            for child in range(1, children[parent]):
                self.fork(parent, [*parent.tokens, child % 2])
            if children[parent]:
                parent.tokens.append(0)
            else:
                self.end(parent)

    def fork(self, parent, tokens):
        child = Sequence(tokens, parent.sampler, parent.max_len)
        child.planned, child.num_encoded = parent.planned, parent.num_encoded
        self.owners[child] = self.owners[parent]
        self.owners[child].sequences.append(child)
        self.scheduler.fork(parent, child)

    def end(self, sequence):
        self.owners.pop(sequence).sequences.remove(sequence)
        self.scheduler.remove(sequence)

    def toggle(self, request):
        request.paused = not request.paused
        if request.paused:
            for sequence in request.sequences:
                self.scheduler.remove(sequence)
        else:
            self.scheduler.add(*request.sequences, group=request.group)

    def users(self):
        return Counter(block for sequence in self.owners for block in sequence.blocks if block)

    @invariant()
    def every_block_is_in_exactly_one_place(self):
        pool, swap, users = self.scheduler.pool, self.scheduler.swap, self.users()
        assert pool._users == users
        assert pool.shared == {block for block, count in users.items() if count > 1}
        untouched = range(pool._first_untouched, pool.num_blocks)
        assert sorted([*users, *pool._free, *pool._idle, *untouched]) == [
            *range(1, pool.num_blocks)
        ]
        swapped = [block for sequence in self.owners for block in sequence.swapped]
        assert sorted(swapped + swap._free) == [*range(len(swapped + swap._free))]
        assert swap.num_available == swap.num_blocks - len(swapped) >= 0

    @invariant()
    def one_group_is_served_in_the_order_of_arrival(self):
        queued = [*self.scheduler.running, *self.scheduler.waiting]
        if self.in_order:
            assert [s.arrival for s in queued] == sorted(s.arrival for s in queued)
        assert Counter(queued) == Counter(s for s, r in self.owners.items() if not r.paused)

    def teardown(self):
        """Every request ends."""
        for sequence in getattr(self, "owners", ()):
            sequence.held = False
        for request in self.requests if hasattr(self, "owners") else ():
            if request.paused:
                self.toggle(request)
        for turn in range(20_000):
            if not getattr(self, "owners", None):
                return
            self.work(1, run_ahead=turn % 3 == 0)
            self.every_block_is_in_exactly_one_place()
        raise AssertionError("some request never ends")


TestMachine = Machine.TestCase
TestMachine.settings = settings(settings.default, max_examples=700, stateful_step_count=30)
