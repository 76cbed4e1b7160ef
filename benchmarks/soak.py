"""Sends mixed requests to a server whose pool is too small, and checks that none hurt another.

    python benchmarks/soak.py [MODEL] [--requests 2000] [--distinct 200] [FLAGS FOR THE SERVER]

A tenth of the requests are invalid, and the clients of another tenth leave midway. The others are
drawn from `--distinct` ones, each of which first runs alone on a server with no prefix cache and
room to spare. The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

Json = dict[str, Any]
CLIENTS = 48
SMALL = ["--num-blocks", "48", "--max-num-seqs", "32", "--swap-space", "0.004"]
MOST_GROWTH = 0.02  # of the memory, over the second half of the run
WORDS = re.findall(
    r"\S+", "the a of river stone light seven why blue ship wrote quickly é 🙂 , . ?"
)
SETTINGS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"top_k": 40, "min_p": 0.05, "stop": [".", "\n\n"]},
    {"n": 3},
    {"n": 1, "best_of": 3},
    {"use_beam_search": True, "n": 2, "best_of": 3, "length_penalty": 0.7},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "repeat_last_n": 16},
    {"logit_bias": {"30": 4}, "min_tokens": 4, "stop_token_ids": [30]},
    {"prompt_logprobs": 1},
]
INVALID: list[Json] = [
    {"temperature": -1},
    {"logit_bias": {"99999999": 1}},
    {"n": 4, "best_of": 2},
    {"top_p": "high"},
    {"prompt": [-5], "messages": []},
    {"prompt": "word " * 20_000, "messages": [{"role": "user", "content": "word " * 20_000}]},
]


def make_body(rng: random.Random) -> Json:
    shared = random.Random(rng.randrange(4)).choices(WORDS, k=rng.choice([0, 20, 40]))
    text = " ".join(shared + rng.choices(WORDS, k=rng.randint(1, 12)))
    body = {"max_tokens": rng.randint(4, 28), "seed": rng.getrandbits(32), **rng.choice(SETTINGS)}
    if rng.random() < 0.3:
        body["messages"] = [{"role": "user", "content": text}]
    else:
        body |= {"prompt": text, "echo": rng.random() < 0.1}
    return body | ({"logprobs": 2} if rng.random() < 0.4 else {})


def merge(whole: Any, part: Any) -> Any:
    """Joins a streamed choice's pieces."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return {key: merge(whole.get(key), part.get(key)) for key in whole | part}
    if isinstance(whole, str | list) and part is not None:
        return whole + part
    return whole if part is None else part


