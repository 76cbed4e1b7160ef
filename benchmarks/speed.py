"""Measures what docs/performance.md shows, and rewrites the section for this kind of processor.

    python benchmarks/speed.py --llama-server PATH --gguf-folder FOLDER --peer-python PATH

Each part's rows are kept in the results file, so a run that is stopped goes on where it was.
"""

import gc
import json
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import cyclopts
import features
import msgspec
import processes
import results
import servers
from limits import Machine, Shape
from padding import padding
from results import RATE, Row
from servers import WORKLOADS, Command, Name

from jaxllm import host
from jaxllm.cli.bench.workload import Workload
from jaxllm.cpu_kernels import library

SMALL, LARGE, LARGEST = "SmolLM2", "OLMo-2", "SmolLM2-1.7B"
MODELS = {
    SMALL: "HuggingFaceTB/SmolLM2-135M-Instruct",
    LARGE: "allenai/OLMo-2-0425-1B-Instruct",
    LARGEST: "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
ON_OPENVINO = SMALL, LARGEST  # it does not read OLMo 2's GGUF files
LARGE_REQUESTS = {"decode": 3, "prefill": 2, "chat": 16, "serve": 8}
# Shorter workloads of the same kinds, on which llama.cpp's settings are compared.
TRIALS: dict[Name, Workload] = {
    "decode": replace(WORKLOADS["decode"], num_prompts=1, output_len=48),
    "prefill": replace(WORKLOADS["prefill"], num_prompts=1),
    "chat": replace(WORKLOADS["chat"], input_len=32, output_len=24),
    "serve": replace(WORKLOADS["serve"], num_prompts=6),
}
SMALL_TRIAL_TURNS = 3  # a small model's trial is so brief that noise could decide a single one

Part = Callable[[str, str, int], Iterator[Row]]  # a model's short name and hub id, and rounds


class Saved(msgspec.Struct):
    rows: dict[str, list[Row]] = {}
    machines: list[Machine] = []
    settings: dict[str, Command] = {}  # llama.cpp's best, for a model and a trial


@dataclass
class Peers:
    llama_server: Path
    gguf_folder: Path
    python: Path
    saved: Saved = field(default_factory=Saved)

    def race(self, kind: Name, name: str, model: str, rounds: int) -> Iterator[Row]:
        """In each round the servers take turns on the same prompts."""
        workload, peer = WORKLOADS[kind], self._best_llama(kind, model)
        if name != SMALL:
            workload = replace(workload, num_prompts=LARGE_REQUESTS[kind])
        ours, theirs, others, limits = [], [], [], []
        commands, machines = [servers.jaxllm_server(model), peer], self.saved.machines
        for seed in range(1, rounds + 1):
            own, earlier = replace(workload, seed=seed), len(machines)
            summaries = servers.race(commands, own, lambda: machines.append(Machine.measure()))
            seconds = [m.least_seconds(Shape.of(model), own) for m in machines[earlier:]]
            limits.append(servers.counted_tokens(own) / statistics.mean(seconds))
            ours.append(summaries[0])
            theirs.append(summaries[1])
            if name in ON_OPENVINO:
                others.append(self._openvino(model, own))
        rates = [[summary["rate"] for summary in side] for side in (ours, theirs)]
        setting = servers.label(peer).rpartition(f"{Path(model).name}-")[2].replace(".gguf,", "")
        yield Row(name, kind, RATE, rates[0], "llama.cpp", rates[1], limits, f"`{setting}`")
        if others:
            yield Row(name, kind, RATE, rates[0], "OpenVINO GenAI", others, limits)
        for key in ("ttft", "tpot") if kind == "serve" else ():
            means = [[s[f"{key}_ms"]["mean"] / 1000 for s in side] for side in (ours, theirs)]
            yield Row(name, f"serve, mean {key.upper()}", "s", means[0], "llama.cpp", means[1])

    def _best_llama(self, kind: Name, model: str) -> Command:
        """llama.cpp's fastest settings. To save time, a large model's serve uses prefill's."""
        is_small = model == MODELS[SMALL]
        kind = "prefill" if kind == "serve" and not is_small else kind
        if (key := f"{model} {kind}") not in self.saved.settings:
            files = self._gguf(model, "F16"), self._gguf(model, "BF16")
            commands = [
                servers.llama_server(self.llama_server, file, flash_attention)
                for file in files
                for flash_attention in ("on", "off")
            ]
            rates: dict[Command, list[float]] = {command: [] for command in commands}
            for command in commands * (SMALL_TRIAL_TURNS if is_small else 1):
                rates[command].append(servers.measure(command, TRIALS[kind])["rate"])
            self.saved.settings[key] = max(commands, key=lambda own: statistics.median(rates[own]))
        return self.saved.settings[key]

    def _openvino(self, model: str, workload: Workload) -> float:
        job = [str(self._gguf(model, "F16")), workload.prompts(), workload.arrivals()]
        job += [workload.output_len, workload.max_concurrency, host.available_cores()]
        command = [self.python, Path(__file__).with_name("openvino_serve.py")]
        printed = subprocess.check_output(command, input=json.dumps(job), text=True)
        rate = servers.counted_tokens(workload) / float(printed.splitlines()[-1])
        print(f"{rate:7.1f} tokens/s  OpenVINO GenAI", file=sys.stderr)
        return rate

    def _gguf(self, model: str, kind: str) -> Path:
        return self.gguf_folder / f"{Path(model).name}-{kind}.gguf"


def measure(
    *,
    llama_server: Path,
    gguf_folder: Path,
    peer_python: Path,
    rounds: int = 3,
    results_file: Path = Path("build/speed.json"),
    again: tuple[str, ...] = (),
) -> None:
    """
    Parameters
    ----------
    gguf_folder
        Has NAME-F16.gguf and NAME-BF16.gguf for each model.
    peer_python
        Has torch, transformers and openvino-genai.
    again
        Measures only the parts whose names contain one of these words, even if they are saved.
    """
    peers = Peers(llama_server, gguf_folder, peer_python)
    results_file.parent.mkdir(exist_ok=True)
    if results_file.exists():
        peers.saved = msgspec.json.decode(results_file.read_bytes(), type=Saved)
    both: dict[str, Part] = {
        "speculation": features.speculation,
        "start": partial(processes.start_up, peer_python),
    }
    small = features.sampling, features.long_context, features.pool, processes.idle, padding
    parts = [(name, kind, partial(peers.race, kind)) for name in MODELS for kind in WORKLOADS]
    parts += [(name, title, part) for title, part in both.items() for name in (SMALL, LARGE)]
    parts += [(LARGEST, "draft model", partial(features.speculation, draft=MODELS[SMALL]))]
    parts += [(SMALL, part.__name__, part) for part in small]

    saved, rows = peers.saved, []
    for name, title, part in parts:
        key = f"{name} {title}"
        if any(word in key for word in again) if again else key not in saved.rows:
            print(key, file=sys.stderr)
            saved.rows[key] = list(part(name, MODELS[name], rounds))
            results_file.write_bytes(msgspec.json.encode(saved))
            gc.collect()
        rows += saved.rows.get(key, [])
    print(results.table(rows))
    if saved.machines:
        missing = [key for name, title, _ in parts if (key := f"{name} {title}") not in saved.rows]
        gaps = f" Not measured here: {', '.join(missing)}." if missing else ""
        results.publish(rows, library.load().isas[0], _hardware(saved.machines) + gaps)


def _hardware(machines: list[Machine]) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    reads = statistics.median(machine.bytes_per_s for machine in machines) / 1e9
    operations = statistics.median(machine.operations_per_s for machine in machines) / 1e9
    return (
        f"{host.available_cores()} cores of {next(names, platform.processor())}, "
        f"which read {reads:.1f} GB/s and do {operations:.0f} GFLOP/s."
        f"\nPython {platform.python_version()}, jax {version('jax')}."
    )


if __name__ == "__main__":
    cyclopts.run(measure)
