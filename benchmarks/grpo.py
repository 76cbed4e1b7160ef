"""Times a GRPO step on a LoRA adapter beside TRL's, in alternating rounds.

    python benchmarks/grpo.py --peer-python PATH   # a Python that has trl and peft

A step samples completions, rewards them, and makes one Adam update. Both sides get the same
prompts, and every completion runs to its full length, so the work is the same.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxllm

TOPICS = ["the sea", "a long train ride", "an old library", "the first snow of the year"]
CHATS = [[{"role": "user", "content": f"Write a few sentences about {own}."}] for own in TOPICS]
RANK = 16


def our_step(job: dict[str, Any]) -> Callable[[], float]:
    model, params, tokenizer = jaxllm.load(job["model"], dtype=job["dtype"])
    prompts, samples, tokens = tokenizer.batch(job["chats"]), job["samples"], job["tokens"]
    print(f"{len(prompts[1])} prompts of {prompts[1].mean():.0f} tokens, {samples} x {tokens} each")
    adapter, optimizer = jaxllm.new_adapter(model, jax.random.key(0), rank=RANK), optax.adam(1e-5)
    llm, state = (
        jaxllm.LLM(model, params, lora_modules={"policy": adapter}),
        optimizer.init(adapter),
    )
    settings = jaxllm.SamplingParams(n=samples, max_tokens=tokens, ignore_eos=True)

    @jax.jit
    def update(params: Any, adapter: Any, state: Any, ids: Any, old: Any, advantages: Any) -> Any:
        def loss(adapter: Any) -> jax.Array:
            lengths = jnp.full(ids.shape[:2], tokens)
            new = jaxllm.score(
                model, params, ids, lengths, prompts=prompts, adapter=adapter, on_policy=True
            )
            ratio = jnp.exp(new - old)
            return -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()

        updates, state = optimizer.update(jax.grad(loss)(adapter), state)
        return optax.apply_updates(adapter, updates), state

    def step() -> float:
        nonlocal adapter, state
        start = time.perf_counter()
        groups = [result.outputs for result in llm.chat(job["chats"], settings, adapter="policy")]
        ids = np.array([[own.token_ids for own in group] for group in groups])
        old = np.array([[own.token_logprobs for own in group] for group in groups], np.float32)
        rewards = np.array([[len(own.text) for own in group] for group in groups])[..., None]
        spread = rewards.std(axis=1, keepdims=True) + 1e-4
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / spread
        sampled = time.perf_counter()
        adapter, state = update(params, adapter, state, ids, old, advantages)
        llm.update_adapter("policy", adapter)
        end = time.perf_counter()
        print(f"  ours: {sampled - start:.1f} s to sample, {end - sampled:.1f} s to train")
        return end - start

    step()  # it compiles
    return step


def trl_step(python: str, job: dict[str, Any]) -> Callable[[], float]:
    """The peer stays alive, and takes a step whenever it gets a line."""
    command = [python, str(Path(__file__).with_name("trl_grpo.py")), json.dumps(job)]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step() -> float:
        print(file=peer.stdin, flush=True)
        return float(next(line for line in peer.stdout if line.startswith("step ")).split()[1])

    step()  # it warms up
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", help="without it, TRL is left out")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--peer-dtype", default="float32")
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's, in completions")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--context", type=int, default=0, help="more words before each prompt")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    chats = [
        [own | {"content": f"{word} " * options.context + own["content"]}]
        for word, (own,) in zip(("red", "green", "blue", "white"), CHATS, strict=True)
    ]
    job = vars(options) | {"chats": chats, "rank": RANK}
    steps = [our_step(job)]
    if options.peer_python:
        steps.append(trl_step(options.peer_python, job))
    rounds = [[step() for step in steps] for _ in range(options.rounds)]
    for name, seconds in zip(("jaxllm", "TRL"), zip(*rounds, strict=True), strict=False):
        print(f"{name}: {statistics.median(seconds):.1f} s a step")
    if options.peer_python:
        ratios = sorted(theirs / ours for ours, theirs in rounds)
        print(f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
