import pytest

from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.speculation import Speculation
from tests.scheduler.helpers import manager


def make(blocks=100, seqs=8, budget=100, **options):
    return Scheduler(manager(blocks, **options), seqs, budget)


def add(scheduler, tokens):
    sequence = Sequence(list(tokens), Sampler(), max_len=0)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    scheduled = scheduler.schedule()
    chunks = scheduled.chunks
    scheduler.finish(scheduled)
    for chunk in chunks:
        if chunk.samples:
            chunk.sequence.tokens.append(sum(chunk.sequence.tokens) % 2)
    return chunks


def spans(chunks):
    return [(chunk.start, len(chunk.tokens)) for chunk in chunks]


def test_a_long_prompt_is_chunked_while_older_sequences_decode():
    scheduler = make(budget=8)
    add(scheduler, range(3))
    add(scheduler, range(10, 25))
    steps = [spans(step(scheduler)) for _ in range(3)]
    assert steps == [[(0, 3), (0, 5)], [(3, 1), (5, 7)], [(4, 1), (12, 3)]]


def test_a_repeated_prompt_of_whole_blocks_recomputes_its_last_block():
    scheduler = make()
    first = add(scheduler, range(12))
    step(scheduler)
    scheduler.remove(first)
    add(scheduler, range(12))
    assert spans(step(scheduler)) == [(8, 4)]


def test_the_youngest_is_preempted_and_waits_at_the_front():
    scheduler = make(blocks=2, seqs=2)
    old, young, last = (add(scheduler, [token] * 4) for token in (5, 6, 7))
    step(scheduler)
    assert [chunk.sequence for chunk in step(scheduler)] == [old]
    assert list(scheduler.waiting) == [young, last]


def test_written_blocks_are_reused_before_untouched_ones():
    scheduler, used = make(blocks=1000, max_evictable=6), set()
    for token in range(50):
        sequence = add(scheduler, [token] * 9)
        used.update(step(scheduler)[0].blocks)
        scheduler.remove(sequence)
    assert len(used) <= 6 + 3


def test_a_fork_shares_its_parents_blocks_until_one_writes():
    scheduler = make()
    parent = add(scheduler, range(6))
    step(scheduler)
    child = Sequence([*range(6), 9], Sampler(), 0)
    scheduler.fork(parent, child)
    assert child.allocation.tables == parent.allocation.tables == [[1, 2]]
    assert scheduler.schedule().moves[0].copies == [(2, 3)]
    assert parent.allocation.tables + child.allocation.tables == [[1, 3], [1, 2]]


def test_rows_are_kept_for_the_forks_that_a_sequence_expects():
    scheduler = make(seqs=4)
    first, second, third = (add(scheduler, [token]) for token in range(3))
    first.num_forks = 2
    step(scheduler)
    assert (scheduler.running, list(scheduler.waiting)) == ([first, second], [third])


@pytest.mark.parametrize(("swap", "span"), [(1, (4, 1)), (0, (0, 5))])
def test_a_preempted_sequence_is_swapped_if_there_is_room_and_else_recomputed(swap, span):
    scheduler = make(blocks=2, prefix_caching=False, swap_blocks=[swap])
    old, _ = (add(scheduler, [token] * 4) for token in (5, 6))
    step(scheduler)
    step(scheduler)
    scheduler.remove(old)
    assert spans(step(scheduler)) == [span]


@pytest.mark.parametrize(
    ("most", "count", "tokens"), [(8, 1, 9), (8, 4, 16), (8, 5, 5), (40, 1, 41), (0, 1, 1)]
)
def test_drafts_fill_only_a_step_that_has_arithmetic_to_spare(most, count, tokens):
    scheduler = make(blocks=1000, budget=1000)
    scheduler.speculation = Speculation(most, cheap_tokens=16)
    sequences = [add(scheduler, [1, 0] * 20) for _ in range(count)]
    step(scheduler)
    for sequence in sequences:
        sequence.tokens[-1], sequence.max_len = 1, 200
    assert scheduler.schedule().num_tokens == tokens
