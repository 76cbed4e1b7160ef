"""Measures what a kept state saves in time, and a chunked KL divergence in memory.

python benchmarks/research.py
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jaxllm

EPISODES, FIRST, REPLY, MADE, TURNS = 4, 256, 64, 32, 5
KL_SHAPE = 4, 512


def episodes(name: str, rounds: int) -> None:
    """After a first prompt, the model and a tool take turns. Tokens are random, and then greedy."""
    model, params, _ = jaxllm.load(name)
    params, rng = jaxllm.prepare(model, params), np.random.default_rng(0)
    texts = [rng.integers(100, 30_000, (EPISODES, n)) for n in [FIRST] + [REPLY] * (TURNS - 1)]
    room = FIRST + TURNS * MADE + (TURNS - 1) * REPLY

    def generate(ids: Any, **more: Any) -> Any:
        lengths = np.full(EPISODES, ids.shape[1])
        return jaxllm.generate(model, params, ids, lengths, max_tokens=MADE, stop_ids=(), **more)

    def kept() -> Any:
        state = None
        for text in texts:
            out, state = generate(text, keep=room, state=state)
        return np.asarray(out.sequences)

    def prefilled() -> Any:
        sequences = texts[0][:, :0]
        for text in texts:
            sequences = np.asarray(generate(np.hstack([sequences, text])).sequences)
        return sequences

    def seconds(function: Any) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    print("The same tokens:", np.array_equal(kept(), prefilled()))  # this also compiles both
    times = [(seconds(kept), seconds(prefilled)) for _ in range(rounds)]
    ratios = sorted(slow / fast for fast, slow in times)
    fast, slow = map(statistics.median, zip(*times, strict=True))
    print(f"From a kept state {fast:.1f} s, prefilling each turn {slow:.1f} s")
    print(f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def kl_memory(name: str, chunked: bool, with_gradient: bool) -> tuple[float, float]:
    """The megabytes that XLA plans for temporaries, and those by which the process grows."""
    model, params, _ = jaxllm.load(name, dtype="float32")
    adapter = jaxllm.new_adapter(model, jax.random.key(0))
    rows = np.random.default_rng(0).integers(100, 30_000, KL_SHAPE), np.full(*KL_SHAPE)

    def kl(student: jax.Array, teacher: jax.Array) -> jax.Array:
        ours, theirs = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
        return (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)

    def loss(adapter: Any, params: Any) -> jax.Array:
        teacher = jaxllm.logits(model, params, *rows, chunked=chunked)
        student = jaxllm.logits(model, params, *rows, adapter=adapter, chunked=chunked, remat=True)
        return (student.map(kl, teacher) if chunked else kl(student, teacher)).mean()

    function = jax.grad(loss) if with_gradient else loss
    program, before = jax.jit(function).lower(adapter, params).compile(), psutil.Process()
    held = before.memory_info().rss
    jax.block_until_ready(program(adapter, params))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return program.memory_analysis().temp_size_in_bytes / 1e6, (peak - held) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for with_gradient in (False, True):
            for chunked in (False, True):
                planned, grown = pool.submit(
                    kl_memory, options.model, chunked, with_gradient
                ).result()
                print(
                    f"KL, {chunked=}, {with_gradient=}: {planned:.0f} MB planned, {grown:.0f} used"
                )
    episodes(options.model, options.rounds)


if __name__ == "__main__":
    main()
