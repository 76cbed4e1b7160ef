from types import SimpleNamespace

from jaxllm.scheduler.scheduler import Scheduler
from tests.scheduler.helpers import manager
from tests.scheduler.test_scheduler import add, spans, step


def add_with_tiles(scheduler, length, *places, key=b"a", whole=False):
    sequence = add(scheduler, [7] * length)
    sequence.tiles = tuple(SimpleNamespace(span=span, key=key, num_patches=10) for span in places)
    sequence.whole = places if whole else ()
    return sequence


def test_tiles_wait_for_the_towers_budget_and_text_passes_them():
    scheduler = Scheduler(manager(100), 8, 100, max_num_patches=25)
    add_with_tiles(scheduler, 20, range(2, 6), range(7, 11), range(12, 16))
    add_with_tiles(scheduler, 9, range(4), key=b"b")
    add(scheduler, range(5))
    assert spans(step(scheduler)) == [(0, 12), (0, 5)]
    assert spans(step(scheduler)) == [(12, 8), (0, 9), (5, 1)]


def test_a_tile_over_the_budget_has_a_step_to_itself():
    scheduler = Scheduler(manager(100), 8, 100, max_num_patches=1)
    add_with_tiles(scheduler, 12, range(2, 6), range(7, 11))
    assert [spans(step(scheduler)) for _ in range(2)] == [[(0, 7)], [(7, 5)]]


def test_no_chunk_ends_inside_a_span_whose_tokens_see_each_other():
    scheduler = Scheduler(manager(100), 8, 8, max_num_patches=99)
    add(scheduler, [1])
    add_with_tiles(scheduler, 14, range(3, 11), whole=True)
    steps = [spans(step(scheduler)) for _ in range(4)]
    # The span takes a whole step, so the older sequence waits one step for it.
    assert steps == [[(0, 1), (0, 3)], [(1, 1)], [(3, 8)], [(2, 1), (11, 3)]]


def test_a_prefix_hit_ends_before_another_picture():
    scheduler, starts = Scheduler(manager(100), 8, 100, max_num_patches=99), []
    for key, span in [(b"a", range(6, 10)), (b"a", range(6, 10)), (b"b", range(6, 10))]:
        sequence = add_with_tiles(scheduler, 17, span, key=key)
        starts += [chunk.start for chunk in step(scheduler)]
        scheduler.remove(sequence)
    assert starts == [0, 16, 4]
