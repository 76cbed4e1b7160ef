from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.scheduler.block_pool import BlockPool
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sampler, Sequence

BLOCK = 4


def make(blocks=100, seqs=8, budget=100, caching=True, max_idle=None):
    return Scheduler(BlockPool(blocks + 1, max_idle), BLOCK, seqs, budget, caching)


def add(scheduler, tokens):
    sequence = Sequence(list(tokens), Sampler(0, 0, 1, 0))
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    chunks = scheduler.schedule()
    scheduler.advance(chunks)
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
    second = add(scheduler, range(12))
    assert spans(step(scheduler)) == [(8, 4)]
    assert second.num_cached == 8


def test_the_youngest_is_preempted_and_waits_at_the_front():
    scheduler = make(blocks=2, seqs=2)
    old, young, last = (add(scheduler, [token] * 4) for token in (5, 6, 7))
    step(scheduler)
    assert [chunk.sequence for chunk in step(scheduler)] == [old]
    assert list(scheduler.waiting) == [young, last]


def test_written_blocks_are_reused_before_untouched_ones():
    scheduler, used = make(blocks=1000, max_idle=6), set()
    for token in range(50):
        sequence = add(scheduler, [token] * 9)
        used.update(step(scheduler)[0].blocks)
        scheduler.remove(sequence)
    assert len(used) <= 6 + 3


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=14),  # few tokens, so prefixes collide
    st.integers(1, 6),  # output length
    st.integers(0, 12),  # the step of arrival
    st.none() | st.integers(0, 20),  # the step of an abort
)


@settings(max_examples=400)
@given(
    st.lists(requests, min_size=1, max_size=10),
    st.builds(
        make,
        st.integers(5, 12),
        st.integers(1, 5),
        st.integers(1, 16),
        st.booleans(),
        st.none() | st.integers(0, 3),
    ),
)
def test_every_token_sees_exactly_its_own_history(work, scheduler):
    """A slot is modelled as holding the whole prefix that its key and value depend on."""
    memory, live = {}, {}
    for now in range(400):
        for prompt, length, arrival, abort in work:
            if arrival == now:
                live[add(scheduler, prompt)] = len(prompt) + length, abort
        chunks = step(scheduler)
        assert bool(chunks) == bool(live)
        assert not chunks or chunks[0].sequence is next(iter(live)), "the oldest always advances"
        assert sum(len(chunk.tokens) for chunk in chunks) <= scheduler.max_num_batched_tokens
        assert len(chunks) <= scheduler.max_num_seqs

        users = Counter(block for sequence in live for block in sequence.blocks)
        assert all(0 < block < scheduler.pool.num_blocks for block in users)
        assert scheduler.pool.num_available == scheduler.pool.num_blocks - 1 - len(users)
        for sequence, tokens, start, blocks, _ in chunks:
            for position in range(start + len(tokens)):
                slot = blocks[position // BLOCK], position % BLOCK
                if position >= start:
                    assert users[slot[0]] == 1, "a shared block is never written"
                    memory[slot] = sequence.tokens[:start] + tokens[: position - start + 1]
                assert memory[slot] == sequence.tokens[: position + 1]

        for sequence, (length, abort) in list(live.items()):
            if len(sequence.tokens) == length or abort == now:
                scheduler.remove(sequence)
                del live[sequence]
    assert not live
    assert scheduler.pool.num_available == scheduler.pool.num_blocks - 1
