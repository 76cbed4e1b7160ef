"""Gives a workload to an engine in this process, where the profiler can see it."""

import contextlib
import time
from pathlib import Path

import jax

from jaxllm.cli.bench.measurement import Measurement, Trace
from jaxllm.cli.bench.workload import Workload
from jaxllm.engine.async_engine import BackgroundEngine
from jaxllm.engine.engine import Engine
from jaxllm.errors import JaxllmError
from jaxllm.request.params import SamplingParams


async def measure(
    engine: Engine, model: str, workload: Workload, profile: Path | None
) -> Measurement:
    measurement, background = (
        Measurement(model, workload),
        BackgroundEngine(engine, workload.max_concurrency),
    )

    async def complete(prompt: list[int], max_tokens: int) -> Trace:
        start = time.perf_counter()
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        mailbox = background.submit([engine.requests.create(prompt, params)])
        times = [time.perf_counter() - start async for _ in background.read(mailbox)]
        return Trace(times, len(prompt), len(times))

    background.start()
    try:
        with jax.profiler.trace(profile) if profile else contextlib.nullcontext():
            await measurement.perform(complete, (JaxllmError,))
    finally:
        background.stop()
    return measurement
