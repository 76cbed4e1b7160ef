"""Measures speculative decoding, sampling, long contexts and the pool's size, with no HTTP."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from limits import Machine, Shape
from results import RATE, Row

from jaxllm import LLM, SamplingParams
from jaxllm.cli.bench.workload import Workload

GREEDY = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.9, repetition_penalty=1.1)

PARAGRAPH = (
    "The ferry leaves the northern pier at seven every morning, and it takes about fourty minutes "
    "to reach the island. Passengers who bring a bicycle should arive early, because the lower "
    "deck has room for only twelve of them. In winter the crossing is sometimes cancelled when the "
    "wind is strong, and the company then posts a notice at the ticket office. The island has one "
    "shop, a small musuem and a path that follows the cliffs to the old lighthouse. Most visitors "
    "walk there and back before lunch, and return on the boat that leaves at three."
)
CODE = """\
def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = sum(item.price * item.quantity for item in order.items)
        totals[order.customer] = totals.get(order.customer, 0) + amount
    best = max(totals, key=totals.get)
    print(f"{len(totals)} customers; the best is {best}")
    return sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
"""
# Each is a request and the start of its reply, without which a small model may only describe it.
EDITS = [
    (f"Correct the spelling in this text. Change nothing else.\n\n{PARAGRAPH}", "The ferry"),
    (f"Rename summarize to rank in this code.\n\n```python\n{CODE}```", "```python\ndef rank("),
]
CHATS = [
    ("Why is the sky blue?", ""),
    ("Suggest a plan for a rainy weekend with two children.", ""),
    ("Write a short story about a lighthouse keeper.", ""),
]


def speculation(name: str, model: str, rounds: int, draft: str | None = None) -> Iterator[Row]:
    """The time includes the prompts, and no round finds them in the prefix cache."""
    options, config = {"enable_prefix_caching": False}, draft and {"model": draft}
    engines = [
        _engine(model, None, speculative_config=config, **options),
        _engine(model, **options),
    ]
    params = SamplingParams(temperature=0, max_tokens=112)
    for task, turns in (("editing a text", EDITS), ("ordinary chat", CHATS)):
        rates: list[list[float]] = [[], []]
        for _ in range(rounds):
            seconds, tokens = [0.0, 0.0], 0
            for request, reply in turns:
                chat = [{"role": "user", "content": request}]
                chat += [{"role": "assistant", "content": reply}] if reply else []
                outputs = []
                for index, llm in enumerate(engines):
                    start = time.perf_counter()
                    outputs += llm.chat(chat, params, continue_final_message=bool(reply))[0].outputs
                    seconds[index] += time.perf_counter() - start
                assert outputs[0] == outputs[1], "speculative decoding changed a reply"
                tokens += len(outputs[0].token_ids)
            for own, taken in zip(rates, seconds, strict=True):
                own.append(tokens / taken)
        method = "a draft model" if draft else "speculative decoding"
        yield Row(name, f"{method}, {task}", RATE, rates[0], "without", rates[1])


def sampling(name: str, model: str, rounds: int) -> Iterator[Row]:
    llm = _engine(model)
    for count in (1, 32):
        prompts = [f"Story number {index}. Once upon a time" for index in range(count)]
        turns = [partial(_rate, llm, prompts, params) for params in (SAMPLED, GREEDY)]
        sampled, greedy = _alternate(turns, rounds, 24 if count == 1 else 8)
        yield Row(name, f"sampling, {count} at once", RATE, sampled, "greedy", greedy)


def long_context(name: str, model: str, rounds: int) -> Iterator[Row]:
    llm, one = _engine(model), replace(GREEDY, max_tokens=1)
    first, second = [], []
    for seed in range(rounds):
        prompt = _random(4000, seed)
        first.append(_seconds(llm, prompt, one))
        reply = llm.generate(prompt, GREEDY)[0].outputs[0].token_ids
        second.append(_seconds(llm, prompt + reply + _random(32, -1), one))
    yield Row(name, "second turn of 4,000 tokens", "s", second, "the first", first)

    prompt += _random(4000, rounds)
    llm.generate(prompt, one)
    rates, limits, steps = [], [], GREEDY.max_tokens - 1
    for _ in range(3 * rounds):
        read = Shape.of(model).bytes_read(1, len(prompt) + steps // 2)
        limits.append(Machine.measure().bytes_per_s / read)
        rates.append(steps / (_seconds(llm, prompt, GREEDY) - _seconds(llm, prompt, one)))
    yield Row(name, "decode after 8,000 tokens", RATE, rates, limits=limits)


def pool(name: str, model: str, rounds: int) -> Iterator[Row]:
    for backend, tokens in (("cpu", 64), ("xla", 24), ("metal", 24)):
        sizes = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 1}
        engines = [_engine(model, backend=backend, num_blocks=n, **sizes) for n in (5000, 500)]
        params = replace(GREEDY, max_tokens=tokens)
        large, small = _alternate([partial(_rate, e, ["A"], params) for e in engines], rounds, 3)
        yield Row(name, f"decode on `{backend}`, 5,000 blocks", RATE, large, "500 blocks", small)


def _engine(model: str, speculative_tokens: int | None = 0, **options: Any) -> LLM:
    llm = LLM(model, speculative_tokens=speculative_tokens, **options)
    gc.collect()
    return llm


def _alternate(turns: list[Callable[[], float]], rounds: int, repeats: int) -> list[list[float]]:
    """Runs the callables in turn, and returns each one's rate in each round of `repeats` calls."""
    rates = np.array([[[turn() for turn in turns] for _ in range(repeats)] for _ in range(rounds)])
    return (1 / (1 / rates).mean(axis=1)).T.tolist()


def _seconds(llm: LLM, prompts: Any, params: SamplingParams) -> float:
    start = time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start


def _rate(llm: LLM, prompts: list[str], params: SamplingParams) -> float:
    return len(prompts) * params.max_tokens / _seconds(llm, prompts, params)


def _random(length: int, seed: int) -> list[int]:
    return Workload(input_len=length, num_prompts=1, seed=seed + 1000).prompts()[0]
