"""Runs jaxllm with two sets of flags in turn, and prints how much faster the first is.

python benchmarks/versus_flags.py --first=--async-scheduling --second=--no-async-scheduling
"""

import shlex
import statistics
from dataclasses import replace

import cyclopts
from servers import WORKLOADS, Name, jaxllm_server, measure


def compare(
    *,
    first: str,
    second: str = "",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    workloads: tuple[Name, ...] = ("decode", "chat"),
    rounds: int = 5,
) -> None:
    def rate(flags: str, name: Name, seed: int) -> float:
        command = jaxllm_server(model, *shlex.split(flags))
        return float(measure(command, replace(WORKLOADS[name], seed=seed))["rate"])

    for name in workloads:
        pairs = [(rate(first, name, seed), rate(second, name, seed)) for seed in range(rounds)]
        ratios = [a / b for a, b in pairs]
        one, other = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{name}: {one:.1f} and {other:.1f} tokens/s, {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


if __name__ == "__main__":
    cyclopts.run(compare)
