"""Sends a workload's requests at their arrival times, and records what happens to each."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from jaxllm.cli.bench.workload import Workload
from jaxllm.errors import first_line


@dataclass(frozen=True)
class Trace:
    """One request's timing, in seconds from when it was sent, after any wait for concurrency."""

    chunk_times: list[float]
    input_tokens: int
    output_tokens: int


@dataclass
class Measurement:
    model: str
    workload: Workload
    seconds: float = 0
    traces: list[Trace] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    async def perform(
        self,
        complete: Callable[[list[int], int], Awaitable[Trace]],
        failures: tuple[type[Exception], ...],
    ) -> None:
        """`complete` takes a prompt and a number of tokens. Its `failures` end only one request."""
        prompts, slots = self.workload.prompts(), asyncio.Semaphore(self.workload.max_concurrency)

        async def send(prompt: list[int], arrival: float) -> None:
            await asyncio.sleep(arrival)
            async with slots:
                try:
                    self.traces.append(await complete(prompt, self.workload.output_len))
                except failures as error:
                    self.errors.append(first_line(error))

        start = time.perf_counter()
        await asyncio.gather(*map(send, prompts, self.workload.arrivals()))
        self.seconds = time.perf_counter() - start
