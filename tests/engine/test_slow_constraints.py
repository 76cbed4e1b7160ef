"""Guides whose masks or advances take long, beside requests that have none."""

import threading
import time
from collections import Counter

import pytest

from jaxllm import SamplingParams, StructuredOutputsParams
from jaxllm.engine import masks
from tests.helpers import assert_empty, reschedule

LETTERS = StructuredOutputsParams(regex="[a-h]{40}")


class Costly:
    """A real guide, whose calls take the given seconds on a clock that only they move."""

    def __init__(self, constraint, spend, seconds):
        self.constraint, self.spend, self.seconds = constraint, spend, seconds

    def mask(self, stop_ids):
        self.spend(self.seconds.get("mask", 0))
        return self.constraint.mask(stop_ids)

    def advance(self, token, stops):
        self.spend(self.seconds.get("advance", 0))
        return self.constraint.advance(token, stops)

    def fork(self):
        return Costly(self.constraint.fork(), self.spend, self.seconds)


class Clock(threading.local):
    """Stands in for the CPU time of each thread."""

    seconds = 0.0

    def spend(self, seconds):
        self.seconds += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "thread_time", lambda: clock.seconds)
    return clock


def start(llm, params, spend=None, **seconds):
    request = llm._engine.requests.create("a", params)
    if spend:
        request.outputs[0].constraint = Costly(request.outputs[0].constraint, spend, seconds)
    llm._engine.add(request, object())
    return request


def run_until_ended(engine, request):
    deltas = []
    while request.outputs:
        engine.launch()
        deltas += engine.collect()
    return deltas


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("call", ["mask", "advance"])
@pytest.mark.parametrize(
    "settings", [{}, {"n": 6}, {"n": 2, "best_of": 3, "use_beam_search": True}], ids=str
)
def test_slowness_changes_no_output(llm, clock, run_ahead, call, settings):
    params = SamplingParams(max_tokens=8, seed=3, structured_outputs=LETTERS, **settings)
    expected = [output.token_ids for output in llm.generate("a", params)[0].outputs]
    scheduler = reschedule(llm, run_ahead=run_ahead)
    deltas = run_until_ended(llm._engine, start(llm, params, clock.spend, **{call: 0.07}))
    assert [[d.token for d in deltas if d.index == i] for i in range(params.n)] == expected
    assert_empty(scheduler)


def test_masks_that_turn_slow_at_once_stall_one_step_for_only_a_few(llm, clock):
    params = SamplingParams(max_tokens=8, seed=3, n=12, structured_outputs=LETTERS)
    expected = [output.token_ids for output in llm.generate("a", params)[0].outputs]
    request, engine, deltas = start(llm, params, clock.spend), llm._engine, []
    while len(deltas) < 30:
        engine.launch()
        deltas += engine.collect()
    request.outputs[0].constraint.seconds["mask"] = 1
    deltas += run_until_ended(engine, request)
    assert clock.seconds == 1
    assert [[d.token for d in deltas if d.index == i] for i in range(12)] == expected


@pytest.mark.parametrize("call", ["mask", "advance"])
def test_a_slow_guide_sits_out_steps_while_others_run_and_a_quick_one_does_not(llm, clock, call):
    engine, params = llm._engine, SamplingParams(max_tokens=30, structured_outputs=LETTERS)
    slow = start(llm, params, clock.spend, **{call: 1000})
    quick = start(llm, params, clock.spend, **{call: 0.0005})
    plain = start(llm, SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0))
    plain.outputs[0].sequence.takes_drafts = False
    counts = Counter(delta.request for delta in run_until_ended(engine, plain))
    assert counts[quick] == 12
    assert counts[slow] <= 2
    run_until_ended(engine, slow)  # with no rest, once it is alone
    assert slow.finish_reason in ("stop", "length")


def test_others_go_on_while_one_mask_takes_for_ever(llm, clock, monkeypatch):
    monkeypatch.setattr(masks, "SHARE", 1e9)
    engine, entered, release = llm._engine, threading.Event(), threading.Event()

    def spend(seconds):
        clock.spend(seconds)
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            assert release.wait(60)

    slow = start(llm, SamplingParams(structured_outputs=LETTERS), spend, mask=1)
    while not entered.is_set():
        engine.launch()
        engine.collect()
    deltas = run_until_ended(engine, start(llm, SamplingParams(max_tokens=20, ignore_eos=True)))
    engine.abort(slow)
    release.set()
    assert len(deltas) == 20
    assert_empty(engine.scheduler)
