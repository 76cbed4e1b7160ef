"""Sends an OpenTelemetry span for each request, with vLLM's attributes and none of its text."""

import os
import time
from importlib import import_module
from typing import Any

from jaxllm.api.http.exchange import Exchange
from jaxllm.errors import JaxllmError

EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}  # the module for each protocol
TRACE_HEADERS = b"traceparent", b"tracestate"
EXPORT_SECONDS = 3  # after which a collector that is gone no longer holds up the server's exit


class Tracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        protocol = next(filter(None, map(os.environ.get, variables)), "grpc")
        if protocol not in EXPORTERS:
            raise JaxllmError(f"{variables[0]} is {protocol!r}; it must be grpc or http/protobuf")
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            exporting = f"opentelemetry.exporter.otlp.proto.{EXPORTERS[protocol]}.trace_exporter"
            exporter = import_module(exporting).OTLPSpanExporter
        except ImportError:
            raise JaxllmError('--otlp-traces-endpoint needs: pip install "jaxllm[otel]"') from None
        if endpoint.startswith("grpc://"):  # as vLLM's examples spell an endpoint without TLS
            endpoint = endpoint.replace("grpc", "http", 1)
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "jaxllm")}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter(endpoint=endpoint, timeout=EXPORT_SECONDS))
        )
        self._tracer, self._model_name = self._provider.get_tracer("jaxllm"), model_name

    def record(self, exchange: Exchange) -> None:
        from opentelemetry import propagate, trace

        seconds = time.monotonic() - exchange.start
        headers = {
            k.decode(): v.decode("latin-1") for k, v in exchange.headers if k in TRACE_HEADERS
        }
        attributes: dict[str, Any] = {
            "gen_ai.request.id": exchange.id,
            "gen_ai.response.model": self._model_name,
            "gen_ai.latency.e2e": seconds,
            "http.response.status_code": exchange.status,
            "url.path": exchange.path[:100],
        }
        span = self._tracer.start_span(
            "llm_request",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            attributes | _about_requests(exchange),
            start_time=time.time_ns() - int(seconds * 1e9),
        )
        if exchange.status >= 500 or exchange.outcome == "failed":
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Sends the spans that are still waiting."""
        self._provider.shutdown()


def _about_requests(exchange: Exchange) -> dict[str, Any]:
    """Of several prompts, the tokens are added up, and the latencies are the first one's."""
    if not (requests := exchange.requests):
        return {}
    first = requests[0]
    settings = ("max_tokens", "temperature", "top_p", "n") if first.first else ()
    found = {f"gen_ai.request.{name}": getattr(first.params, name) for name in settings}
    found["gen_ai.usage.prompt_tokens"] = sum(len(request.prompt) for request in requests)
    found["gen_ai.usage.completion_tokens"] = sum(request.num_generated for request in requests)
    for name, start, end in (
        ("time_in_queue", first.arrived, first.scheduled),
        ("time_to_first_token", first.arrived, first.first),
        ("time_in_model_prefill", first.scheduled, first.first),
        ("time_in_model_decode", first.first, first.latest),
        ("time_in_model_inference", first.scheduled, first.latest),
    ):
        found[f"gen_ai.latency.{name}"] = end - start if start and end else None
    return {name: value for name, value in found.items() if value is not None}
