"""Mean KL divergence from float32 of each --quantization, beside llama.cpp's Q8_0 and Q4_0.

    python benchmarks/quality.py --llama-perplexity PATH --text prose.txt --gguf Q8_0.gguf ...

The text is cut into pieces of 512 tokens, and the second half of each is scored, as llama.cpp does.
Its saved logprobs go through the same formula as ours.
"""

import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cyclopts
import jax
import numpy as np
from gguf import GGUFReader
from numpy.typing import NDArray

import jaxllm
from jaxllm import host
from jaxllm.scheduler.step import Chunk

LENGTH, BLOCK = 512, 16
SCORED = slice(LENGTH // 2, LENGTH - 1)
# llama.cpp saves no logprob that is 16 below the best, so the far tail is left out for everyone.
TAIL = 14

Logprobs = Iterable[NDArray[np.float32]]  # [scored, vocab] for each piece


def compare(
    *,
    llama_perplexity: Path,
    text: Path,
    gguf: list[Path],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    pieces: int = 12,
) -> None:
    exact = jaxllm.load(model, dtype="float32")
    ids = exact[2].encode(text.read_text(), add_special_tokens=False)
    tokens = np.int32(ids[: pieces * LENGTH]).reshape(pieces, LENGTH)
    reference = list(our_logprobs(*exact[:2], tokens))
    del exact
    print(f"{sum(map(len, reference)):,} tokens are scored\n")
    print("| Weights | Engine | MB | Mean KL | Same best token |\n" + "|---" * 5 + "|")

    def report(weights: str, engine: str, size: int, logprobs: Logprobs) -> None:
        kl, same = np.concatenate(list(map(divergence, reference, logprobs)), axis=1)
        error = kl.std() / len(kl) ** 0.5
        row = f"{size / 1e6:,.1f} | {kl.mean():.5f} ± {error:.5f} | {same.mean():.1%}"
        print(f"| {weights} | {engine} | {row} |", flush=True)

    def report_ours(weights: str, name: str | Path, **options: Any) -> None:
        loaded, params, _ = jaxllm.load(name, **options)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
        report(weights, "jaxllm", size, our_logprobs(loaded, params, tokens))

    for quantization in ("fp8", "int8", "int4"):
        report_ours(quantization, model, quantization=quantization)
    for file in gguf:
        theirs = their_logprobs(llama_perplexity, file, text, tokens)
        report(file.name, "llama.cpp", tensor_bytes(file), theirs)
        report_ours(file.name, file)


def divergence(reference: NDArray[Any], other: NDArray[Any]) -> NDArray[np.float64]:
    """For each token its KL divergence, and whether the best token is the same."""
    likely = reference > reference.max(axis=1, keepdims=True) - TAIL
    p, q = np.float64(reference[likely]), np.float64(other[likely])
    terms = np.exp(p) * (p - q - 1) + np.exp(q)  # none is negative, and all add up to the KL
    kl = np.bincount(likely.nonzero()[0], terms)
    return np.stack([kl, reference.argmax(axis=1) == other.argmax(axis=1)])


def our_logprobs(model: Any, params: Any, tokens: NDArray[np.int32]) -> Iterator[NDArray[Any]]:
    """Computes logprobs with the backend's kernels and the paged cache, as a server does."""
    blocks, params = list(range(1, 1 + LENGTH // BLOCK)), jaxllm.prepare(model, params)

    @jax.jit
    def forward(params: Any, batch: jaxllm.Batch) -> jax.Array:
        hidden, _ = model.apply({"params": params}, batch, model.new_cache(1 + len(blocks)))
        return jax.nn.log_softmax(model.apply({"params": params}, hidden[SCORED], method="logits"))

    sizes = {"block_size": BLOCK, "tokens": LENGTH, "seqs": 1, "max_blocks": len(blocks)}
    for piece in tokens.tolist():
        batch = jaxllm.Batch.from_chunks([Chunk(None, piece, 0, [blocks], False)], **sizes)
        yield np.asarray(forward(params, batch))


def their_logprobs(
    program: Path, file: Path, text: Path, tokens: NDArray[np.int32]
) -> Iterator[NDArray[Any]]:
    with tempfile.NamedTemporaryFile() as saved:
        flags = f"-t {host.available_cores()} -c {LENGTH} --chunks {len(tokens)}".split()
        files = "-m", str(file), "-f", str(text), "--save-all-logits", saved.name
        subprocess.run([program, *flags, *files], check=True, capture_output=True)
        vocab = int(np.fromfile(saved, np.int32, 5)[3])
        if not np.array_equal(np.fromfile(saved, np.int32, tokens.size), tokens.ravel()):
            raise SystemExit(f"{file} gives other tokens for {text}")
        row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocab + vocab % 2)])
        for _ in tokens:
            rows = np.fromfile(saved, row, SCORED.stop - SCORED.start)
            yield rows["codes"][:, :vocab] * rows["step"][:, None] + rows["least"][:, None]


def tensor_bytes(file: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in GGUFReader(file).tensors)


if __name__ == "__main__":
    cyclopts.run(compare)
