"""Sends hostile requests to a server of its own, and measures what they cost well-behaved clients.

    python benchmarks/hostile.py [MODEL] [--rounds 6] [FLAGS FOR THE SERVER]

Two well-behaved streams run through every phase, and /health is asked on new connections. Any
request is entitled to rows in the batch, and on a CPU those slow every step. So there are two
baselines. Requests that need few rows or none are compared with an otherwise idle server. Those
that fill the batch are compared with a batch that ordinary streams have filled.

The server runs under `ulimit -v` and a low `ulimit -n`. It first starts on a spoilt compile cache.
The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import contextlib
import http.client
import os
import socket
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import attacks
import psutil
from soak import MOST_GROWTH, metrics, report, server

from jaxllm.api.http.connections import raise_file_limit

LEAST_RATE, HEALTH_SECONDS, MOST_EXTRA_BYTES = 0.8, 1, 500e6
NEWCOMER_STEPS = 4  # two may be in flight when it arrives
STREAMS, ROWS, CROWD, CLIENT_TIMEOUT = 2, 256, 1100, 8
LIMITS = "sh", "-c", 'ulimit -S -n 1024 && ulimit -v 8388608 && exec "$@"', "sh"
# Draft tokens would make the rates depend on the text, and cached prefixes would look like a leak.
FLAGS = "--speculative-tokens", "0", "--no-enable-prefix-caching"
# The pool takes memory as it is first written, which is no leak. So it is filled first.
BLOCKS = 640
FILL_THE_POOL = attacks.post(
    attacks.COMPLETIONS,
    {"prompt": [[1000] * 608] * (BLOCKS // 40), "max_tokens": 32, "min_tokens": 32},
)
BASELINES = {"the mix": "idle", "every row": "full", "logprobs": "idle", "the crowd": "full"}


class Watch(threading.Thread):
    """Asks for /health and reads the server's memory, apart from the loop that attacks."""

    def __init__(self, address: tuple[str, int], process: psutil.Process) -> None:
        super().__init__(daemon=True)
        self._address, self._process, self.over = address, process, threading.Event()
        self.phase, self.peak_bytes = "", 0
        self.slowest: dict[str, float] = defaultdict(float)  # by phase

    def run(self) -> None:
        while not self.over.wait(0.2):
            phase, start = self.phase, time.monotonic()
            with contextlib.closing(http.client.HTTPConnection(*self._address, timeout=60)) as link:
                try:
                    link.request("GET", "/health")
                    healthy = link.getresponse().status == 200
                except OSError:
                    healthy = False
            seconds = time.monotonic() - start if healthy else float("inf")
            self.slowest[phase] = max(self.slowest[phase], seconds)
            self.peak_bytes = max(self.peak_bytes, self._process.memory_info().rss)


