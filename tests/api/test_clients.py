"""Clients that dawdle, crowd in or send too much cannot keep others out."""

import contextlib
import http.client
import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from jaxllm.api.http import connections, lanes
from tests.api.conftest import in_thread, send
from tests.helpers import assert_empty, reschedule, wait_until

LONG = {"prompt": "a", "max_tokens": 400, "ignore_eos": True}
WORDY = LONG | {"n": 4, "max_tokens": 100, "logprobs": 20}  # about 300 kB


def head(length):
    return (
        b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % length
    )


def request(body):
    data = json.dumps(body).encode()
    return head(len(data)) + data


def connect(server, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def read_to_end(client):
    parts = []
    with client, contextlib.suppress(ConnectionResetError):
        parts += iter(lambda: client.recv(1 << 16), b"")
    return b"".join(parts)


def status(server, **body):
    return send(server, "/v1/completions", {"prompt": "b", "max_tokens": 1} | body)[0].status


def small_buffers(server):
    """Accepted sockets inherit this. Otherwise the system would take megabytes."""
    server.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)


def test_requests_that_never_arrive_are_dropped_and_one_that_is_being_answered_is_not(
    llm, monkeypatch
):
    go, launch = threading.Event(), llm._engine.runner.launch
    monkeypatch.setattr(llm._engine.runner, "launch", lambda step: go.wait(60) and launch(step))
    with in_thread(llm, timeout_client=0.2) as server, ThreadPoolExecutor() as pool:
        patient = pool.submit(status, server)
        wait_until(lambda: server.engine.busy)
        starts = b"", b"\r\n", head(9)[:30], head(9) + b"{"
        answers = list(map(read_to_end, [connect(server, start) for start in starts]))
        go.set()
        assert patient.result() == 200
    assert [answer[9:12] for answer in answers] == [b"", b"", b"408", b"408"]


def test_headers_cannot_grow_for_ever(server):
    client = connect(server, b"GET /health HTTP/1.1\r\nx: ")
    client.setblocking(False)

    def is_refused():
        with contextlib.suppress(BlockingIOError):
            return b" 431 " in client.recv(100)
        client.send(b"y" * 8000)

    with client:
        wait_until(is_refused)
    assert send(server, "/health", method="GET", headers={"x": "y" * 30_000})[0].status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_counted_and_then_dropped(llm, stream):
    scheduler = reschedule(llm)
    with in_thread(llm, max_num_queued_reqs=1, timeout_client=1.5) as server:
        small_buffers(server)
        client = connect(server, request(WORDY | {"stream": stream}))
        client.recv(1)
        wait_until(lambda: not server.engine.busy and status(server) == 429)
        wait_until(lambda: status(server) == 200)
        assert len(read_to_end(client)) < 100_000
    assert_empty(scheduler)


def test_unread_replies_share_a_limit_on_their_bytes(llm, monkeypatch):
    monkeypatch.setattr(connections, "MOST_UNSENT_BYTES", 50_000)
    monkeypatch.setattr(connections, "UNSENT_SECONDS", 0.1)
    with in_thread(llm) as server:
        small_buffers(server)
        with connect(server, request(WORDY)) as client:
            client.recv(1)
            wait_until(lambda: not server.server.server_state.connections)


def test_large_bodies_past_a_limit_get_429_and_smaller_ones_are_served(server, monkeypatch):
    monkeypatch.setattr(lanes, "MOST_HELD_BYTES", 3 << 20)
    large = {"user": "x" * (2 << 20)}

    def is_refused_beside_an_upload():
        """The two are read together, so the upload may be the one that passes the limit."""
        with connect(server, head(9 << 20) + b" " * (2 << 20)):
            refused = status(server, **large) == 429
            assert status(server) == status(server, user="x" * 100_000) == 200
        return refused

    wait_until(is_refused_beside_an_upload)
    wait_until(lambda: status(server, **large) == 200)


def test_a_body_of_a_million_arrays_is_refused_before_it_is_parsed(server):
    response, data = send(server, "/tokenize", b'{"prompt": "a", "x": [' + b"[]," * 10**6)
    assert (response.status, b"characters [ and {" in data) == (400, True)


def test_a_newcomer_is_served_while_one_call_wants_every_seat(server):
    body = LONG | {"prompt": ["a"] * 32, "n": 128, "stream": True}
    with connect(server, request(body)):
        wait_until(lambda: len(server.engine.scheduler.running) == 4)
        before = server.engine.stats.ended["length"]
        assert status(server, ignore_eos=True) == 200
        assert server.engine.stats.ended["length"] == before + 1
        assert server.engine.busy


def test_past_the_limit_on_open_files_clients_get_503_and_the_log_says_why(
    llm, monkeypatch, caplog
):
    limit = psutil.Process().num_fds() + 140
    monkeypatch.setattr(connections, "raise_file_limit", lambda: limit)
    with in_thread(llm) as server, contextlib.ExitStack() as stack:
        statuses = []
        while 503 not in statuses and len(statuses) < 200:
            client = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
            stack.callback(client.close)
            client.request("GET", "/health")
            statuses.append(client.getresponse().status)
        stack.close()
        wait_until(lambda: send(server, "/health", method="GET")[0].status == 200)
    assert statuses == [200] * (len(statuses) - 1) + [503]
    assert "ulimit -n" in caplog.text


def test_a_server_raises_the_soft_limit_on_open_files(llm):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, before[1]))
    try:
        with in_thread(llm) as server:
            assert status(server) == 200
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
