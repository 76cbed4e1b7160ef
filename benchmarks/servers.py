"""The four workloads, and a fresh server for each measurement of one."""

import asyncio
import contextlib
import math
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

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


def jaxllm_server(model: str, *flags: str) -> Command:
    """The command for a server. Speculative decoding is off, as random prompts flatter it."""
    program = str(Path(sys.executable).with_name("jaxllm"))
    plain = () if "--speculative-tokens" in flags else ("--speculative-tokens", "0")
    return program, "serve", model, *plain, *flags


def llama_server(program: Path, file: Path, flash_attention: str) -> Command:
    flags = f"-t {host.available_cores()} -np 32 -c 40960 --cache-ram 0".split()
    return str(program), *flags, "-m", str(file), "-fa", flash_attention


def label(command: Command) -> str:
    return "jaxllm" if command[1] == "serve" else f"{Path(command[-3]).name}, -fa {command[-1]}"


def measure(command: Command, workload: Workload) -> dict[str, Any]:
    """One workload on a fresh server, so that nothing is cached."""
    with running(command) as server:
        return _send(command, *server, workload)


def race(
    commands: Sequence[Command], workload: Workload, before_turns: Callable[[], None]
) -> list[dict[str, Any]]:
    """A fresh server for each command. With one request at a time, they take turns at each.

    A shared machine's bandwidth drifts within a minute, and a lone stream's rate follows it.
    """
    if workload.max_concurrency > 1:
        before_turns()
        return [measure(command, workload) for command in commands]
    rates: list[list[float]] = [[] for _ in commands]
    seeds = random.Random(workload.seed)
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(running(command)) for command in commands]
        for _ in range(workload.num_prompts):
            one = replace(workload, num_prompts=1, seed=seeds.getrandbits(32))
            before_turns()
            for own, command, server in zip(rates, commands, started, strict=True):
                own.append(_send(command, *server, one)["rate"])
    return [{"rate": statistics.harmonic_mean(own)} for own in rates]


def _send(command: Command, url: str, pid: int, workload: Workload) -> dict[str, Any]:
    run = asyncio.run(client.measure(url, workload))
    resident = psutil.Process(pid).memory_info().rss
    short = [trace for trace in run.traces if trace.output_tokens != workload.output_len]
    if run.errors or short:
        sys.exit(f"{label(command)}: {len(short)} replies had the wrong length; {run.errors}")
    rate = counted_tokens(workload) / run.seconds
    print(f"{rate:7.1f} tokens/s {resident / 1e9:5.2f} GB  {label(command)}", file=sys.stderr)
    return report.summarize(run) | {"rate": rate, "resident_bytes": resident}


def counted_tokens(workload: Workload) -> int:
    """The tokens that a rate counts: the outputs', or the prompts' in a prefill workload."""
    each = workload.input_len if workload.output_len == 1 else workload.output_len
    return workload.num_prompts * each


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
            while not _healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{label(command)} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield url, process.pid
        finally:
            process.terminate()


def _healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True
