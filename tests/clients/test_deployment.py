"""The server behind a real HAProxy, and scraped by a real Prometheus."""

import collections
import contextlib
import json
import math
import socket
import subprocess
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.helpers import JAXLLM, serving, wait_until

SMALL = "--max-num-seqs", 8, "--max-num-batched-tokens", 16, "--served-model-name", "tiny"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def get(url):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(url).read().decode()
    return ""


def complete(client, streams=False):
    """Returns how many tokens came."""
    options = {
        "model": "tiny",
        "prompt": "a",
        "max_tokens": 100,
        "extra_body": {"ignore_eos": True},
    }
    reply = client.completions.create(stream=streams, **options)
    return len(list(reply)) if streams else reply.usage.completion_tokens


def dashboard_queries():
    """What the panels of vLLM's Grafana dashboard ask, with its variables filled in."""

    def over(name, function="rate"):
        return f'{function}(vllm:{name}{{model_name="tiny"}}[20s])'

    latencies = (
        "e2e_request_latency inter_token_latency request_time_per_output_token time_to_first_token"
    )
    for name in latencies.split():
        for share in (0.5, 0.9, 0.95, 0.99):
            yield f"histogram_quantile({share}, sum by(le) ({over(f'{name}_seconds_bucket')}))"
        yield f"{over(f'{name}_seconds_sum')} / {over(f'{name}_seconds_count')}"
    for name in ("prompt", "generation"):
        yield over(f"{name}_tokens_total")
        yield f"sum by(le) ({over(f'request_{name}_tokens_bucket', 'increase')})"
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        yield f'vllm:{name}{{model_name="tiny"}}'
    for name in ("queue", "prefill", "decode"):
        yield over(f"request_{name}_time_seconds_sum")
    yield f"sum by(finished_reason) ({over('request_success_total', 'increase')})"
    yield over("request_max_num_generation_tokens_sum")


def test_every_query_of_vllms_dashboard_has_data(checkpoint, tmp_path):
    address, config = f"127.0.0.1:{free_port()}", tmp_path / "prometheus.yml"

    def values(query):
        found = get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}")
        return (
            [float(own["value"][1]) for own in json.loads(found)["data"]["result"]] if found else []
        )

    with serving(checkpoint, *SMALL) as (_, url, _):
        targets = [{"targets": [urllib.parse.urlsplit(url).netloc]}]
        job = {"job_name": "jaxllm", "scrape_interval": "500ms", "static_configs": targets}
        config.write_text(json.dumps({"scrape_configs": [job]}))
        flags = f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"
        with running("prometheus", *flags, f"--web.listen-address={address}"):
            client = openai.OpenAI(base_url=url, api_key="-")
            wait_until(lambda: values("up") == [1])
            wait_until(
                lambda: complete(client) and any(values("rate(vllm:request_success_total[20s])"))
            )
            results = {query: values(query) for query in dashboard_queries()}
    print(len(results), "queries")
    assert not [query for query, own in results.items() if not own or any(map(math.isnan, own))]


def test_a_rolling_restart_behind_a_proxy_that_never_retries_drops_no_request(checkpoint, tmp_path):
    front, *ports = (free_port() for _ in range(3))
    lines = ["defaults", "mode http", "retries 0", "timeout connect 5s", "timeout client 60s"]
    lines += ["timeout server 60s", "listen jaxllm", f"bind 127.0.0.1:{front}", "stats uri /stats"]
    lines += ["option httpchk GET /ready"]
    lines += [f"server on{port} 127.0.0.1:{port} check inter 1s fall 2 rise 1" for port in ports]
    (tmp_path / "haproxy.cfg").write_text("\n".join([*lines, ""]))
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{front}/v1", api_key="-", max_retries=0)
    done = threading.Event()

    def ask(streams):
        lengths = collections.Counter()
        while not done.is_set():
            lengths[complete(client, streams)] += 1
        return lengths

    def both_are_up():
        return get(f"http://127.0.0.1:{front}/stats;csv").count(",L7OK,200,") == 2

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(6) as pool:

        def start(port):
            return stack.enter_context(running(JAXLLM, "serve", checkpoint, *SMALL, "--port", port))

        replicas = list(map(start, ports))
        stack.enter_context(running("haproxy", "-db", "-f", tmp_path / "haproxy.cfg"))
        wait_until(
            lambda: all(get(f"http://127.0.0.1:{port}/health") for port in ports) and both_are_up()
        )
        users = [pool.submit(ask, index % 2 == 1) for index in range(6)]
        try:
            for replica, port in zip(replicas, ports, strict=True):
                replica.terminate()
                replica.wait(60)
                start(port)
                wait_until(both_are_up)
        finally:
            done.set()
        lengths = sum((user.result() for user in users), collections.Counter())
    print(lengths[100], "requests")
    assert lengths.keys() == {100}


def test_spans_go_to_a_collector_over_grpc_by_default(checkpoint):
    spans = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, _):
            spans.extend(request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    endpoint = f"grpc://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    with serving(checkpoint, *SMALL, "--otlp-traces-endpoint", endpoint) as (_, url, _):
        complete(openai.OpenAI(base_url=url, api_key="-"))
    collector.stop(None)
    assert [span.name for span in spans] == ["llm_request"]