class Soak:
    def __init__(self, url: str, process: psutil.Process) -> None:
        parts = urlsplit(url)
        address = str(parts.hostname), int(parts.port or 0)
        self.url, self.process = url, process
        self.attacker, self.watch = attacks.Attacker(address), Watch(address, process)
        self.rates: dict[str, list[float]] = defaultdict(list)  # tokens a second, by phase
        self.newcomers: list[float] = []
        self.memory: list[int] = []  # after each round
        self.kept = 0  # abandoned connections that the server has not dropped
        self._times: list[list[float]] = []  # of each well-behaved stream's tokens in this phase

    async def round(self) -> None:
        ask = self.attacker.ask
        await self._phase("idle", 4, [])
        self.watch.phase = "abandoned clients"
        abandoned = list(map(self.attacker.abandon, attacks.NEVER_READ))
        await asyncio.sleep(1)
        await self._until_idle()  # the stream is entitled to the tokens that fill its buffers
        abandoned += map(self.attacker.abandon, attacks.NEVER_FINISHED)
        await self._phase("the mix", 20, map(self.attacker.repeat, attacks.REPEATED))
        self.kept += self._count_kept(abandoned)
        await self._phase("idle", 4, [])
        others = range(ROWS - STREAMS)
        await self._phase("full", 4, (ask("one stream", attacks.ONE_STREAM) for _ in others), 2)
        await self._phase("every row", 4, [ask("every row", attacks.EVERY_ROW), self._join()], 2)
        await self._phase("logprobs", 4, [ask("128 with logprobs", attacks.MANY_LOGPROBS)])
        crowd = (ask("the crowd", attacks.ONE_STREAM) for _ in range(CROWD))
        await self._phase("the crowd", 4, crowd, 2)
        await asyncio.sleep(2)  # an idle server gives back what it has freed
        self.memory.append(self.process.memory_info().rss)

    async def _phase(
        self, name: str, seconds: float, load: Iterable[Coroutine[Any, Any, None]], lead: float = 0
    ) -> None:
        """With a `lead`, the rate is taken after that long, and once all the load is accepted."""
        self.watch.phase, self._times = name, [[] for _ in range(STREAMS)]
        tasks = [asyncio.create_task(self._stream(times)) for times in self._times]
        await self._next_token()
        tasks += map(asyncio.create_task, load)
        await asyncio.sleep(lead)
        while lead and self.attacker.num_unanswered:
            await asyncio.sleep(0.05)
        # From one token to another, since a full batch has few steps in a phase.
        first = await self._next_token()
        await asyncio.sleep(seconds)
        spans = zip(self._times, first, await self._next_token(), strict=True)
        self.rates[name].append(sum((b - a) / (times[b] - times[a]) for times, a, b in spans))
        for task in tasks:
            task.cancel()
        for task in tasks:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        await self._until_idle()

    async def _next_token(self) -> list[int]:
        """Waits for a new token in each stream, and returns the indices of those tokens."""
        counts = list(map(len, self._times))
        async with asyncio.timeout(60):
            while any(
                len(times) == count for times, count in zip(self._times, counts, strict=True)
            ):
                await asyncio.sleep(0.01)
        return counts

    async def _stream(self, times: list[float]) -> None:
        """Streams short replies, so that a long phase has the same contexts as a short one."""
        while True:
            body = attacks.ENDLESS | {"max_tokens": 200}
            async with self.attacker.connected(attacks.post(attacks.COMPLETIONS, body)) as reader:
                async for line in reader:
                    if line.startswith(b"data: {"):
                        times.append(time.monotonic())

    async def _join(self) -> None:
        await asyncio.sleep(3)  # until the samples have forked
        start = time.monotonic()
        self.newcomers.append(float("inf"))
        async with self.attacker.connected(attacks.ONE_STREAM) as reader:
            await reader.readuntil(b"data: {")
        self.newcomers[-1] = time.monotonic() - start

    async def _until_idle(self) -> None:
        async with aiohttp.ClientSession(self.url) as session:
            while (now := await metrics(session))["num_requests_running"]:
                await asyncio.sleep(0.1)
        assert not now["num_failed_steps_total"]
        while self.process.children():  # a grammar's trial, which would lower the next baseline
            await asyncio.sleep(0.1)

    def _count_kept(self, abandoned: list[socket.socket]) -> int:
        ports = {client.getsockname()[1] for client in abandoned}
        kept = sum(bool(s.raddr) and s.raddr.port in ports for s in self.process.net_connections())
        for client in abandoned:
            client.close()
        return kept

    def checks(self) -> dict[str, bool]:
        mean = {name: sum(rates) / len(rates) for name, rates in self.rates.items()}
        checks = {
            f"beside {name}, streams keep {mean[name] / mean[base]:.0%} of their rate: "
            f"{mean[name]:.1f} tokens/s, and {mean[base]:.1f} when {base}": (
                mean[name] >= LEAST_RATE * mean[base]
            )
            for name, base in BASELINES.items()
        }
        phase, slowest = max(self.watch.slowest.items(), key=lambda item: item[1])
        answers, after = self.attacker.answers, [count / 1e6 for count in self.memory]
        served, extra = answers["the crowd", "200"], self.watch.peak_bytes - min(self.memory)
        wrong = sum(count for (_, status), count in answers.items() if status[0] not in "24")
        # A leak raises the floor. glibc's heaps each keep some tens of MB in one round and not in
        # the next, which says nothing.
        half = len(after) // 2
        return checks | {
            f"/health takes at most {slowest:.2f} s ({phase})": slowest < HEALTH_SECONDS,
            f"beside every row, a newcomer's first token takes {max(self.newcomers):.2f} s": (
                max(self.newcomers) < NEWCOMER_STEPS * STREAMS / mean["every row"]
            ),
            f"{served:,} streams of the crowd were accepted": served == CROWD * len(after),
            f"{wrong} requests were reset, or got a 5xx": not wrong,
            f"{self.kept} abandoned connections were kept": not self.kept,
            f"memory after each round: {', '.join(f'{size:.0f}' for size in after)} MB": (
                min(after[-half:]) < min(after[:half]) * (1 + MOST_GROWTH)
            ),
            f"at its peak it is {extra / 1e6:.0f} MB over the least": extra < MOST_EXTRA_BYTES,
        }


def count_mended(arguments: tuple[str, ...]) -> int:
    """Starts twice with the largest pool that the limits allow, and spoils two programs between."""
    with tempfile.TemporaryDirectory() as cache:
        under = "env", f"JAX_COMPILATION_CACHE_DIR={cache}", *LIMITS
        with server(*arguments, under=under):
            spoilt = sorted(Path(cache).iterdir(), key=lambda file: file.stat().st_size)[-2:]
        for file in spoilt:
            os.truncate(file, 100)
        with server(*arguments, under=under):
            return sum(file.stat().st_size > 100 for file in spoilt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=6, choices=range(2, 100), metavar="N")
    options, flags = parser.parse_known_args()
    arguments = options.model, *FLAGS, "--timeout-client", str(CLIENT_TIMEOUT), *flags
    raise_file_limit()
    mended = count_mended(arguments)
    with server(*arguments, "--num-blocks", str(BLOCKS), under=LIMITS) as (url, process):
        soak = Soak(url, process)
        asyncio.run(soak.attacker.ask("prompts that fill the pool", FILL_THE_POOL))
        soak.watch.start()
        for _ in range(options.rounds):
            asyncio.run(soak.round())
        soak.watch.over.set()
        soak.watch.join()
    for (name, status), count in sorted(soak.attacker.answers.items()):
        print(f"{count:6,} x {status}: {name}")
    passed = report(soak.checks() | {f"{mended} of 2 spoilt programs were replaced": mended == 2})
    sys.exit(not passed)


if __name__ == "__main__":
    main()
