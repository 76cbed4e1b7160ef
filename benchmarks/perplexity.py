"""The perplexity of GGUF files in jaxllm and in llama.cpp, and the memory that their weights take.

    python benchmarks/perplexity.py --llama-perplexity PATH --text prose.txt FILE.gguf ...

The text is cut and scored as in quality.py. The memory is that of the arrays which a server holds.
"""

import re
import subprocess
from pathlib import Path

import cyclopts
import jax
import numpy as np
from quality import LENGTH, SCORED, our_logprobs

import jaxllm
from jaxllm import host
from jaxllm.models.weight_specs import describe_weight_specs, num_bytes


def compare(*files: Path, llama_perplexity: Path, text: Path, pieces: int = 2) -> None:
    print("| File | Its types | llama.cpp | jaxllm | Difference | Memory over the file's size |")
    print("|---" * 6 + "|")
    for file in files:
        model, params, tokenizer = jaxllm.load(file)
        ids = tokenizer.encode(text.read_text(), add_special_tokens=False)
        tokens = np.int32(ids[: pieces * LENGTH]).reshape(pieces, LENGTH)
        types, params = describe_weight_specs(params), jaxllm.prepare(model, params)
        pairs = zip(our_logprobs(model, params, tokens), tokens[:, 1:][:, SCORED], strict=True)
        ours = np.exp(-np.mean([rows[range(len(rows)), following] for rows, following in pairs]))
        theirs = their_perplexity(llama_perplexity, file, text, pieces)
        memory = num_bytes(params) / file.stat().st_size
        cells = f"{theirs:,.2f} | {ours:,.2f} | {ours / theirs - 1:+.1%} | {memory:.2f}"
        print(f"| {file.stem} | {types} | {cells} |", flush=True)
        jax.clear_caches()


def their_perplexity(program: Path, file: Path, text: Path, pieces: int) -> float:
    flags = f"-t {host.available_cores()} -c {LENGTH} --chunks {pieces} --no-warmup".split()
    command = [str(program), *flags, "-m", str(file), "-f", str(text)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return float(re.findall(rf"\[{pieces}\]([\d.]+)", done.stdout + done.stderr)[-1])


if __name__ == "__main__":
    cyclopts.run(compare)
