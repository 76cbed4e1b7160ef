"""The engine's statistics in Prometheus's format. Each has vLLM's name, and ours."""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from jaxllm.engine.engine import Engine

CONTENT_TYPE = "text/plain; version=0.0.4"
# Names that vLLM has dropped, and that production-stack's router or dashboards still read.
OLDER_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_hit_rate": "gpu_prefix_cache_hit_rate",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}


def exposition(engine: Engine, model_name: str) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(engine, model_name))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Collector(Collector):
    """Reads the statistics only when they are scraped, so that a step needs no lock."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self._stats, self._scheduler, self._model_name = engine.stats, engine.scheduler, model_name

    def collect(self) -> Iterator[Metric]:
        return itertools.chain(self._gauges(), self._counters(), self._histograms())

    def _series(self, name: str) -> Iterator[tuple[str, list[str], list[str]]]:
        """A metric's full names, each with its labels and their values."""
        yield f"jaxllm:{name}", ["model_name"], [self._model_name]
        for theirs in filter(None, (name, OLDER_NAMES.get(name))):
            yield f"vllm:{theirs}", ["engine", "model_name"], ["0", self._model_name]

    def _gauges(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        hit_rate = self._stats.cached_tokens / (self._stats.prompt_tokens or 1)
        for name, value, meaning in (
            ("num_requests_running", len(scheduler.running), "Sequences that hold blocks."),
            ("num_requests_waiting", len(scheduler.waiting), "Sequences in the queue."),
            ("kv_cache_usage_perc", scheduler.cache.usage, "The share of blocks held, 0 to 1."),
            ("prefix_cache_hit_rate", hit_rate, "The share of all prompt tokens that were cached."),
            (
                "cpu_cache_usage_perc",
                scheduler.cache.swap_usage,
                "The share of swap space held, 0 to 1.",
            ),
        ):
            for full_name, labels, values in self._series(name):
                gauge = GaugeMetricFamily(full_name, meaning, labels=labels)
                gauge.add_metric(values, value)
                yield gauge

    def _counters(self) -> Iterator[Metric]:
        stats, scheduler = self._stats, self._scheduler
        queried = stats.prompt_tokens if scheduler.cache.prefix_caching else 0
        for name, value, meaning in (
            ("prompt_tokens", stats.prompt_tokens, "Prompt tokens of the requests started."),
            ("generation_tokens", stats.generated_tokens, "Tokens generated."),
            ("prefix_cache_queries", queried, "Prompt tokens looked for in the prefix cache."),
            ("prefix_cache_hits", stats.cached_tokens, "Prompt tokens found there."),
            ("num_preemptions", scheduler.num_preemptions, "Times that a sequence was preempted."),
            ("num_swap_outs", scheduler.num_swap_outs, "Preemptions into the swap space."),
            (
                "spec_decode_num_draft_tokens",
                scheduler.speculation.num_drafted,
                "Draft tokens proposed.",
            ),
            (
                "spec_decode_num_accepted_tokens",
                scheduler.speculation.num_accepted,
                "Draft tokens accepted.",
            ),
            ("num_failed_steps", stats.failed_steps, "Steps that raised an error."),
        ):
            for full_name, labels, values in self._series(name):
                counter = CounterMetricFamily(full_name, meaning, labels=labels)
                counter.add_metric(values, value)
                yield counter
        for full_name, labels, values in self._series("request_success"):
            labels.append("finished_reason")
            ended = CounterMetricFamily(full_name, "Requests that ended.", labels=labels)
            for reason, count in stats.ended.items():
                ended.add_metric([*values, reason], count)
            yield ended

    def _histograms(self) -> Iterator[Metric]:
        stats = self._stats
        for name, histogram, meaning in (
            ("time_to_first_token_seconds", stats.first_token_time, "From arrival to a token."),
            ("inter_token_latency_seconds", stats.token_gap, "From one token to the next."),
            ("request_time_per_output_token_seconds", stats.time_per_token, "A request's TPOT."),
            ("e2e_request_latency_seconds", stats.total_time, "From arrival to the last token."),
            ("request_queue_time_seconds", stats.queue_time, "From arrival to the first step."),
            ("request_prefill_time_seconds", stats.prefill_time, "From that step to a token."),
            ("request_decode_time_seconds", stats.decode_time, "From the first token to the last."),
            ("request_inference_time_seconds", stats.inference_time, "Prefill and decode."),
            ("request_max_num_generation_tokens", stats.longest_output, "In its longest output."),
            ("request_prompt_tokens", stats.request_prompt_tokens, "Tokens in a prompt."),
            ("request_generation_tokens", stats.request_generated_tokens, "Tokens in a reply."),
            ("iteration_tokens_total", stats.step_tokens, "Tokens in a step."),
        ):
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
            for full_name, labels, values in self._series(name):
                family = HistogramMetricFamily(full_name, meaning, labels=labels)
                family.add_metric(values, buckets, histogram.total)
                yield family
