"""Clients that leave, stall or crowd in, and steps that fail, over real sockets."""

import http.client
import json
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from jaxllm import SamplingParams
from jaxllm.engine import async_engine as background
from tests import tiny
from tests.api.conftest import in_thread, send
from tests.helpers import assert_empty, reschedule, wait_until

LONG = {"max_tokens": 400, "ignore_eos": True, "seed": 0}


def post(server, **body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


class Gate:
    """Holds the engine inside each launch until the test lets it go on."""

    def __init__(self, monkeypatch, runner):
        self.steps, self._turns, launch = queue.Queue(), threading.Semaphore(0), runner.launch

        def held(step):
            self.steps.put(step)
            assert self._turns.acquire(timeout=60)
            return launch(step)

        monkeypatch.setattr(runner, "launch", held)

    def allow(self, steps):
        self._turns.release(steps)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("steps", [2, 11], ids=["prefill", "decode"])
def test_a_client_that_leaves_gets_no_further_step(llm, monkeypatch, stream, run_ahead, steps):
    """Its third prompt is still queued, either way."""
    scheduler = reschedule(llm, seqs=4, budget=8, run_ahead=run_ahead)
    gate = Gate(monkeypatch, llm._engine.runner)
    with in_thread(llm) as server:
        connection = post(server, prompt=[tiny.TOKENS[:30]] * 3, n=2, stream=stream, **LONG)
        for _ in range(steps - 1):
            gate.steps.get(timeout=60)
            gate.allow(1)
        assert gate.steps.get(timeout=60).chunks[0].samples == (steps > 2)
        assert scheduler.waiting
        connection.close()
        wait_until(lambda: not server.server._engine._mailboxes)
        gate.allow(1)
        wait_until(lambda: not server.engine.busy)
        assert gate.steps.empty()
    assert_empty(scheduler)


def test_a_full_queue_answers_429_until_there_is_room(llm, monkeypatch):
    gate = Gate(monkeypatch, llm._engine.runner)
    with in_thread(llm, max_num_queued_reqs=2) as server:
        first = post(server, prompt=["a", "b"], max_tokens=1)
        gate.steps.get(timeout=60)
        response, data = send(server, "/v1/completions", {"prompt": "a", "stream": True})
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert "--max-num-queued-reqs is 2" in json.loads(data)["error"]["message"]
        assert send(server, "/health", method="GET")[0].status == 200
        gate.allow(100)
        assert first.getresponse().status == 200
        assert send(server, "/v1/completions", {"prompt": "a"})[0].status == 200


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_reader_that_stalls_holds_no_block_and_loses_nothing(llm, monkeypatch, run_ahead):
    monkeypatch.setattr(background, "MAX_UNREAD", 50)
    expected = llm.generate("a", SamplingParams(n=8, **LONG))[0].outputs
    scheduler = reschedule(llm, run_ahead=run_ahead)
    with in_thread(llm) as server:
        # Accepted sockets inherit this. Otherwise the system would take megabytes.
        server.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        stalled = post(server, prompt="a", n=8, logprobs=5, stream=True, **LONG)
        wait_until(lambda: server.server._engine._paused and not server.engine.busy)
        assert_empty(scheduler)
        assert send(server, "/v1/completions", {"prompt": "b"})[0].status == 200
        texts = [""] * 8
        for event in stalled.getresponse().read().split(b"\n\n")[:-2]:
            (choice,) = json.loads(event.removeprefix(b"data: "))["choices"]
            texts[choice["index"]] += choice["text"]
    assert texts == [output.text for output in expected]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_fails_its_own_requests_and_the_others_go_on(llm, monkeypatch, stream):
    (expected,) = llm.generate("b", SamplingParams(seed=0))
    scheduler, runner = reschedule(llm, seqs=1), llm._engine.runner
    started = threading.Event()

    def fail(step):
        started.set()
        wait_until(lambda: len(server.server._engine._mailboxes) == 2)
        monkeypatch.undo()
        runner.state.cache.layers[0].delete()
        raise MemoryError("no room")

    monkeypatch.setattr(runner, "launch", fail)
    with in_thread(llm) as server, ThreadPoolExecutor() as pool:
        create = server.client.completions.create
        doomed = pool.submit(lambda: list(create(model="tiny", prompt="a", stream=stream)))
        assert started.wait(60)
        assert create(model="tiny", prompt="b", seed=0).choices[0].text == expected.outputs[0].text
        with pytest.raises(openai.APIError, match="a step failed: no room"):
            doomed.result()
        assert send(server, "/health", method="GET")[0].status == 200
    assert_empty(scheduler)


def test_each_protocol_reports_a_failure_in_its_stream_in_its_own_way(llm, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(llm._engine.runner, "launch", fail)
    monkeypatch.setattr(llm._engine, "_failures", 0)
    with in_thread(llm) as server:
        *_, last = server.client.responses.create(model="tiny", input="a", stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
        options = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9, "stream": True}
        with pytest.raises(anthropic.APIStatusError, match="no room"):
            list(server.anthropic.messages.create(model="tiny", **options))


@pytest.mark.parametrize("broken", [["launch"], ["launch", "restart"]], ids="+".join)
def test_an_engine_that_cannot_recover_turns_unhealthy_and_stops(llm, monkeypatch, broken):
    def fail(*_):
        raise MemoryError("no room")

    for name in broken:
        monkeypatch.setattr(llm._engine.runner, name, fail)
    monkeypatch.setattr(llm._engine, "_failures", 0)
    with in_thread(llm) as server, monkeypatch.context() as patch:
        patch.setattr(server.server, "on_tick", still_open := StillOpen(server.server.on_tick))
        for _ in range(1 if "restart" in broken else 8):
            assert send(server, "/health", method="GET")[0].status == 200
            assert send(server, "/v1/completions", {"prompt": "a"})[0].status == 500
        assert send(server, "/health", method="GET")[0].status == 503
        still_open.over = True
        server.thread.join(60)
        assert [str(failure) for failure in server.failures] == ["the engine has stopped: no room"]


class StillOpen:
    """Keeps a server that would stop open, so that the test need not race it."""

    def __init__(self, on_tick):
        self.on_tick, self.over = on_tick, False

    async def __call__(self, counter):
        return await self.on_tick(counter) and self.over
