"""Measures the host's CPU time for a step in which each of 256 sequences gets a token.

    python benchmarks/host_work.py [MODEL] [--engine]

The model gives the tokenizer, the chat template and the programs' arguments, but computes nothing
(stub_device.py). The real server streams to a client in another process, at the pace of a device
that takes 10 ms for a step. The time is that of all the server's threads, in the kernel too.

With --engine there is no server. It shows how the engine's own work depends on the length of the
context and of the queue. The cases take turns, so that a noisy machine slows all alike.
"""

import argparse
import gc
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
from stub_device import Clocks, PacedEngine, roomy_scheduler, stub_engine

from jaxllm import SamplingParams
from jaxllm.api.options import ServerOptions
from jaxllm.api.server import Server, bind
from jaxllm.engine.engine import Engine

SEQS = 256
STEP_SECONDS = 0.010
PATHS = "/v1/chat/completions", "/v1/completions"
TOKENS = 600  # of each stream
WINDOW = 32  # steps, whose mean is one sample


def measure_server(engine: Engine, rounds: int) -> None:
    paced, listener = PacedEngine(engine, STEP_SECONDS), bind("127.0.0.1", 0)
    server = Server(paced, "model", listener, ServerOptions())
    gc.collect()
    gc.freeze()  # as `jaxllm serve` does
    thread = threading.Thread(target=server.serve_until_stopped)
    thread.start()
    samples, counts = {path: [] for path in PATHS}, {path: [] for path in PATHS}
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.1)
        for path in PATHS * rounds:
            paced.clocks.clear()
            counts[path].append(run_client(listener.getsockname()[1], path))
            samples[path] += windows(paced.clocks)
    finally:
        server.should_exit = True
        thread.join()
    for path in PATHS:
        wall, process, own = 1e3 * np.transpose(samples[path])
        tokens, events, reads = (
            sum(count[name] for count in counts[path]) for name in ("tokens", "events", "reads")
        )
        print(
            f"{path}: {np.median(process):.2f} ms of CPU a step "
            f"({process.min():.2f} to {process.max():.2f}), {np.median(own):.2f} on the engine's "
            f"thread. A step every {np.median(wall):.1f} ms. For each token, "
            f"{events / tokens:.3f} events and {reads / tokens:.3f} reads by the client."
        )


def run_client(port: int, path: str) -> dict[str, int]:
    script = Path(__file__).with_name("stream_client.py")
    command = [sys.executable, script, *map(str, (port, path, SEQS, TOKENS))]
    return json.loads(subprocess.check_output(command))


def windows(clocks: list[Clocks]) -> list[np.ndarray]:
    """The mean times of a step, in each run of steps that gave every stream a token."""
    tokens = np.diff([each.num_generated for each in clocks])
    times = np.diff([(each.wall, each.process, each.engine) for each in clocks], axis=0)
    full = times[tokens == SEQS]
    return [full[end - WINDOW : end].mean(axis=0) for end in range(len(full), WINDOW, -WINDOW)]


def measure_engine(engine: Engine, rounds: int) -> None:
    cases = [(32, 0), (32, 4000), (1000, 0), (4000, 0), (4000, 4000)]
    engines = [filled(engine, *case) for case in cases]
    gc.collect()
    gc.freeze()
    turns = [[step_seconds(each, 16) for each in engines] for _ in range(10 * rounds)]
    for (context, queued), seconds in zip(cases, np.median(turns, axis=0), strict=True):
        print(f"Prompts of {context:4}, {queued:4} queued: {1e3 * seconds:.2f} ms of CPU a step")


def filled(like: Engine, context: int, queued: int) -> Engine:
    """A new engine, in which every row of the batch is decoding."""
    engine = Engine(like.requests, roomy_scheduler(like.runner), like.runner, run_ahead=False)
    params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
    lengths = [context + index % 16 for index in range(SEQS)] + [32] * queued
    rng = np.random.default_rng(0)
    prompts = (rng.integers(engine.requests.vocab_size, size=n).tolist() for n in lengths)
    requests = [engine.requests.create(prompt, params) for prompt in prompts]
    for request in requests:
        engine.add(request)
    while not requests[SEQS - 1].num_generated:
        step_seconds(engine, 1)
    assert (len(engine.scheduler.running), len(engine.scheduler.waiting)) == (SEQS, queued)
    return engine


def step_seconds(engine: Engine, steps: int) -> float:
    """Runs some steps, and returns the mean CPU time of one."""
    start = time.process_time()
    for _ in range(steps):
        engine.launch()
        engine.collect()
    return (time.process_time() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", action="store_true", help="measure the engine alone")
    parser.add_argument("--layers", type=int, default=2, help="how many of the model's to keep")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    engine = stub_engine(arguments.model, arguments.layers, SEQS)
    (measure_engine if arguments.engine else measure_server)(engine, arguments.rounds)


if __name__ == "__main__":
    main()
