"""Checks and measures jaxllm on an NVIDIA card, with no download.

    make benchmark-gpu

It checks each kernel against float64, and times it against the card's limits. It then writes a
checkpoint of Llama-3-8B's shape with random weights, starts `jaxllm serve` on it cold and warm, and
sends it requests over HTTP. The results go to a Markdown file. It needs 24 GB on the card and 17 GB
in the temporary folder. With --tiny it interprets small shapes, which says nothing about speed.
"""

import argparse
import asyncio
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import servers
from safetensors.numpy import save_file

from jaxllm.cli.bench import client, report
from jaxllm.cli.bench.workload import Workload

Row = dict[str, Any]
LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
}
TINY = LLAMA_3_8B | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
TINY |= {"max_position_embeddings": 64}
FIRST = "mosaic", "cold"  # this start is only timed, since a warm one follows
AT_ONCE = replace(servers.AT_ONCE, max_concurrency=512)
WORKLOADS = {
    "one stream": replace(AT_ONCE, input_len=128, output_len=256, num_prompts=1),
    "prefill": replace(AT_ONCE, output_len=1, num_prompts=96),
    "serving": replace(AT_ONCE, num_prompts=512),
}


def layer_shapes(config: Row) -> dict[str, tuple[int, ...]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    outputs = {"q": width, "k": kv_width, "v": kv_width, "o": width}
    return (
        {f"self_attn.{name}_proj": (size, width) for name, size in outputs.items()}
        | {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
        | {"mlp.down_proj": (width, inner)}
        | {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    )


def write_checkpoint(folder: Path, config: Row) -> None:
    """The layers have equal weights, which is quicker to write and no quicker to serve."""
    numbers = 0.02 * np.random.default_rng(0).standard_normal(1_000_003, np.float32)

    def tensor(shape: tuple[int, ...]) -> Any:
        own = numbers if len(shape) > 1 else np.ones(1)
        return np.resize(own.astype(ml_dtypes.bfloat16), shape)

    table = tensor((config["vocab_size"], config["hidden_size"]))
    layer = {name: tensor(shape) for name, shape in layer_shapes(config).items()}
    shards = [{"model.embed_tokens": table, "model.norm": layer["input_layernorm"]}]
    shards.append({"lm_head": table[::-1].copy()})
    for index in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{name}": array for name, array in layer.items()})
    homes = {}
    for index, shard in enumerate(shards):
        tensors, file = {f"{name}.weight": x for name, x in shard.items()}, f"{index}.safetensors"
        save_file(tensors, folder / file)
        homes |= dict.fromkeys(tensors, file)
    words = {f"w{index}": index for index in range(config["vocab_size"])}
    for name, contents in {
        "config.json": config,
        "model.safetensors.index.json": {"weight_map": homes},
        "tokenizer.json": {"model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}},
    }.items():
        (folder / name).write_text(json.dumps(contents))


def measure(url: str, name: str, workload: Workload, config: Row, card: Row) -> Row:
    summary = report.summarize(run := asyncio.run(client.measure(url, workload)))
    sizes = f"{workload.num_prompts} x {workload.input_len} in, {workload.output_len} out"
    row: Row = {"workload": f"{name}: {sizes}"}
    if run.errors:
        return row | {"failed": run.errors[0]}
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    weights = layers * sum(map(math.prod, layer_shapes(config).values()))
    if name == "one stream":  # which reads all weights but the embeddings for each token
        rate = 1000 / summary["tpot_ms"]["mean"]
        share = rate * 2 * (weights + config["vocab_size"] * width) / (card["GB/s"] * 1e9)
    elif name == "prefill":
        rate = summary["input_tokens_per_s"]
        share = (
            rate * 2 * (weights + layers * workload.input_len * width) / (card["TFLOP/s"] * 1e12)
        )
    else:
        return row | {"tokens/s": summary["output_tokens_per_s"]}
    return row | {"tokens/s": rate, "% of the limit": 100 * share}


def serve(tiny: bool, card: Row) -> Iterator[tuple[str, Row]]:
    """A cold start finds none of its programs compiled. The checkpoint is in the page cache."""
    config, workloads, flags = LLAMA_3_8B, WORKLOADS, ["--backend", "pallas"]
    starts = [FIRST, ("mosaic", "warm"), ("mosaic, batch-invariant", "cold")]
    starts = [one for one in (*starts, ("triton", "cold")) if one[0][:6] in card["dialects"]]
    if tiny:
        config, starts = TINY, starts[1:2]
        flags = ["--backend", "pallas-interpret", "--max-num-batched-tokens", "1"]
        small = {"input_len": 2, "output_len": 2, "num_prompts": 1, "vocab_size": 256}
        workloads = {name: replace(workload, **small) for name, workload in workloads.items()}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config)
        os.environ["JAXLLM_CACHE_DIR"] = str(Path(folder, "compiled"))
        for kernels, cache in starts:
            os.environ["JAXLLM_GPU_KERNEL"], *options = kernels.split(", ")
            command = servers.jaxllm_server(folder, *flags, *(f"--{name}" for name in options))
            began, row = time.monotonic(), {"kernels": kernels}
            with servers.running(command) as (url, _):
                yield "starts", row | {"cache": cache, "seconds": time.monotonic() - began}
                for name, workload in () if (kernels, cache) == FIRST else workloads.items():
                    yield "server", row | measure(url, name, workload, config, card)


def run_kernels(tiny: bool) -> Iterator[tuple[str, Row]]:
    """In a process of its own, which gives the card's memory back before a server starts."""
    command = [sys.executable, Path(__file__).with_name("gpu_kernels.py"), *["--tiny"] * tiny]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield from map(json.loads, process.stdout or ())
    if process.returncode:
        sys.exit("The kernels could not be measured. Without a card, only --tiny runs.")


def text(value: Any) -> str:
    return f"{value:,.1f}" if isinstance(value, float) else str(value)


def markdown(results: dict[str, list[Row]]) -> str:
    lines = []
    for part, rows in results.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[text(row.get(column, "")) for column in columns] for row in rows]
        table = [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *cells)]
        lines += [f"## {part.capitalize()}", "", *table, ""]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="interpret tiny shapes on the CPU")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"))
    options, began = parser.parse_args(), time.monotonic()
    results: dict[str, list[Row]] = {}

    def record(rows: Iterator[tuple[str, Row]]) -> None:
        for part, row in rows:
            cells = "  ".join(f"{name}: {text(value)}" for name, value in row.items())
            print(f"{time.monotonic() - began:4.0f} s  {cells}", flush=True)
            results.setdefault(part, []).append(row)
            options.output.write_text(markdown(results))

    record(run_kernels(options.tiny))
    record(serve(options.tiny, results["card"][0]))
    print(f"The results are in {options.output}")
    sys.exit(any("failed" in row for rows in results.values() for row in rows))


if __name__ == "__main__":
    main()
