"""Runs jaxllm and llama.cpp's server in turn on four workloads, and prints the ratios.

    python benchmarks/versus_llama_cpp.py --llama-server PATH --gguf F16.gguf --gguf BF16.gguf

With `--model` the same GGUF file, both servers read the same weights.

The peer first tries each file with flash attention on and off, and keeps its best setting for each
workload. Then the two servers alternate, one at a time, with the same prompts in each round.
"""

import asyncio
import contextlib
import json
import math
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import cyclopts
import psutil

from jaxllm import host
from jaxllm.cli.bench import client, report
from jaxllm.cli.bench.workload import Workload

Name = Literal["decode", "prefill", "chat", "serve"]
Command = tuple[str, ...]

AT_ONCE = Workload(request_rate=math.inf)
WORKLOADS: dict[Name, Workload] = {
    "decode": replace(AT_ONCE, input_len=32, max_concurrency=1, num_prompts=6),
    "prefill": replace(AT_ONCE, output_len=1, max_concurrency=1, num_prompts=4),
    "chat": replace(AT_ONCE, input_len=128, max_concurrency=16, num_prompts=16),
    "serve": Workload(num_prompts=32),
}


def compare(
    *,
    llama_server: Path,
    gguf: list[Path],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    workloads: tuple[Name, ...] = tuple(WORKLOADS),
    flash_attention: tuple[Literal["on", "off"], ...] = ("on", "off"),
    rounds: int = 3,
    single_requests: int | None = None,
    output_json: Path | None = None,
) -> None:
    """`single_requests` shortens the workloads that send one at a time, for a slow model."""
    ours = (str(Path(sys.executable).with_name("jaxllm")), "serve", model)
    flags = f"-t {host.available_cores()} -np 32 -c 40960 --cache-ram 0".split()
    peers = [
        (str(llama_server), *flags, "-m", str(file), "-fa", flash)
        for file in gguf
        for flash in flash_attention
    ]
    records: list[dict[str, Any]] = []

    def run(command: Command, name: Name, seed: int) -> float:
        workload = replace(WORKLOADS[name], seed=seed)
        if single_requests and workload.max_concurrency == 1:
            workload = replace(workload, num_prompts=single_requests)
        summary = measure(command, workload)
        rate = summary["input_tokens_per_s" if name == "prefill" else "output_tokens_per_s"]
        resident = f"{summary['resident_bytes'] / 1e9:5.2f} GB"
        print(f"{name:8} {rate:7.1f} tokens/s {resident}  {label(command)}", file=sys.stderr)
        records.append({"name": name, "server": label(command), **summary})
        if output_json:
            output_json.write_text(json.dumps(records, indent=1))
        return float(rate)

    table = ["| workload | jaxllm | llama.cpp | ratio | lowest to highest | peer's setting |"]
    table.append("|---" * 6 + "|")
    for name in workloads:
        trials = {peer: run(peer, name, 0) if len(peers) > 1 else 0 for peer in peers}
        best = max(peers, key=trials.__getitem__)
        pairs = [(run(ours, name, seed), run(best, name, seed)) for seed in range(1, rounds + 1)]
        mine, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratios = [a / b for a, b in pairs]
        table.append(
            f"| {name} | {mine:.1f} | {theirs:.1f} | {statistics.median(ratios):.2f}x "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {label(best)} |"
        )
    print("\n".join(table))


def label(command: Command) -> str:
    return "jaxllm" if command[1] == "serve" else f"{Path(command[-3]).name}, -fa {command[-1]}"


def measure(command: Command, workload: Workload) -> dict[str, Any]:
    """One workload on a fresh server, so that nothing is cached."""
    with running(command) as (url, pid):
        run = asyncio.run(client.measure(url, workload))
        resident = psutil.Process(pid).memory_info().rss
    short = [trace for trace in run.traces if trace.output_tokens != workload.output_len]
    if run.errors or short:
        sys.exit(f"{label(command)}: {len(short)} replies had the wrong length; {run.errors}")
    return report.summarize(run) | {"resident_bytes": resident}


@contextlib.contextmanager
def running(command: Command) -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{label(command)} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield url, process.pid
        finally:
            process.terminate()


def healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    cyclopts.run(compare)
