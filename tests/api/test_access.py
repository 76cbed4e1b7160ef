"""Keys, origins, what the log may show, and work that must not hold up other clients."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from jaxllm import JaxllmError, cli
from jaxllm.api.app import create_app
from jaxllm.api.http.readiness import Readiness
from jaxllm.api.options import ServerOptions
from tests.api.conftest import in_thread, send
from tests.api.test_chat import ASKED

PUBLIC = {"/", "/health", "/ready", "/metrics", "/openapi.json"}
SHORT = {"prompt": "a", "max_tokens": 1}


def test_every_route_in_the_document_but_the_public_ones_needs_a_key(llm):
    with in_thread(llm, api_key=("first", "second")) as server:
        paths = json.loads(send(server, "/openapi.json", method="GET")[1])["paths"]
        app = create_app(server.server._engine, "tiny", ServerOptions(), True, Readiness(0))
        served = {route.path_format for route in app.routes}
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


@pytest.mark.parametrize("name", ["JAXLLM_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_environment_is_required_and_an_empty_one_stops_the_start(monkeypatch, name):
    monkeypatch.setenv(name, "k")
    assert cli.app.parse_args(["serve", "model"])[1].kwargs["server_options"].api_key == ("k",)
    for empty in ("", " \n"):
        monkeypatch.setenv(name, empty)
        with pytest.raises(JaxllmError, match=f"{name} is set and empty"):
            cli.app(["serve", "model"])


@pytest.mark.parametrize("flags", [["--api-key"], ["--api-key", "[]"], ["--host", ""]])
def test_a_flag_whose_variable_was_not_set_does_not_open_the_server(flags):
    with pytest.raises(JaxllmError, match="empty"):
        cli.app(["serve", "model", *flags])


def test_a_page_from_elsewhere_cannot_drive_the_server(server):
    own = f"127.0.0.1:{server.port}"
    for headers, status in (
        ({"Origin": "https://a.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": f"HTTP://{own}.a.example"}, 403),
        ({"Origin": f"http://{own}"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "vscode-webview://a"}, 200),
    ):
        for path in ("/v1/completions", "/generate", "/tokenize"):
            response, data = send(server, path, SHORT, headers=headers)
            assert response.status == status, headers
            assert (b"--allowed-origins" in data) == (status == 403)


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({}, {"a.example", "b.a.example:80", "localhost.a.example"}),
        ({"allowed_hosts": ("A.example:443",)}, {"b.a.example:80", "localhost.a.example"}),
        ({"allowed_hosts": ("*.a.example",), "api_key": ("k",)}, {"a.example"}),
        ({"allowed_hosts": ("*",)}, set()),
        ({"api_key": ("k",)}, set()),
    ],
)
def test_a_server_with_no_key_answers_only_to_its_own_names(llm, options, refused):
    local = ["localhost:1", "LOCALHOST.", "ui.localhost", "[::1]:1", "host.docker.internal:1"]
    with in_thread(llm, **options) as server:
        for host in [*local, "a.example", "b.a.example:80", "localhost.a.example"]:
            for path in ("/v1/models", "/metrics"):
                headers = {"Host": host, "x-api-key": "k"}
                response, data = send(server, path, None, "GET", headers)
                assert response.status == (403 if host in refused else 200), host
                assert (b"--allowed-hosts" in data) == (host in refused)


def test_each_key_and_each_salt_has_its_own_prefixes(llm):
    with in_thread(llm, api_key=("a", "b")) as server:

        def cached(headers, **fields):
            body = {"prompt": list(range(2, 42)), "max_tokens": 20, "n": 2} | fields
            usage = json.loads(send(server, "/v1/completions", body, headers=headers)[1])["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        a, b = {"x-api-key": "a"}, {"x-api-key": "b"}
        assert [cached(a), cached(b), cached({"Authorization": "Bearer a"})] == [0, 0, 32]
        salted = [
            cached(key, cache_salt=salt) for key, salt in zip([a, a, b, a], "xyxx", strict=True)
        ]
        assert salted == [0, 0, 0, 32]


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
