"""One tenant may have the whole engine, but cannot keep it from another."""

import itertools

import pytest

from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence
from tests.scheduler.helpers import manager


class Driver:
    def __init__(self, blocks=10_000, seqs=16, budget=32):
        self.scheduler = Scheduler(manager(blocks), seqs, budget)
        self._tokens = itertools.count()

    def add(self, tenant, length=2, more=500, forks=0):
        """With `more=0` it is a beam."""
        tokens = list(itertools.islice(self._tokens, length))
        sequence = Sequence(tokens, Sampler(), more and length + more, forks)
        self.scheduler.add(sequence, tenant=tenant)
        return sequence

    def step(self, count=1):
        """Returns the last step's chunks."""
        for _ in range(count):
            step = self.scheduler.schedule()
            if step.chunks:
                self.scheduler.finish(step)
            for chunk in (chunk for chunk in step.chunks if chunk.samples):
                self._accept(chunk.sequence, chunk.start + len(chunk.tokens))
        return step.chunks

    def steps_to_a_token(self, sequence):
        for count in range(1, 1000):
            if any(chunk.samples and chunk.sequence is sequence for chunk in self.step()):
                return count
        return None

    def _accept(self, sequence, position):
        for _ in range(sequence.num_forks):
            child = Sequence(sequence.tokens[:position], Sampler(), sequence.max_len)
            self.scheduler.fork(sequence, child)
        sequence.num_forks = 0
        if sequence.max_len:
            sequence.tokens[position:] = [0]
            if position + 1 == sequence.max_len:
                self.scheduler.remove(sequence)


@pytest.mark.parametrize(("prompts", "forks"), [(40, 0), (2, 7), (1, 99)])
def test_a_newcomer_gets_a_row_at_once_and_the_large_tenant_gets_it_back(prompts, forks):
    driver = Driver()
    for _ in range(prompts):
        driver.add("large", forks=forks)
    assert len(driver.step(5)) == 16
    newcomer = driver.add("small", more=3)
    assert driver.steps_to_a_token(newcomer) == 1
    assert [chunk.sequence.tenant for chunk in driver.step(8)] == ["large"] * 16


def test_two_large_tenants_come_to_half_of_the_rows_each():
    driver = Driver()
    for tenant in "ab":
        for _ in range(30):
            driver.add(tenant)
        driver.step(20)
    assert sorted(chunk.sequence.tenant for chunk in driver.step()) == ["a"] * 8 + ["b"] * 8
    before = driver.scheduler.num_preemptions
    driver.step(50)
    assert driver.scheduler.num_preemptions == before


def test_a_newcomer_gets_blocks_from_a_tenant_that_holds_them_all_and_keeps_them():
    driver = Driver(blocks=60, budget=300)
    for _ in range(12):
        driver.add("large", length=38, more=100)
    driver.step(2)
    assert driver.scheduler.cache.pools[0].num_available == 0
    newcomer = driver.add("small", length=30, more=60)
    assert [driver.steps_to_a_token(newcomer) for _ in range(60)] == [1] * 60


@pytest.mark.parametrize(("prompts", "length"), [(1, 3000), (100, 90)])
def test_long_prompts_leave_others_a_part_of_the_budget(prompts, length):
    driver = Driver()
    for _ in range(prompts):
        driver.add("large", length, more=1)
    driver.step(5)
    newcomer = driver.add("small", length=10)
    assert [driver.steps_to_a_token(newcomer) for _ in range(20)] == [1] * 20
    assert sum(len(chunk.tokens) for chunk in driver.step()) == 32


def test_a_long_prompt_goes_on_under_an_endless_stream_of_short_ones():
    driver = Driver()
    long = driver.add("large", length=320)
    for number in range(200):
        driver.add(number, length=16, more=1)
    assert driver.steps_to_a_token(long) <= 20


def test_a_request_for_more_samples_than_rows_does_not_block_the_queue():
    driver = Driver()
    driver.add("first")
    driver.step()
    driver.add("large", forks=50)
    assert driver.steps_to_a_token(driver.add("small")) == 1


def test_more_beams_than_their_share_all_report_on_a_server_that_stays_full():
    driver, reported = Driver(seqs=4), set()
    driver.add("beams", more=0, forks=5)
    for number in range(300):
        driver.add(number, more=5)
    for _ in range(30):
        reported |= {
            c.sequence for c in driver.step() if c.samples and c.sequence.tenant == "beams"
        }
    assert len(reported) == 6


def test_single_sequences_wait_their_turn():
    driver = Driver(seqs=4)
    sequences = [driver.add(number) for number in range(6)]
    assert [chunk.sequence for chunk in driver.step(9)] == sequences[:4]
    assert not driver.scheduler.num_preemptions
