"""Times `jaxllm run-batch`'s work and `LLM.generate` in turn, on one engine, and prints the ratio.

    python benchmarks/batch.py [MODEL]

The requests are short, so that reading and writing the files count for as much as they can.
"""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import cyclopts

import jaxllm
from jaxllm.api.batch.files import BatchInput, BatchOutput
from jaxllm.api.batch.running import BatchRunner
from jaxllm.api.catalog import Catalog

WORDS = (Path(__file__).parents[1] / "tests/fixtures/prose.txt").read_text().split()
SETTINGS = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def write_batch(path: Path, prompts: list[str]) -> None:
    with path.open("w") as file:
        for index, prompt in enumerate(prompts):
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions"}
            print(json.dumps(line | {"body": SETTINGS | {"prompt": prompt}}), file=file)


def batch_seconds(llm: jaxllm.LLM, prompts: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_batch(Path(folder, "in"), prompts)
        start = time.perf_counter()
        requests = BatchInput.scan(Path(folder, "in"))
        with BatchOutput.open(Path(folder, "out"), requests, "model") as output:
            for result in BatchRunner(llm._engine, Catalog(["model"], ())).run(requests.lines()):
                output.write(result)
        assert (output.num_done, output.num_failed) == (len(prompts), 0)
        return time.perf_counter() - start


def compare(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", *, lines: int = 1000, rounds: int = 3
) -> None:
    llm, draws, ratios = jaxllm.LLM(model, enable_prefix_caching=False), random.Random(0), []
    params = jaxllm.SamplingParams(**SETTINGS)
    prompts = [" ".join(draws.choices(WORDS, k=4)) for _ in range(lines)]
    llm.generate(prompts[:256], params)  # the cache's pages are touched
    for _ in range(rounds):
        start = time.perf_counter()
        llm.generate(prompts, params)
        direct, batch = time.perf_counter() - start, batch_seconds(llm, prompts)
        print(f"Requests a second: {lines / direct:.1f} direct, {lines / batch:.1f} as a batch")
        ratios.append(direct / batch)
    print(f"{statistics.median(ratios):.1%}, from {min(ratios):.1%} to {max(ratios):.1%}")


if __name__ == "__main__":
    cyclopts.run(compare)
