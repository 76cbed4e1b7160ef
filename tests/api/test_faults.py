import http.client
import json
import time

import openai
import pytest

from jaxllm import LLM
from tests.api.conftest import in_thread
from tests.helpers import wait_until


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_running_and_queued_sequences(server, monkeypatch, stream):
    engine, steps = server.engine, []
    run = engine.runner.run

    def slow(chunks):
        steps.append(len(chunks))
        time.sleep(0.02)
        return run(chunks)

    monkeypatch.setattr(engine.runner, "run", slow)
    body = {"prompt": ["a"] * 6, "max_tokens": 500, "ignore_eos": True, "stream": stream}
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    wait_until(lambda: len(steps) > 2)
    assert engine.scheduler.waiting
    connection.close()
    pool = engine.scheduler.pool
    wait_until(lambda: not engine.busy and pool.num_available == pool.num_blocks - 1)
    assert len(steps) < 500


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_fails_its_requests_and_stops_the_server(checkpoint, stream):
    def fail(chunks):
        raise MemoryError("no room")

    with in_thread(LLM(checkpoint, max_num_batched_tokens=1)) as server:
        server.engine.runner.run = fail
        with pytest.raises(openai.APIError, match="the engine has stopped: no room"):
            list(server.client.completions.create(model="tiny", prompt="a", stream=stream))
        server.thread.join(60)
        assert [str(failure) for failure in server.failures] == ["the engine has stopped: no room"]
