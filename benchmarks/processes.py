"""What a whole process costs: the time to its first token, and the processor's time when idle."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil
import servers
from results import Row

from jaxllm.cli.bench import client

OURS = """
import sys, jaxllm
llm = jaxllm.LLM(sys.argv[1])
print("token", llm.generate("The sky is", jaxllm.SamplingParams(max_tokens=1)))
"""
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("The sky is", return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print("token", model.generate(**inputs, max_new_tokens=1))
"""
IDLE_SECONDS = 20


def start_up(peer_python: Path, name: str, model: str, rounds: int) -> Iterator[Row]:
    cold, warm, theirs = [], [], []
    _first_token(peer_python, TRANSFORMERS, model)  # brings the files into memory
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for own in (cold, warm):
                own.append(_first_token(Path(sys.executable), OURS, model, cache))
        theirs.append(_first_token(peer_python, TRANSFORMERS, model))
    yield Row(name, "start to first token", "s", warm, "transformers", theirs)
    yield Row(name, "the same, compiling", "s", cold, "transformers", theirs)


def idle(name: str, model: str, rounds: int) -> Iterator[Row]:
    with servers.running(servers.jaxllm_server(model)) as (url, pid):
        asyncio.run(client.measure(url, replace(servers.WORKLOADS["decode"], num_prompts=1)))
        time.sleep(1)
        percent = psutil.Process(pid).cpu_percent(IDLE_SECONDS)
    yield Row(name, "an idle server", "% of a core", [percent])


def _first_token(python: Path, script: str, model: str, cache: str = "") -> float:
    """The seconds until a process prints its first token. Its exit is not counted."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "JAX_COMPILATION_CACHE_DIR": cache}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command, start = [str(python), "-u", "-c", script, model], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        lines = [(line, time.perf_counter()) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for line, _ in lines))
    return next(now for line, now in lines if line.startswith("token ")) - start
