"""Summarizes a measurement as throughput and latency percentiles."""

import itertools
import math
from dataclasses import asdict
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from jaxllm.cli.bench.measurement import Measurement

LATENCIES = {
    "ttft_ms": "TTFT (time to first token)",
    "tpot_ms": "TPOT (time per later token)",
    "itl_ms": "ITL (gap between chunks)",
    "e2e_ms": "End to end",
}
PERCENTILES = (50, 90, 99)


def summarize(measurement: Measurement) -> dict[str, Any]:
    traces = measurement.traces
    workload = {
        name: None if v == math.inf else v for name, v in asdict(measurement.workload).items()
    }
    inputs, outputs = sum(t.input_tokens for t in traces), sum(t.output_tokens for t in traces)
    decoding = [t for t in traces if t.output_tokens > 1]
    return {
        "model": measurement.model,
        "workload": workload,
        "completed": len(traces),
        "failed": len(measurement.errors),
        "seconds": measurement.seconds,
        "input_tokens": inputs,
        "output_tokens": outputs,
        "requests_per_s": len(traces) / measurement.seconds,
        "input_tokens_per_s": inputs / measurement.seconds,
        "output_tokens_per_s": outputs / measurement.seconds,
        "ttft_ms": _spread([t.chunk_times[0] for t in traces]),
        "tpot_ms": _spread(
            [(t.chunk_times[-1] - t.chunk_times[0]) / (t.output_tokens - 1) for t in decoding]
        ),
        "itl_ms": _spread([b - a for t in decoding for a, b in itertools.pairwise(t.chunk_times)]),
        "e2e_ms": _spread([t.chunk_times[-1] for t in traces]),
    }


def show(summary: dict[str, Any]) -> None:
    totals = Table("", "total", "per second", box=box.SIMPLE_HEAD)
    for label, total, rate in (
        ("Requests", "completed", "requests_per_s"),
        ("Input tokens", "input_tokens", "input_tokens_per_s"),
        ("Output tokens", "output_tokens", "output_tokens_per_s"),
    ):
        totals.add_row(label, f"{summary[total]:,}", f"{summary[rate]:,.2f}")
    latencies = Table("ms", "mean", *(f"p{p}" for p in PERCENTILES), box=box.SIMPLE_HEAD)
    for key, label in LATENCIES.items():
        if summary[key]:
            latencies.add_row(label, *(f"{value:,.1f}" for value in summary[key].values()))
    for column in (*totals.columns[1:], *latencies.columns[1:]):
        column.justify = "right"
    console = Console(markup=False, highlight=False)
    console.print(f"{summary['model']}: {summary['seconds']:.1f} s, {summary['failed']} failed")
    console.print(totals, latencies)


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = 1000 * np.array(seconds)
    return {"mean": float(ms.mean())} | {f"p{p}": float(np.percentile(ms, p)) for p in PERCENTILES}
