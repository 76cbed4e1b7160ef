"""What an operator relies on: request ids, names, readiness, TLS, a root path and traces."""

import http.client
import json
import logging
import signal
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from jaxllm import JaxllmError
from jaxllm.api.http.tls import tls_context
from jaxllm.api.options import ServerOptions
from jaxllm.api.tracing import Tracer
from tests.api.conftest import in_thread, send
from tests.helpers import wait_until

BODY = {"prompt": "A secret", "max_tokens": 3, "ignore_eos": True}


def test_a_request_has_one_id_in_its_headers_and_in_the_log(server, caplog):
    with caplog.at_level(logging.INFO, "jaxllm"):
        response, _ = send(server, "/v1/completions", BODY, headers={"X-Request-Id": "mine-1"})
        refused, _ = send(server, "/a%0Ab", BODY, headers={"X-Request-Id": "no spaces"})
        wait_until(lambda: caplog.text.count("POST") == 2)
    assert response.headers["x-request-id"] == response.headers["request-id"] == "mine-1"
    assert "Request mine-1: POST '/v1/completions' 200 in " in caplog.text
    assert f"Request {refused.headers['x-request-id']}: POST '/a\\nb' 404" in caplog.text
    assert "spaces" not in caplog.text
    assert "secret" not in caplog.text


def test_several_names_and_a_root_path(llm):
    names = "tiny", "small", "claude-*"
    with in_thread(llm, served_model_name=names, root_path="llm/", api_key=("-",)) as server:
        assert [model.id for model in server.client.models.list()] == ["tiny", "small"]
        key = {"x-api-key": "-"}
        for prefix, name in (("", "small"), ("/llm", "claude-haiku")):
            _, data = send(server, f"{prefix}/v1/completions", BODY | {"model": name}, headers=key)
            assert json.loads(data)["model"] == "tiny"
        assert send(server, "/v1/completions", BODY | {"model": "x"}, headers=key)[0].status == 404
        assert send(server, "/llm/v1/completions", BODY)[0].status == 401
        assert [send(server, path, method="GET")[0].status for path in ("/llm", "/llmx")] == [
            200,
            404,
        ]
        document = json.loads(send(server, "/llm/openapi.json", method="GET")[1])
        assert document["servers"] == [{"url": "/llm"}]


def test_after_sigterm_it_is_not_ready_and_still_answers_until_a_second(llm):
    with in_thread(llm, shutdown_delay=60) as server:
        assert send(server, "/ready", method="GET")[0].status == 200
        server.server.handle_exit(signal.SIGTERM, None)
        statuses = [send(server, path, method="GET")[0].status for path in ("/ready", "/health")]
        response, _ = send(server, "/v1/completions", BODY)
        assert (*statuses, response.status, response.headers["connection"]) == (
            503,
            200,
            200,
            "close",
        )
        server.server.handle_exit(signal.SIGTERM, None)
        server.thread.join(30)
        assert not server.thread.is_alive()


@pytest.mark.parametrize("is_watched", [False, True])
def test_by_default_it_waits_only_if_something_asks_whether_it_is_ready(
    llm, monkeypatch, is_watched
):
    monkeypatch.setattr("jaxllm.api.http.readiness.USUAL_DELAY", 0.3)
    with in_thread(llm) as server:
        send(server, "/ready" if is_watched else "/health", method="GET")
        server.server.handle_exit(signal.SIGTERM, None)
        assert server.server.should_exit != is_watched
        server.thread.join(30)
        assert not server.thread.is_alive()


def test_tls_with_client_certificates(llm, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    files = {"ssl_certfile": tmp_path / "own.pem", "ssl_ca_certs": tmp_path / "ca.pem"}
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        files["ssl_certfile"]
    )
    authority.cert_pem.write_to_path(files["ssl_ca_certs"])

    def complete():
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        connection.request("POST", "/v1/completions", json.dumps(BODY | {"stream": True}))
        return connection.getresponse().read()

    with in_thread(llm, ssl_cert_reqs=2, **files) as server:
        for refused in (complete, lambda: send(server, "/health", method="GET")):
            with pytest.raises((OSError, http.client.HTTPException)):
                refused()
        authority.issue_cert("client.test").configure_cert(context)
        assert complete().count(b"data: ") == 4
    with pytest.raises(JaxllmError, match=r"cannot set up TLS from .*ca\.pem"):
        tls_context(ServerOptions(ssl_certfile=files["ssl_ca_certs"]))


def test_a_span_joins_the_clients_trace_and_has_no_text(llm, monkeypatch):
    exports, trace = [], "0af7651916cd43dd8448eb211c80319c"

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exports.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        tracer = Tracer(f"http://127.0.0.1:{collector.server_port}/v1/traces", "tiny")
        with in_thread(llm, tracer) as server:
            headers = {"traceparent": f"00-{trace}-b7ad6b7169203331-01", "X-Request-Id": "mine"}
            send(server, "/v1/completions", BODY, headers=headers)
    (span,) = ExportTraceServiceRequest.FromString(*exports).resource_spans[0].scope_spans[0].spans
    values = {own.key.removeprefix("gen_ai."): own.value for own in span.attributes}
    assert (span.trace_id.hex(), values["request.id"].string_value) == (trace, "mine")
    assert values["usage.completion_tokens"].int_value == 3
    assert (
        0 < values["latency.time_to_first_token"].double_value < values["latency.e2e"].double_value
    )
    assert b"secret" not in exports[0]