async def ask(session: aiohttp.ClientSession, body: Json, stream: bool) -> tuple[int, Any]:
    """The status and the choices. An error in mid-stream counts as status 500."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    async with session.post(path, json=body | {"stream": stream}) as response:
        data = await response.read()
    if response.status != 200:
        return response.status, None
    choices: dict[int, Json] = {}
    events = [event.removeprefix(b"data: ") for event in data.split(b"\n\n")[:-2]]
    for reply in map(json.loads, events if stream else [data]):
        if "error" in reply:
            return 500, None
        for choice in reply["choices"]:
            choice["message"] = choice.pop("delta", choice.get("message"))
            choice.setdefault(
                "prompt_logprobs", reply.get("prompt_logprobs") if not choice["index"] else None
            )
            choices[choice["index"]] = merge(choices.get(choice["index"], {}), choice)
    return 200, [choices[index] for index in sorted(choices)]


async def metrics(session: aiohttp.ClientSession) -> dict[str, float]:
    async with session.get("/metrics") as response:
        lines = re.findall(
            r'^jaxllm:(\w+)\{(?:finished_reason="(\w+)")?.* (\S+)$', await response.text(), re.M
        )
    return {reason or name: float(value) for name, reason, value in lines}


@contextlib.contextmanager
def server(*arguments: str, under: tuple[str, ...] = ()) -> Iterator[tuple[str, psutil.Process]]:
    """Starts a server. `under` is a wrapper command, which must end by exec-ing the server."""
    program = Path(sys.executable).with_name("jaxllm")
    command = [*under, program, "serve", *arguments, "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (
                ready := re.search(r"at (http\S+)/v1\n", text := Path(log.name).read_text())
            ):
                if process.poll() is not None:
                    sys.exit(text)
                time.sleep(0.2)
            yield ready[1], psutil.Process(process.pid)
        finally:
            process.terminate()


async def alone(url: str, bodies: list[Json]) -> list[Any]:
    async with aiohttp.ClientSession(url) as session:
        answers = [await ask(session, body, stream=False) for body in bodies]
    assert all(status == 200 for status, _ in answers), "a valid request was refused"
    return [choices for _, choices in answers]


async def soak(
    url: str, process: psutil.Process, bodies: list[Json], expected: list[Any], count: int
) -> dict[str, bool]:
    """Returns each check, in words, with whether it passed."""
    rng, tally, memory, numbers = random.Random(1), Counter[str](), [], iter(range(count))

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            index, stream = rng.randrange(len(bodies)), rng.random() < 0.5
            body, status = bodies[index], 0
            if number % 10 == 3:
                status, _ = await ask(session, body | rng.choice(INVALID), stream)
                tally["refused" if status == 400 else "wrong"] += 1
            elif number % 10 == 7:
                endless = body | {"max_tokens": 400, "min_tokens": 400, "stop": None}
                task = asyncio.create_task(ask(session, endless, stream))
                # It leaves after some others have ended: while queued, in prefill or in decode.
                patience = len(memory) + rng.randint(1, CLIENTS + 10)
                while len(memory) < min(patience, count - CLIENTS) and not task.done():
                    await asyncio.sleep(0.02)
                await asyncio.sleep(0.02)
                tally["dropped" if task.cancel() else "ended early"] += 1
                with contextlib.suppress(asyncio.CancelledError):
                    status, _ = await task
            else:
                status, choices = await ask(session, body, stream)
                tally["equal" if choices == expected[index] else "wrong"] += 1
            tally["5xx"] += status >= 500
            memory.append(process.memory_info().rss)

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(sock_read=600)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        await asyncio.sleep(3)
        m = await metrics(session)
    _, second, third, last = (np.median(part) / 1e6 for part in np.array_split(memory, 4))
    held = [
        "kv_cache_usage_perc",
        "cpu_cache_usage_perc",
        "num_requests_running",
        "num_requests_waiting",
    ]
    preempted, swapped = m["num_preemptions_total"], m["num_swap_outs_total"]
    return {
        f"{tally['equal']} equal their solo results, {tally['refused']} invalid ones got 400, "
        f"and {tally['wrong']} answers were wrong": not tally["wrong"],
        f"{tally['dropped']} clients left, and {m['abort']:.0f} requests were aborted": m["abort"]
        > 0,
        f"{tally['5xx']} answers were 5xx": not tally["5xx"],
        f"{preempted:.0f} preemptions, {swapped:.0f} of them swapped": preempted > swapped > 0,
        f"at the end, {m[held[0]]:.0%} of the pool is held": not any(m[name] for name in held),
        f"memory in the last three quarters: {second:.0f}, {third:.0f} and {last:.0f} MB": (
            last < second * (1 + MOST_GROWTH)
        ),
    }


def report(checks: dict[str, bool]) -> bool:
    for words, passed in checks.items():
        print("ok    " if passed else "FAILED", words)
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--distinct", type=int, default=200)
    options, flags = parser.parse_known_args()
    rng = random.Random(0)
    bodies = [make_body(rng) for _ in range(options.distinct)]
    with server(options.model, "--no-enable-prefix-caching") as (url, _):
        expected = asyncio.run(alone(url, bodies))
    with server(options.model, *SMALL, *flags) as (url, process):
        checks = asyncio.run(soak(url, process, bodies, expected, options.requests))
    sys.exit(not report(checks))


if __name__ == "__main__":
    main()
