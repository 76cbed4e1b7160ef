import logging
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from jaxllm.api import status
from tests import tiny
from tests.api.conftest import send
from tests.helpers import wait_until


def scrape(server):
    response, data = send(server, "/metrics", method="GET")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    values = Counter()
    for family in text_string_to_metric_families(data.decode()):
        for name, labels, value, *_ in family.samples:
            if name.startswith("jaxllm:"):
                assert labels.pop("model_name") == "tiny"
                values[" ".join([name.removeprefix("jaxllm:"), *labels.values()])] = value
            elif name.startswith("vllm:"):
                assert (labels.pop("engine"), labels.pop("model_name")) == ("0", "tiny")
                values[" ".join([name, *labels.values()])] = value
    assert all(values[f"vllm:{name}"] == values[name] for name in values if "vllm:" not in name)
    return values


def test_metrics_count_what_was_served(server):
    before = scrape(server)
    for n in (1, 2):
        body = {"prompt": tiny.TOKENS[:40], "max_tokens": 5, "ignore_eos": True, "n": n}
        send(server, "/v1/completions", body)
    after = scrape(server)
    expected = {
        "prompt_tokens_total": 80,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 15,
        "request_success_total length": 2,
        "request_generation_tokens_sum": 15,
        "request_generation_tokens_bucket 5.0": 1,
        "request_generation_tokens_bucket +Inf": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 13,
        "request_max_num_generation_tokens_sum": 10,
        "vllm:gpu_prefix_cache_hits_total": 32,
        "vllm:time_per_output_token_seconds_count": 13,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert after["kv_cache_usage_perc"] == after["num_requests_running"] == 0


def test_the_log_has_a_line_under_load_and_none_when_idle(server, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "jaxllm")
    monkeypatch.setattr(status, "SECONDS", 0)
    send(server, "/v1/completions", {"prompt": "a"})
    wait_until(lambda: "Tokens/s: " in caplog.text)
    wait_until(lambda: not server.engine.busy)  # a step that ran ahead may still be under way
    idle = status.StatusLog(server.engine)
    monkeypatch.setattr(server.server._status, "tick", lambda: None)
    send(server, "/health", method="GET")  # by now the loop has left any earlier tick
    caplog.clear()
    idle.tick()
    assert not caplog.text
