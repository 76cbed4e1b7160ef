import pytest

from jaxllm.cli.bench.measurement import Measurement, Trace
from jaxllm.cli.bench.report import summarize
from jaxllm.cli.bench.workload import Workload


def test_figures_follow_their_definitions():
    # The second request got five tokens in two chunks.
    traces = [Trace([1.0, 1.1, 1.4], 10, 3), Trace([2.0, 2.4], 10, 5), Trace([6.0], 10, 1)]
    summary = summarize(Measurement("m", Workload(), 3.0, traces))
    assert (summary["output_tokens_per_s"], summary["input_tokens_per_s"]) == (3, 10)
    assert (summary["ttft_ms"]["mean"], summary["ttft_ms"]["p50"]) == (3000, 2000)
    assert summary["tpot_ms"]["mean"] == pytest.approx(150)
    assert summary["itl_ms"]["p50"] == pytest.approx(300)


def test_arrivals_keep_the_rate_and_prompts_are_distinct():
    workload = Workload(num_prompts=2000, input_len=8)
    assert workload.arrivals()[-1] == pytest.approx(200, rel=0.1)
    assert len(set(map(tuple, workload.prompts() + workload.prompts()))) == 4000
