"""Embeds texts of mixed lengths with jaxllm and its peers in turn, and prints the ratios.

    python benchmarks/embeddings.py --llama-server PATH --gguf F32.gguf --onnx model.onnx

It needs sentence-transformers and onnxruntime, which run in this process, as `LLM.embed` does. The
two servers are timed over HTTP. Each peer first tries its settings, and keeps the fastest.
"""

import contextlib
import functools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cyclopts
import numpy as np
import onnxruntime
import openai
import servers
from onnxruntime.transformers import optimizer
from sentence_transformers import SentenceTransformer

import jaxllm

CORES = len(os.sched_getaffinity(0))
PROSE = Path(__file__).parents[1] / "tests/fixtures/prose.txt"

Embed = Callable[[list[str]], np.ndarray]
Settings = Iterator[tuple[str, Embed]]


def texts(count: int, seed: int) -> list[str]:
    """From 3 to 170 words, with a median of 37, as queries and passages together might have."""
    words, draws = PROSE.read_text().split(), random.Random(seed)
    lengths = (min(max(int(draws.lognormvariate(3.6, 0.9)), 3), 170) for _ in range(count))
    starts = [draws.randrange(len(words) - 170) for _ in range(count)]
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]


def served(stack: contextlib.ExitStack, command: servers.Command) -> Embed:
    url, _ = stack.enter_context(servers.running(command))
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    model = client.models.list().data[0].id

    def embed(inputs: list[str]) -> np.ndarray:
        reply = client.embeddings.create(model=model, input=inputs)
        return np.float32([entry.embedding for entry in reply.data])

    return embed


def in_process(model: str) -> Embed:
    llm = jaxllm.LLM(model)
    return lambda inputs: np.float32([own.outputs.embedding for own in llm.embed(inputs)])


def llama_cpp(stack: contextlib.ExitStack, program: Path, files: list[Path]) -> Settings:
    for file in files:
        for slots, batch, flash in [(1, 512, "off"), (1, 512, "on"), (4, 512, "on")]:
            flags = f"-t {CORES} -np {slots} -c {512 * slots} -ub {batch} -b {batch} --cache-ram 0"
            command = str(program), "--embeddings", *flags.split(), "-m", str(file), "-fa", flash
            yield f"{file.name}, {slots} slots, -fa {flash}", served(stack, command)


def onnx_runtime(model: SentenceTransformer, file: Path, folder: str) -> Settings:
    """Texts are sorted by length. The cores share each batch, or else each takes its own."""
    fused = Path(folder, "fused.onnx")
    optimizer.optimize_model(str(file), "bert", opt_level=0).save_model_to_file(str(fused))

    def embed(session: onnxruntime.InferenceSession, threads: int, size: int, inputs: list[str]):
        def run(indices: np.ndarray) -> np.ndarray:
            batch = model.tokenizer.pad(
                [{"input_ids": ids[i]} for i in indices], return_tensors="np"
            )
            batch["token_type_ids"] = 0 * batch["input_ids"]
            hidden = session.run(None, {x.name: batch[x.name] for x in session.get_inputs()})[0]
            return (hidden * batch["attention_mask"][..., None].astype(np.float32)).sum(axis=1)

        ids = model.tokenizer(inputs)["input_ids"]
        order = np.argsort([-len(row) for row in ids])
        with ThreadPoolExecutor(CORES // threads) as pool:
            sums = np.concatenate([*pool.map(run, np.split(order, range(size, len(ids), size)))])
        return sums[order.argsort()]

    for name, graph in (("as exported", file), ("fused", fused)):
        for threads in (CORES, 1):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = onnxruntime.InferenceSession(graph, options)
            for size in (1, 8):
                setting = f"{name}, batches of {size}, {threads} threads each"
                yield setting, functools.partial(embed, session, threads, size)


def seconds(embed: Embed, inputs: list[str], reference: np.ndarray) -> float:
    time.sleep(1)  # the last one's threads may still be spinning
    start = time.perf_counter()
    vectors = embed(inputs)
    taken = time.perf_counter() - start
    cosines = (vectors * reference).sum(axis=1) / np.linalg.norm(vectors, axis=1)
    assert cosines.min() > 0.999, "the vectors are wrong"
    return taken


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(
    *,
    llama_server: Path,
    gguf: list[Path],
    onnx: Path,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    count: int = 256,
    rounds: int = 7,
) -> None:
    """The model must take the mean and normalize it."""
    library = SentenceTransformer(model)
    with contextlib.ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        batched = [(n, functools.partial(library.encode, batch_size=n)) for n in (1, 4, 16, 32)]
        peers = {
            "sentence-transformers": ((f"batches of {size}", embed) for size, embed in batched),
            "ONNX Runtime": onnx_runtime(library, onnx, folder),
            "llama.cpp": llama_cpp(stack, llama_server, gguf),
        }
        entrants = {
            "LLM.embed": ("", in_process(model)),
            "jaxllm serve": ("", served(stack, servers.jaxllm_server(model))),
        }
        trial = texts(count // 2, 0)
        reference = library.encode(trial)
        for name, settings in peers.items():
            timed = {own: min(seconds(own[1], trial, reference) for _ in "12") for own in settings}
            print(*(f"{t:.2f} s  {own[0]}" for own, t in timed.items()), sep="\n", file=sys.stderr)
            entrants[name] = min(timed, key=timed.__getitem__)
        inputs = texts(count, 1)
        reference, tokens = library.encode(inputs), library.tokenizer(inputs)["input_ids"]
        times = [
            [seconds(embed, inputs, reference) for _, embed in entrants.values()]
            for _ in range(rounds)
        ]
    print("| | Tokens a second | Speed-up of LLM.embed | Of jaxllm serve | Setting |")
    print("|---" * 5 + "|")
    for index, (name, (setting, _)) in enumerate(entrants.items()):
        rate = sum(map(len, tokens)) / statistics.median(row[index] for row in times)
        ratios = [summary([row[index] / row[ours] for row in times]) for ours in (0, 1)]
        print(f"| {name} | {rate:,.0f} | {' | '.join(ratios)} | {setting} |")


if __name__ == "__main__":
    cyclopts.run(compare)
