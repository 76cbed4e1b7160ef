"""Keys, origins, what the log may show, and work that must not hold up other clients."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from jaxllm import JaxllmError, cli
from jaxllm.api.options import ServerOptions
from tests.api.conftest import in_thread, send
from tests.api.test_chat import ASKED

PUBLIC = {"/", "/health", "/metrics", "/openapi.json"}
SHORT = {"prompt": "a", "max_tokens": 1}


def test_every_route_in_the_document_but_the_public_ones_needs_a_key(llm):
    with in_thread(llm, api_key=("first", "second")) as server:
        paths = json.loads(send(server, "/openapi.json", method="GET")[1])["paths"]
        served = {route.path_format for route in server.server.config.app.routes}
        assert paths.keys() == served
        for path, operations in paths.items():
            (method,) = map(str.upper, operations)
            for headers in ({}, {"Authorization": "Bearer firs"}, {"x-api-key": "é"}):
                status = send(server, path, None, method, headers)[0].status
                assert status == (200 if path in PUBLIC else 401), path
            for headers in ({"Authorization": "bearer first"}, {"x-api-key": "second"}):
                assert send(server, path, None, method, headers)[0].status in (200, 400, 404)
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            server.client.models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.messages.create(model="tiny", messages=ASKED, max_tokens=1)
        assert server.client.with_options(api_key="first").models.list().data
        assert server.anthropic.with_options(api_key="first").models.list().data


def test_keys_come_from_flags_or_the_environment_and_none_is_empty(monkeypatch):
    def parsed(*flags):
        return cli.app.parse_args(["serve", "model", *flags])[1].kwargs["server_options"]

    assert parsed("--api-key", "a", "b", "--port", "1").api_key == ("a", "b")
    assert parsed("--allowed-origins", '["*"]').allowed_origins == ("*",)
    monkeypatch.setenv("JAXLLM_API_KEY", "secret")
    assert parsed().api_key == ("secret",)
    assert "secret" not in repr(parsed())
    with pytest.raises(JaxllmError, match="not empty"):
        ServerOptions(api_key=("",))


@pytest.mark.parametrize(
    ("origins", "granted"),
    [((), None), (("https://b.example",), None), (("https://a.example/",), "https://a.example")],
)
def test_other_origins_get_in_only_if_they_are_named(llm, origins, granted):
    origin = {"Origin": "https://a.example"}
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    with in_thread(llm, allowed_origins=origins, api_key=("k",)) as server:
        for response, _ in (
            send(server, "/v1/completions", None, "OPTIONS", origin | preflight),
            send(server, "/v1/completions", SHORT, headers=origin),
            send(server, "/v1/completions", SHORT, headers=origin | {"x-api-key": "k"}),
        ):
            assert response.headers["Access-Control-Allow-Origin"] == granted


@pytest.mark.parametrize("wanted", [False, True])
def test_the_log_has_prompts_only_on_request_and_never_a_key(llm, caplog, wanted):
    caplog.set_level(logging.DEBUG)
    with in_thread(llm, api_key=("sesame",), log_requests=wanted) as server:
        for key, more in (("sesame", {}), ("sesame2", {}), ("sesame", {"n": 0})):
            body = SHORT | {"prompt": "private\n\x1b[2J"} | more
            send(server, "/v1/completions", body, headers={"x-api-key": key})
    assert "sesame" not in caplog.text
    assert caplog.text.count("private") == caplog.text.count(r"private\n\x1b[2J") == wanted


@pytest.mark.parametrize(
    ("part", "method", "path", "body"),
    [
        ("grammars", "compile", "/v1/completions", SHORT | {"guided_regex": "a"}),
        ("tokenizer", "encode", "/tokenize", {"prompt": "a" * 100_000}),
    ],
)
def test_others_are_served_while_slow_work_goes_on(server, monkeypatch, part, method, path, body):
    owner = getattr(server.engine.requests, part)
    began, released, real = threading.Event(), threading.Event(), getattr(owner, method)

    def slow(*arguments, **options):
        began.set()
        assert released.wait(60)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, slow)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(send, server, path, body)
        assert began.wait(60)
        assert send(server, "/v1/completions", {"prompt": [5]})[0].status == 200
        released.set()
        assert held.result()[0].status == 200
