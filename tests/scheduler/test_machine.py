"""A state machine that drives the scheduler as the engine does, against a model of the device."""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.specs import CrossAttention, Latent, Recurrent, SharedWith
from jaxllm.runner.pools import PoolPlanner
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import PLACEHOLDER, Sequence
from jaxllm.scheduler.speculation import Speculation
from tests.scheduler.helpers import BLOCK, FULL, RECURRENT, sliding

MAX_LEN = 32
KINDS = "full", "sliding", "cross", "latent", "recurrent"
MIXES = [mix for count in range(1, 6) for mix in itertools.combinations(KINDS, count)]


def layout_of(mix, windows):
    layers = {
        "full": [FULL, SharedWith(0)],
        "sliding": list(map(sliding, windows)),
        "cross": [CrossAttention(1, 8)],
        "latent": [Latent(8)],
        "recurrent": [RECURRENT],
    }
    return CacheLayout.of([x for kind in mix for x in layers[kind]], BLOCK, None, shared=True)


def successor(tokens):
    return (sum(tokens) + len(tokens) // 3) % 2  # few tokens, so that prefixes collide


class Proposer:
    """Knows the successors, and gets some wrong."""

    def __init__(self, random):
        self.random = random

    def propose(self, tokens, known, skipped, most):
        text = tokens[:known]
        assert PLACEHOLDER not in text
        for _ in range(skipped + self.random.randint(0, most)):
            text.append(successor(text) ^ (len(text) % 5 == 0))
        return text[known + skipped :]

    def observe(self, accepted):
        assert accepted >= 0


class Device:
    """A slot holds the whole prefix that its contents depend on, so a wrong read shows."""

    def __init__(self, layout):
        self.layout, self.tables, self.history = layout, {}, {}
        self.pools, self.swaps = ([{} for _ in range(layout.num_pools)] for _ in range(2))

    def run(self, step):
        """Returns each chunk's tokens from the start of its sequence."""
        for blocks, swap, moves, extent in zip(
            self.pools, self.swaps, step.moves, step.extents, strict=True
        ):
            for block in [block for block in blocks if block > extent]:
                del blocks[block]
            for listed, source, target in zip(
                moves, (blocks, blocks, swap), (swap, blocks, blocks), strict=True
            ):
                for old, new in listed:
                    target[new] = dict(source[old])
        for chunk in step.new_rows:
            tables = [dict(enumerate(table if chunk.start else ())) for table in chunk.tables]
            self.tables[chunk.sequence.row], self.history[chunk.sequence.row] = tables, {}
        prefixes = list(map(self._tokens, step.chunks))
        # A group runs after those before it have written, since they may share its arrays.
        for index, (spec, pool) in enumerate(self.layout.groups):
            run = self._recur if isinstance(spec, Recurrent) else self._attend
            written = run(index, self.pools[pool], list(zip(step.chunks, prefixes, strict=True)))
            assert len(set(written)) == len(written), "no two chunks write to one block"
            assert all(0 < block <= step.extents[pool] for block in written)
        for chunk, prefix in zip(step.chunks, prefixes, strict=True):
            if chunk.samples:
                self.history[chunk.sequence.row][len(prefix)] = successor(prefix)
        return prefixes

    def _tokens(self, chunk):
        history, prefix = self.history[chunk.sequence.row], chunk.sequence.tokens[: chunk.start]
        for at, token in enumerate(chunk.tokens, chunk.start):
            prefix.append(history[at] if token == PLACEHOLDER else token)
        assert PLACEHOLDER not in prefix
        return prefix

    def _attend(self, group, blocks, work):
        window, written = getattr(self.layout.groups[group].spec, "window", MAX_LEN), []
        for chunk, prefix in work:
            table, salt = self.tables[chunk.sequence.row][group], chunk.sequence.salt
            written += chunk.tables[group][chunk.start // BLOCK : -(-len(prefix) // BLOCK)]
            for at in range(chunk.start, len(prefix)):
                block = table[at // BLOCK] = chunk.tables[group][at // BLOCK]
                blocks.setdefault(block, {})[at % BLOCK] = group, salt, prefix[: at + 1]
        for chunk, prefix in work:
            table, salt = self.tables[chunk.sequence.row][group], chunk.sequence.salt
            for at in range(max(chunk.start + 1 - window, 0), len(prefix)):
                assert blocks[table[at // BLOCK]][at % BLOCK] == (group, salt, prefix[: at + 1])
        return written

    def _recur(self, group, slots, work):
        written = []
        for chunk, prefix in work:
            (own, *spare), salt = chunk.tables[group], chunk.sequence.salt
            assert not chunk.start or slots[own] == {salt: prefix[: chunk.start]}
            writes = {at: slot for (_, at), slot in (chunk.checkpoints or {}).items()}
            if spare:
                assert list(writes) == list(range(chunk.start + 1, len(prefix) + 1))
            else:
                assert all(chunk.start < at < len(prefix) and not at % BLOCK for at in writes)
            for at, slot in ({len(prefix): own} | writes).items():
                slots[slot] = {salt: prefix[:at]}
                written.append(slot)
        return written


@dataclass(eq=False)
class Request:
    sequences: list
    max_len: int
    width: int  # of its beams, or 0
    unscored: list
    reported: set = field(default_factory=set)
    paused: bool = False
    tenant: int = 0


class Machine(RuleBasedStateMachine):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix

    @initialize(
        windows=st.lists(st.sampled_from([1, 3, 6]), min_size=1, max_size=2),
        spare=st.lists(st.sampled_from([0, 1, 3, 9, 40]), min_size=3, max_size=3),
        max_evictable=st.none() | st.integers(0, 3),
        first=st.integers(0, 2),
        seqs=st.integers(1, 5),
        budget=st.integers(1, 20),
        small_chunk=st.integers(1, 4),
        interval=st.sampled_from([1, 2, 99]),
        caching=st.sampled_from([True, True, False]),
        swap=st.sampled_from([0, 2, 9, 99]),
        drafted=st.sampled_from([0, 2, 6]),
        tenants=st.sampled_from([1, 2, 9]),
        random=st.randoms(use_true_random=False),
    )
    def start(self, windows, spare, max_evictable, first, seqs, budget, **more):
        self.random, self.num_tenants = more["random"], more["tenants"]
        self.in_order = self.num_tenants == 1  # nothing has had a reason to change places
        layout = layout_of(self.mix, windows)
        least = PoolPlanner(layout, (), more["small_chunk"]).one_sequence(MAX_LEN)
        cache = CacheManager(
            layout,
            [
                BlockPool(sum(n), max_evictable, min(first, sum(n)))
                for n in zip(least, spare, strict=False)
            ],
            swap_blocks=[more["swap"]] * len(least),
            prefix_caching=more["caching"],
            small_chunk=more["small_chunk"],
            checkpoint_interval=more["interval"],
        )
        self.scheduler = Scheduler(cache, seqs, budget, Speculation(more["drafted"], 12))
        self.device, self.owners, self.pending = Device(layout), {}, deque()
        self.prompts = [[]]

    @property
    def requests(self):
        return list(dict.fromkeys(self.owners.values()))

    @rule(
        earlier=st.integers(0, 9),
        kept=st.integers(0, MAX_LEN),
        new=st.integers(1, MAX_LEN),
        salt=st.sampled_from([b"", b"", b"other"]),
        more=st.integers(1, 14),
        forks=st.integers(0, 4),
        beams=st.booleans(),
        scored=st.booleans(),
        tenant=st.integers(0, 8),
    )
    def arrive(self, earlier, kept, new, salt, more, forks, beams, scored, tenant):
        """Its prompt starts like an earlier one, with that one's output."""
        prompt = [t for t in self.prompts[earlier % len(self.prompts)][:kept] if t != PLACEHOLDER]
        prompt = [*prompt, *self.random.choices((0, 1), k=new)][: MAX_LEN - 3]
        max_len, unscored = min(len(prompt) + more, MAX_LEN), range((len(prompt) - 1) * scored)
        sequence = Sequence(prompt.copy(), Sampler(), 0 if beams else max_len, forks, unscored)
        sequence.salt, sequence.proposer = salt, Proposer(self.random)
        self.prompts.append(sequence.tokens)
        if "cross" in self.mix and not scored:
            sequence.num_encoded = min(len(prompt) - 1, self.scheduler.max_num_batched_tokens)
        self.owners[sequence] = Request([sequence], max_len, (forks + 1) * beams, list(unscored))
        self.owners[sequence].tenant = tenant % self.num_tenants
        self.scheduler.add(sequence, tenant=self.owners[sequence].tenant)

    @precondition(lambda self: self.owners)
    @rule(index=st.integers(0, 9))
    def hold_or_release(self, index):
        sequence = list(self.owners)[index % len(self.owners)]
        sequence.held = not sequence.held

    @precondition(lambda self: len(self.pending) == 1)
    @rule(index=st.integers(0, 9))
    def restart(self, index):
        step = self.pending[0][0]
        chunk = step.chunks[index % len(step.chunks)]
        if chunk.samples and not step.drafted and chunk.sequence in self.owners:
            chunk.samples = self.in_order = False
            self.scheduler.restart(chunk.sequence)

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

    @precondition(lambda self: self.pending)
    @rule(really=st.sampled_from([False] * 5 + [True]))
    def lose_the_cache(self, really):
        if really:
            lost = {chunk.sequence for step, _ in self.pending for chunk in step.chunks}
            for request in self.requests:
                for sequence in request.sequences.copy() if lost & {*request.sequences} else ():
                    self.end(sequence)
            self.pending.clear()
            self.scheduler.reset()
            self.device = Device(self.device.layout)

    @rule(count=st.integers(1, 5), run_ahead=st.booleans())
    def work(self, count, run_ahead):
        for _ in range(count):
            self.launch()
            if run_ahead:
                self.launch()
            self.collect()

    @rule()
    def launch(self):
        flying = [chunk.sequence for step, _ in self.pending for chunk in step.chunks]
        if len(self.pending) == 2 or any(sequence.max_len == 0 for sequence in flying):
            return
        if any(step.drafted for step, _ in self.pending):
            return
        scheduler = self.scheduler
        oldest = next((s for s in [*scheduler.running, *scheduler.waiting]), None)
        preemptions = scheduler.num_preemptions
        oldest, step = scheduler._goes_first or oldest, scheduler.schedule()
        assert len(self.owners) > 1 or scheduler.num_preemptions == preemptions, "one always fits"
        assert step.num_tokens == sum(len(chunk.tokens) for chunk in step.chunks)
        assert step.num_tokens <= scheduler.max_num_batched_tokens
        rows = [chunk.sequence.row for chunk in step.chunks]
        assert len(set(rows)) == len(rows)
        assert set(rows) <= set(range(scheduler.max_num_seqs))
        assert not any(chunk.sequence.held for chunk in step.chunks)
        if oldest and oldest.max_len and not oldest.held and not self.pending:
            if self.num_tenants == 1:
                assert step.chunks[0].sequence is oldest, "the oldest always advances"
            elif all(s.max_len and not s.held for s in self.owners):
                assert step.chunks

        for chunk in step.chunks:
            assert chunk.start or len(chunk.tokens) >= chunk.sequence.num_encoded
            assert not 0 < chunk.start < chunk.sequence.num_encoded
            for (spec, index), table in zip(self.device.layout.groups, chunk.tables, strict=True):
                pool = scheduler.cache.pools[index]
                written = table if isinstance(spec, Recurrent) else table[chunk.start // BLOCK :]
                assert len(table) <= pool.extent or pool.extent == pool.num_blocks
                assert not pool.shared & {*written}, "a shared block is never written"
                assert not {*pool._block_of.values()} & {*written}, "nor is one that can be found"
        for index, positions in step.scored:
            chunk = step.chunks[index]
            assert (
                chunk.start <= positions.start < positions.stop <= chunk.start + len(chunk.tokens)
            )
            for position in positions:
                assert self.owners[chunk.sequence].unscored.pop(0) == position
        prefixes = self.device.run(step)
        if step.chunks:
            self.pending.append((step, prefixes))

    @rule()
    def collect(self):
        if not self.pending:
            return
        step, prefixes = self.pending.popleft()
        self.scheduler.finish(step)
        for index, (chunk, drafted) in enumerate(zip(step.chunks, prefixes, strict=True)):
            sequence = chunk.sequence
            if not chunk.samples or not (request := self.owners.get(sequence)):
                continue
            prefix = drafted[: chunk.start + 1] if index in step.drafted else drafted
            assert sequence.tokens[: len(prefix)] == prefix
            assert not request.unscored
            forks, sequence.num_forks = sequence.num_forks, 0
            if request.width:
                request.reported.add(sequence)
                self.select(request)
                continue
            for _ in range(forks):
                self.fork(sequence, prefix.copy())
            assert len(drafted) < request.max_len
            for length in range(len(prefix), len(drafted) + 1):
                sequence.tokens[length : length + 1] = [successor(drafted[:length])]
                if sequence.tokens[: length + 1] != drafted[: length + 1]:
                    break
            if length + 1 == request.max_len:
                self.end(sequence)
        self.scheduler.commit_drafts(step)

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
        child.salt, child.num_encoded = parent.salt, parent.num_encoded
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
            self.scheduler.add(*request.sequences, tenant=request.tenant)

    @invariant()
    def every_block_and_slot_is_in_exactly_one_place(self):
        cache, groups = self.scheduler.cache, self.device.layout.groups
        held = [Counter() for _ in cache.pools]
        for allocation in filter(None, (sequence.allocation for sequence in self.owners)):
            for (_, pool), table in zip(groups, allocation.tables, strict=True):
                held[pool].update(table)
        for pools, sign in ((cache.pools, 1), (cache.swap_pools, -1)):
            for pool, counts in zip(pools, held, strict=True):
                users = {sign * block: n for block, n in counts.items() if sign * block > 0}
                assert pool._users == users
                assert pool.shared == {block for block, count in users.items() if count > 1}
                touched = sorted([*users, *pool._free, *pool._evictable])
                assert touched == list(range(1, pool._first_untouched))
                assert len(touched) <= pool.num_blocks
                assert {*pool._evictable} <= {*pool._key_of} <= {*users, *pool._evictable}
                if not self.pending:
                    assert len(pool._key_of) == len(pool._block_of), "every promise is settled"

    @invariant()
    def one_tenant_is_served_in_the_order_of_arrival(self):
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
            self.every_block_and_slot_is_in_exactly_one_place()
        raise AssertionError("some request never ends")


@pytest.mark.slow_cases("*+*+*", but=["*+*+*+*+*-12"])
@pytest.mark.parametrize("examples", [12, pytest.param(120, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mix", MIXES, ids="+".join)
def test_every_mix_of_cache_groups(mix, examples):
    own = settings(settings.default, max_examples=examples, stateful_step_count=40)
    run_state_machine_as_test(lambda: Machine(mix), settings=own)
