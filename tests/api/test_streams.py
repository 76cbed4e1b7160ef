"""The quick ways in which a token reaches its client give what the general way gives."""

import asyncio
import http.client
import itertools
import json
import socket
import threading

import pytest

from jaxllm import SamplingParams
from jaxllm.api.protocols.choices import ChoicesReply
from jaxllm.engine import async_engine
from tests.api.conftest import TWO_CALLS, WEATHER, in_thread, send
from tests.helpers import assert_empty, reschedule, wait_until

LONG = {"max_tokens": 200, "ignore_eos": True, "seed": 0}
ASKED = [{"role": "user", "content": "Q"}]


def chunks_of(data):
    *events, done, nothing = data.split(b"\n\n")
    assert (done, nothing) == (b"data: [DONE]", b"")
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


def assert_chunks_are_as_if_each_were_written_anew(server, path, body):
    """A chunk that lists its token has more than its text to itself, and so has no template."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    streams = []
    for ids in (False, True):
        *chunks, last = chunks_of(send(server, path, body | {"return_token_ids": ids})[1])
        chunks = chunks[body.get("n", 1) :] if "chat" in path and not ids else chunks  # the roles
        assert len(chunks) == last["usage"]["completion_tokens"]
        for chunk in chunks:
            (choice,) = chunk["choices"]
            choice.get("delta", {}).pop("role", None)
            for name in ("id", "created", "prompt_token_ids", "token_ids"):
                for fields in (chunk, choice, *choice.get("delta", {}).get("tool_calls", ())):
                    fields.pop(name, None)
        streams.append(sorted(chunks, key=lambda chunk: chunk["choices"][0]["index"]))
    assert streams[0] == streams[1]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": ASKED}),
        ("/v1/completions", {"prompt": "a", "echo": True}),
        ("/v1/completions", {"prompt": ["a", "b"], "stop": "the end"}),
    ],
    ids=["chat", "echo", "prompts"],
)
def test_chunks_of_random_bytes(server, path, body, n):
    assert_chunks_are_as_if_each_were_written_anew(server, path, body | LONG | {"n": n})


@pytest.mark.parametrize("shown", [False, True])
def test_chunks_of_reasoning_calls_and_text_between_them(server, script, shown):
    script(f'{TWO_CALLS}\nSay "hi".')
    tools = [{"type": "function", "function": WEATHER}]
    body = {"messages": ASKED, "tools": tools, "include_reasoning": shown, "seed": 0}
    assert_chunks_are_as_if_each_were_written_anew(server, "/v1/chat/completions", body)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_stream_is_framed_as_its_headers_say(server, version):
    (expected,) = server.lenient.completions.create(
        model="tiny", prompt="a", extra_body=LONG
    ).choices
    body = json.dumps(LONG | {"prompt": "a", "stream": True})
    head = f"POST /v1/completions HTTP/{version}\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall((head + body).encode())
        response = http.client.HTTPResponse(client)
        response.begin()
        chunks = chunks_of(response.read())
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text


def test_an_error_in_writing_a_token_ends_its_stream_with_that_error(server, monkeypatch):
    write = ChoicesReply.stream

    def fail_once(reply, delta):
        if reply.submission.num_generated == 100:
            monkeypatch.undo()
            raise ValueError("a bug")
        return write(reply, delta)

    monkeypatch.setattr(ChoicesReply, "stream", fail_once)
    body = LONG | {"prompt": "a", "stream": True}
    *chunks, last = chunks_of(send(server, "/v1/completions", body)[1])
    assert (len(chunks), last["error"]["type"]) == (100, "server_error")
    wait_until(lambda: not server.engine.busy)
    assert_empty(server.engine.scheduler)


def read_with_shortcut(llm, takes):
    """Checks a request's tokens, and says of each whether the shortcut took it.

    `takes` decides that, from the number of tokens so far.
    """
    params, engine, seen = SamplingParams(**LONG), llm._engine, []
    expected = llm.generate("a", params)[0].outputs[0].token_ids

    def shortcut(delta):
        if taken := takes(len(seen)):
            seen.append((delta.token, True))
        return taken

    async def read():
        background = async_engine.BackgroundEngine(engine, 1)
        background.start()
        try:
            mailbox = background.submit([engine.requests.create("a", params)])
            async for delta in background.read(mailbox, shortcut):
                seen.append((delta.token, False))
        finally:
            background.stop()

    asyncio.run(read())
    assert [token for token, _ in seen] == list(expected)
    return [taken for _, taken in seen]


def test_tokens_keep_their_order_when_the_shortcut_declines_some(llm, monkeypatch):
    monkeypatch.setattr(async_engine, "MAX_LAG", 1000)
    taken = read_with_shortcut(llm, lambda count: count % 3 == 0)
    assert taken[0]
    assert not any(taken[1::3] + taken[2::3])


def test_a_loop_that_has_fallen_behind_leaves_its_backlog_to_the_readers(llm):
    def stall(count):
        wait_until(lambda: not llm._engine.busy)
        return True

    assert sum(read_with_shortcut(llm, stall)) <= 1


def test_the_reader_gets_what_its_shortcut_raises(llm, monkeypatch):
    monkeypatch.setattr(async_engine, "MAX_LAG", 1000)
    with pytest.raises(ZeroDivisionError):
        read_with_shortcut(llm, lambda count: 1 / count)


@pytest.mark.parametrize("fails", [False, True])
def test_deltas_that_wait_for_a_launch_arrive_if_none_comes_or_it_fails(llm, monkeypatch, fails):
    monkeypatch.setattr(async_engine, "LARGE_STEP", 1)
    monkeypatch.setattr(async_engine, "QUICK_LAUNCH_SECONDS", 1000)
    reschedule(llm, run_ahead=False)
    launch, steps = llm._engine.runner.launch, itertools.count()

    def launch_three(step):
        if next(steps) == 3:
            raise MemoryError("no room")
        return launch(step)

    monkeypatch.setattr(llm._engine.runner, "launch", launch_three)
    with in_thread(llm) as server:
        body = LONG | {"prompt": "a", "stream": True, "max_tokens": 3 + fails}
        chunks = chunks_of(send(server, "/v1/completions", body)[1])
    assert ["error" in chunk for chunk in chunks] == [False] * 3 + [True] * fails


def test_deltas_do_not_wait_for_launches_that_are_slow(llm, monkeypatch):
    monkeypatch.setattr(async_engine, "LARGE_STEP", 1)
    monkeypatch.setattr(async_engine, "QUICK_LAUNCH_SECONDS", 0)
    reschedule(llm, run_ahead=False)
    launch, turns = llm._engine.runner.launch, threading.Semaphore(1)
    monkeypatch.setattr(
        llm._engine.runner, "launch", lambda step: turns.acquire(timeout=10) and launch(step)
    )
    with in_thread(llm) as server:
        create = server.lenient.completions.create
        for _ in create(model="tiny", prompt="a", stream=True, extra_body=LONG | {"max_tokens": 3}):
            turns.release()
