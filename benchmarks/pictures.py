"""Times the first token of a question about a picture, with jaxllm and llama.cpp in turn.

    python benchmarks/pictures.py --llama-server PATH --gguf MODEL.gguf --mmproj MMPROJ.gguf

Each request has a picture that neither server has seen. The peer first tries each projector with
flash attention on and off, and keeps the fastest.
"""

import base64
import contextlib
import io
import os
import statistics
import sys
import time
from pathlib import Path

import cyclopts
import openai
import servers
from PIL import Image

PHOTO = Path(__file__).parents[1] / "tests/fixtures/photos/cat.jpg"


def first_token(url: str, size: tuple[int, int], seed: int) -> tuple[float, int]:
    """Returns the seconds, and the prompt's tokens."""
    file = io.BytesIO()
    Image.open(PHOTO).rotate(seed).resize(size).save(file, "JPEG")
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "What?"}]
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    model, messages = client.models.list().data[0].id, [{"role": "user", "content": parts}]
    start = time.perf_counter()
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=1)
    return time.perf_counter() - start, reply.usage.prompt_tokens


def compare(
    *,
    llama_server: Path,
    gguf: Path,
    mmproj: list[Path],
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    size: tuple[int, int] = (2048, 512),
    rounds: int = 3,
) -> None:
    """`size` is the picture's width and height."""
    shared = str(llama_server), "-t", str(len(os.sched_getaffinity(0))), "-np", "1", "-c", "4096"
    trials = {}
    for file in mmproj:
        for flash in ("on", "off"):
            command = *shared, "-m", str(gguf), "--mmproj", str(file), "-fa", flash
            with servers.running(command) as (url, _):
                trials[command] = first_token(url, size, 0)[0]
            print(f"{trials[command]:.1f} s  {servers.label(command)}", file=sys.stderr)
    best = min(trials, key=trials.__getitem__)
    with contextlib.ExitStack() as stack:
        commands = servers.jaxllm_server(model), best
        urls = [stack.enter_context(servers.running(command))[0] for command in commands]
        pairs = [[first_token(url, size, seed) for url in urls] for seed in range(1, rounds + 1)]
    ratios = [theirs[0] / ours[0] for ours, theirs in pairs]
    for command, own in zip(commands, zip(*pairs, strict=True), strict=True):
        median = statistics.median(taken for taken, _ in own)
        print(f"{servers.label(command)}: {median:.1f} s for {own[0][1]} tokens")
    print(f"{statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    cyclopts.run(compare)
