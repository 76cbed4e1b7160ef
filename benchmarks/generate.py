"""Times `jaxllm.generate` beside the engine and transformers, in alternating rounds.

    python benchmarks/generate.py --peer-python PATH   # a Python that has torch and transformers

Prompts are random ids, and decoding is greedy and ignores end-of-sequence.
"""

import argparse
import json
import statistics
import subprocess
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxllm

GIVEN, MADE, BATCH = 32, 128, 16
RATIOS = [
    ("generate, 1", "engine, 1"),
    ("generate, 16", "engine, 16"),
    ("generate, 1", "transformers, 1"),
    ("vmap, 16", "generate, 16"),
]


def rate(rows: int, call: Callable[[], object]) -> float:
    """The better of two runs, as for transformers."""
    return (
        rows * MADE / min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=2))
    )


def transformers_rate(python: str, config: Path, dtype: str) -> float:
    job = json.dumps([json.loads(config.read_text()), [(1, GIVEN, MADE)], "cpu", dtype])
    script = Path(__file__).with_name("transformers_generate.py")
    output = subprocess.run([python, script, job], check=True, capture_output=True).stdout
    return MADE / json.loads(output.splitlines()[-1])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", help="without it, transformers is left out")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    model, params, _ = jaxllm.load(options.model)
    llm = jaxllm.LLM(options.model, enable_prefix_caching=False, speculative_tokens=0)
    params = jaxllm.prepare(model, params)
    ids = np.random.default_rng(0).integers(100, model.config.vocab_size, (BATCH, GIVEN), np.int32)
    lengths = np.full(BATCH, GIVEN, np.int32)
    greedy = jaxllm.SamplingParams(temperature=0, max_tokens=MADE, ignore_eos=True)

    def generate(params: dict, ids: jax.Array, lengths: jax.Array) -> jax.Array:
        return jaxllm.generate(model, params, ids, lengths, max_tokens=MADE, stop_ids=()).tokens

    batched, mapped = jax.jit(generate), jax.jit(jax.vmap(generate, (None, 0, 0)))
    runs: dict[str, Callable[[], float]] = {
        "generate, 1": lambda: rate(1, lambda: batched(params, ids[:1], lengths[:1])),
        "engine, 1": lambda: rate(1, lambda: llm.generate(ids[:1].tolist(), greedy)),
        "generate, 16": lambda: rate(BATCH, lambda: batched(params, ids, lengths)),
        "engine, 16": lambda: rate(BATCH, lambda: llm.generate(ids.tolist(), greedy)),
        "vmap, 16": lambda: rate(BATCH, lambda: mapped(params, ids[:, None], lengths[:, None])),
    }
    if options.peer_python:
        peer = options.peer_python, model.origin() / "config.json"
        best = max(("bfloat16", "float32"), key=lambda dtype: transformers_rate(*peer, dtype))
        print(f"transformers is fastest in {best}")
        runs = {"transformers, 1": lambda: transformers_rate(*peer, best)} | runs

    rounds = [{name: run() for name, run in runs.items()} for _ in range(options.rounds)]
    for name in runs:
        print(f"{name:16} {statistics.median(r[name] for r in rounds):7.1f} tokens/s")
    for ours, other in RATIOS:
        if other in runs:
            ratios = sorted(r[ours] / r[other] for r in rounds)
            spread = f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{ours} over {other}: {statistics.median(ratios):.2f}x {spread}")


if __name__ == "__main__":
    main()
