"""Measures the engine's own work in a decode step of 256 sequences, beside the step's whole time.

    python benchmarks/host_work.py [MODEL]

Host work is scheduling, building the inputs, and turning the results into deltas with their text.
It is the thread's processor time, since the kernels' threads take its core once a step has begun.
The first line runs the model, and times the calls to its programs apart. In the others the programs
do nothing and the tokens are random, so that long contexts need not be computed; they take
turns, sixteen steps at a time, so that a noisy machine slows all alike.
"""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllm import LLM, SamplingParams
from jaxllm.engine.engine import Engine
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.scheduler import Scheduler

SEQS = 256
rng = np.random.default_rng(0)


class Timed:
    seconds = 0.0

    def __init__(self, program: Callable[..., Any]) -> None:
        self.program = program

    def __call__(self, *arguments: Any) -> Any:
        start = time.thread_time()
        result = self.program(*arguments)
        Timed.seconds += time.thread_time() - start
        return result


def fill(engine: Engine, context: int, queued: int) -> None:
    """Runs until every row of the batch is decoding."""
    params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
    lengths = [context + index % 16 for index in range(SEQS)] + [32] * queued
    prompts = (rng.integers(engine.requests.vocab_size, size=n).tolist() for n in lengths)
    requests = [engine.requests.create(prompt, params) for prompt in prompts]
    for request in requests:
        engine.add(request)
    while not requests[SEQS - 1].num_generated:
        step(engine)
    assert (len(engine.scheduler.running), len(engine.scheduler.waiting)) == (SEQS, queued)


def step(engine: Engine) -> tuple[float, float]:
    """The seconds of host work, and of the whole step."""
    Timed.seconds, start, clock = 0, time.thread_time(), time.perf_counter()
    engine.launch()
    Timed(engine.wait)()
    engine.collect()
    return time.thread_time() - start - Timed.seconds, time.perf_counter() - clock


def stand_in(engine: Engine) -> Engine:
    """An engine whose programs do nothing, and whose pool exists only in the scheduler's books."""
    compiled, sizes = engine.runner.compiled, engine.runner.sizes
    is_finite = jnp.ones(SEQS, bool)
    drawn = jnp.asarray(rng.integers(engine.requests.vocab_size, size=(SEQS, 1)) * [1, 0])
    for name, size in compiled:
        if name == "forward":
            compiled[name, size] = Timed(lambda _, state, packed: (state, is_finite))
        elif name in ("plain", "adjusting"):
            compiled[name, size] = Timed(lambda _, hidden, history, *rows: (history, drawn))
    pool = BlockPool(SEQS * sizes.max_blocks)
    scheduler = Scheduler(CacheManager(sizes.layout, [pool]), SEQS, sizes.max_num_batched_tokens)
    return Engine(engine.requests, scheduler, engine.runner, run_ahead=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = {"max_num_seqs": SEQS, "async_scheduling": False, "speculative_tokens": 0}
    engine = LLM(parser.parse_args().model, **options)._engine
    gc.collect()
    gc.freeze()  # as the server does
    engine.runner.compiled |= {key: Timed(call) for key, call in engine.runner.compiled.items()}
    fill(engine, context=16, queued=0)
    host, whole = np.mean([step(engine) for _ in range(32)], axis=0)
    print(
        f"With the model: {1e6 * host / SEQS:.2f} us a sequence, {host / whole:.2%} of a step of "
        f"{1e3 * whole:.0f} ms"
    )
    cases = [(32, 0), (32, 4000), (1000, 0), (4000, 0), (4000, 4000)]
    engines = [stand_in(engine) for _ in cases]
    for each, case in zip(engines, cases, strict=True):
        fill(each, *case)
    turns = [[np.mean([step(each)[0] for _ in range(16)]) for each in engines] for _ in range(30)]
    for (context, queued), host in zip(cases, np.median(turns, axis=0), strict=True):
        print(f"Prompts of {context:4}, {queued:4} queued: {1e6 * host / SEQS:.2f} us a sequence")


if __name__ == "__main__":
    main()
