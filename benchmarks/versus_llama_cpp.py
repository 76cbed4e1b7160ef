"""Runs jaxllm and llama.cpp's server in turn on four workloads, and prints the ratios.

    python benchmarks/versus_llama_cpp.py --llama-server PATH --gguf F16.gguf --gguf BF16.gguf

With `--model` the same GGUF file, both servers read the same weights.

The peer first tries each file with flash attention on and off, and keeps its best setting for each
workload. Then the two servers alternate, one at a time, with the same prompts in each round.
"""

import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import cyclopts
import servers
from servers import WORKLOADS, Command, Name, label


def compare(
    *,
    llama_server: Path,
    gguf: list[Path],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    workloads: tuple[Name, ...] = tuple(WORKLOADS),
    flash_attention: tuple[Literal["on", "off"], ...] = ("on", "off"),
    rounds: int = 3,
    single_requests: int | None = None,
    output_json: Path | None = None,
) -> None:
    """`single_requests` shortens the workloads that send one at a time, for a slow model."""
    ours = servers.jaxllm_server(model)
    peers = [servers.llama_server(llama_server, file, f) for file in gguf for f in flash_attention]
    records: list[dict[str, Any]] = []

    def run(command: Command, name: Name, seed: int) -> float:
        workload = replace(WORKLOADS[name], seed=seed)
        if single_requests and workload.max_concurrency == 1:
            workload = replace(workload, num_prompts=single_requests)
        summary = servers.measure(command, workload)
        records.append({"name": name, "server": label(command), **summary})
        if output_json:
            output_json.write_text(json.dumps(records, indent=1))
        return float(summary["rate"])

    table = ["| workload | jaxllm | llama.cpp | ratio | lowest to highest | peer's setting |"]
    table.append("|---" * 6 + "|")
    for name in workloads:
        trials = {peer: run(peer, name, 0) if len(peers) > 1 else 0 for peer in peers}
        best = max(peers, key=trials.__getitem__)
        pairs = [(run(ours, name, seed), run(best, name, seed)) for seed in range(1, rounds + 1)]
        mine, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratios = [a / b for a, b in pairs]
        table.append(
            f"| {name} | {mine:.1f} | {theirs:.1f} | {statistics.median(ratios):.2f}x "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {label(best)} |"
        )
    print("\n".join(table))


if __name__ == "__main__":
    cyclopts.run(compare)
