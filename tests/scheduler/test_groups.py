"""What each kind of cache group holds, and which prefixes it finds again."""

import pytest

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.specs import Latent, SharedWith
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence
from tests.scheduler.helpers import FULL, RECURRENT, manager, sliding

GEMMA = [sliding(1024)] * 5 + [FULL]
QWEN = [RECURRENT] * 3 + [FULL]


def run(scheduler, prompt, more=1, forks=0, scored=False):
    """Generates zeros. Returns the sequence, the prefix that it hit, and the peak of each pool."""
    sequence = Sequence(
        list(prompt), Sampler(), len(prompt) + more, forks, range((len(prompt) - 1) * scored)
    )
    scheduler.add(sequence)
    starts, peaks = [], [0] * len(scheduler.cache.pools)
    while sequence.num_computed + 1 < sequence.max_len:
        step = scheduler.schedule()
        scheduler.finish(step)
        (chunk,) = step.chunks
        starts.append(chunk.start)
        if chunk.samples:
            sequence.tokens[sequence.num_computed :] = [0]
        held = (pool.num_blocks - pool.num_available for pool in scheduler.cache.pools)
        peaks = list(map(max, peaks, held))
    return sequence, starts[0], peaks


def hit(scheduler, prompt, more=1):
    sequence, start, _ = run(scheduler, prompt, more)
    scheduler.remove(sequence)
    return start


@pytest.mark.parametrize("caching", [False, True])
def test_five_windowed_layers_to_a_full_one_hold_under_30_percent_at_8000_tokens(caching):
    peaks = []
    for layers in (GEMMA, [FULL] * 6):
        cache = manager(4000, layers=layers, block_size=16, prefix_caching=caching)
        _, _, (blocks,) = run(Scheduler(cache, 4, 512), range(7000), more=1000)
        peaks.append(blocks * len(CacheLayout.of(layers, 16, None, shared=True).arrays))
    assert peaks[0] < 0.3 * peaks[1]


def test_a_pool_that_is_short_of_blocks_cuts_the_chunks_and_preempts_nobody():
    cache = manager(500 + 5 * 84, layers=GEMMA, block_size=16)
    scheduler = Scheduler(cache, 4, 2048)
    run(scheduler, range(7990), more=10)
    assert not scheduler.num_preemptions


@pytest.mark.parametrize(("layers", "pools"), [(GEMMA, [4000]), (QWEN, [400, 3])])
@pytest.mark.parametrize("kept", ["the reply", "the prompt but for its last tokens"])
def test_a_chats_next_turn_hits_the_prefix_cache(layers, pools, kept):
    scheduler = Scheduler(manager(*pools, layers=layers, block_size=16), 4, 512)
    prompt = list(range(1, 3005))
    assert hit(scheduler, prompt, more=200) == 0
    history = [*prompt, *[0] * 200] if kept == "the reply" else prompt[:-5]
    assert hit(scheduler, [*history, *range(50)]) >= len(history) - 32


def test_a_prompt_does_not_start_without_room_for_a_window_and_a_chunk():
    scheduler = Scheduler(manager(1130, layers=GEMMA, block_size=16, prefix_caching=False), 4, 512)
    older, _, _ = run(scheduler, range(2000), more=2)
    older.max_len = 3000
    scheduler.add(Sequence(list(range(5000)), Sampler(), 5001))
    for _ in range(100):
        scheduler.finish(scheduler.schedule())
        older.tokens[-1] = 0
    assert not scheduler.num_preemptions


def test_a_recurrent_sequence_holds_one_slot():
    scheduler = Scheduler(manager(400, 50, layers=QWEN, block_size=16), 4, 512)
    assert run(scheduler, range(3000), more=500)[2] == [219, 1]


def test_a_shared_start_gets_a_checkpoint_once_two_prompts_have_parted_there():
    scheduler = Scheduler(manager(400, 9, layers=QWEN, block_size=16), 4, 512)
    starts = [hit(scheduler, [*range(1000), *[question] * 300]) for question in range(4)]
    assert starts == [0, 0, 992, 992]


def test_regular_checkpoints_serve_a_prompt_that_parts_anywhere():
    cache = manager(400, 50, layers=QWEN, block_size=16, checkpoint_interval=10)
    scheduler = Scheduler(cache, 4, 512)
    assert [hit(scheduler, [*range(1000), *[question] * 300]) for question in range(2)] == [0, 960]


def test_blocks_behind_a_window_do_not_push_other_prefixes_out():
    scheduler = Scheduler(manager(1800, layers=GEMMA, block_size=16), 4, 512)
    hit(scheduler, range(500))
    hit(scheduler, range(1000, 11_000))  # it writes twice as many blocks as the pool has
    assert hit(scheduler, range(500)) == 496


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("scored", [False, True])
def test_a_sample_goes_on_from_near_the_end_of_its_prompt(caching, scored):
    layers = [sliding(32), RECURRENT, FULL]
    cache = manager(400, 9, layers=layers, block_size=16, prefix_caching=caching)
    scheduler = Scheduler(cache, 4, 512)
    parent, _, (blocks, _) = run(scheduler, range(1000), more=2, forks=1, scored=scored)
    assert blocks < 63 + 8
    child = Sequence(list(range(1000)), Sampler(), 1002)
    scheduler.fork(parent, child)
    assert child.num_computed == 992


def test_a_block_with_nan_in_it_is_not_cached():
    scheduler = Scheduler(manager(99, 9, layers=QWEN), 4, 512)
    scheduler.add(sequence := Sequence(list(range(30)), Sampler(), 31))
    scheduler.finish(scheduler.schedule(), failed=[sequence])
    scheduler.remove(sequence)
    assert [hit(scheduler, range(30)) for _ in range(2)] == [0, 28]


@pytest.mark.parametrize(("full", "windowed"), [(10, 52), (4, 22), (13, 13), (8, 40), (1, 27)])
def test_groups_of_one_pool_use_each_array_once_and_leave_few_unused(full, windowed):
    layout = CacheLayout.of([sliding(9)] * windowed + [FULL] * full, 16, None, shared=True)
    assert len(set(layout.places)) == full + windowed
    assert len(layout.groups) * len(layout.arrays) <= 1.15 * (full + windowed)


def test_a_layer_that_shares_anothers_keys_has_no_array_and_a_latent_one_has_its_own_pool():
    layers = [FULL, sliding(9), Latent(576), SharedWith(1), SharedWith(0)]
    layout = CacheLayout.of(layers, 16, None, shared=True)
    assert layout.places[3:] == (layout.places[1], layout.places[0])
    assert [array.pool for array in layout.arrays] == [0, 1]
    with pytest.raises(ValueError, match="layer 0 shares the cache of layer 1"):
        CacheLayout.of([SharedWith(1), FULL], 16, None, shared=True)
