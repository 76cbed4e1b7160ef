"""The GPU kernels' plan: what they are asked to compute, and that it is no more than they must."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from jaxllm.pallas_kernels import plan

GROUP, ROWS, KEYS, SEQS, MOST, SHARES = 3, 16, 32, 6, 60, 12
sequences = st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 40)), max_size=SEQS)


@functools.partial(jax.jit, static_argnums=0)
def tasks_for(window, starts, lengths):
    chosen = np.ones(SEQS, bool)
    options = {"group": GROUP, "rows": ROWS, "window": window, "max_tiles": MOST}
    tiles = plan.cut_tiles(starts, lengths, chosen, **options)
    parts = plan.count_parts(tiles, shares=SHARES, least_keys=2 * KEYS)
    return plan.split_tiles(tiles, parts, keys=KEYS, max_tasks=MOST + SHARES)


def real_tasks(spans, window=None):
    cached, counts = np.array(spans + [(0, 0)] * (SEQS - len(spans)), np.int32).T
    tasks = tasks_for(window, np.r_[0, counts].cumsum(dtype=np.int32), cached + counts)
    return [task for task in map(plan.Tasks._make, np.array(tasks).T) if task.num_rows]


@pytest.mark.parametrize("window", [None, 1, 500])
@hypothesis.given(sequences)
def test_each_row_gets_each_key_that_it_sees_once_and_no_task_reads_more(window, spans):
    positions = np.repeat([at for a, n in spans for at in range(a, a + n)], GROUP)[:, None]
    distances = positions - np.arange(3100)
    visible = (distances >= 0) & (distances < (window or 3100))
    reads, tasks = np.zeros(visible.shape, int), real_tasks(spans, window)
    for task in tasks:
        area = np.s_[task.first_row : task.first_row + task.num_rows, task.first_key : task.end_key]
        assert visible[area].size
        assert visible[area].any(axis=0).all()
        reads[area] += 1
    assert (reads[visible] == 1).all()
    partials = [task.partial for task in tasks if task.partial >= 0]
    assert partials == list(range(len(partials)))
    assert len(partials) <= 2 * SHARES


def test_one_long_decode_is_shared_out_evenly_and_short_ones_are_not_split():
    lengths = [task.end_key - task.first_key for task in real_tasks([(2999, 1)])]
    assert len(lengths) == SHARES
    assert max(lengths) - min(lengths) <= 2 * KEYS
    assert [task.partial for task in real_tasks([(60, 1)] * 3)] == [-1] * 3
