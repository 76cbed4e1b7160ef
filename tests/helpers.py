import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.batch import Batch
from jaxllm.ops.backend import Stack
from jaxllm.runner.programs import Sizes
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.step import Chunk
from tests.fixtures import cases

JAXLLM = str(Path(sys.executable).with_name("jaxllm"))
ON_CARD = bool(os.environ.get("JAXLLM_TEST_CARD"))  # set by make check-card
ON_MOSAIC = bool(os.environ.get("JAXLLM_TEST_MOSAIC"))  # set by make check-gpu, to interpret it
ON_METAL = bool(os.environ.get("JAXLLM_TEST_METAL"))  # set by make check-metal
INTERPRETED = pytest.param("pallas-interpret", marks=pytest.mark.interpreted)


def load(name, backend="cpu", dtype="float32"):
    model, params, _ = jaxllm.load(name, dtype=dtype, backend=backend)
    return model, jaxllm.prepare(model, params)


def chunk(tokens, start, blocks):
    return Chunk(None, list(tokens), start, [list(blocks)], False)


def padded(rows, fill=0):
    lengths = np.array(list(map(len, rows)), np.int32)
    return np.int32([row + [fill] * (lengths.max() - len(row)) for row in rows]), lengths


def all_logits(model, params, tokens, dtype="float32", step=128):
    """The logits at every position, computed `step` tokens at a time through the paged cache."""
    blocks = list(range(-(-len(tokens) // 16), 0, -1))
    cache = model.new_cache(blocks[0] + 1, dtype=dtype)

    @jax.jit
    def forward(params, batch, cache):
        hidden, cache = model.apply({"params": params}, batch, cache)
        return model.apply({"params": params}, hidden, batch.num_tokens, method="logits"), cache

    parts = []
    for start in range(0, len(tokens), step):
        chunks = [chunk(tokens[start : start + step], start, blocks)]
        batch = Batch.from_chunks(
            chunks, block_size=16, tokens=step, seqs=2, max_blocks=len(blocks)
        )
        batch = dataclasses.replace(batch, planned_lens=np.int32([len(tokens), 0]))
        logits, cache = forward(params, batch, cache)
        parts.append(logits)
    return np.concatenate(parts)[: len(tokens)]


def sizes_of(layout, blocks, context, seqs, budget, swap=0):
    counts, swapped = layout.pool_sizes(blocks, seqs), layout.pool_sizes(swap, swap)
    return Sizes(layout, counts, context, seqs, budget, num_swap_blocks=swapped)


def reschedule(
    llm,
    blocks=None,
    seqs=None,
    budget=None,
    caching=True,
    swap=0,
    run_ahead=True,
    speculation=None,
    patches=None,
):
    """Gives an engine a new scheduler within its compiled sizes, which is quicker than a start."""
    engine, sizes = llm._engine, llm._engine.runner.sizes
    assert not engine._outputs
    while engine.busy:
        engine.launch()
        engine.collect()
    engine.run_ahead = run_ahead
    layout, budget = sizes.layout, budget or sizes.max_num_batched_tokens
    counts = layout.pool_sizes(blocks, 4) if blocks else sizes.num_blocks
    cache = CacheManager(
        layout,
        [BlockPool(min(pair)) for pair in zip(counts, sizes.num_blocks, strict=True)],
        swap_blocks=layout.pool_sizes(swap, swap),
        prefix_caching=caching,
        small_chunk=min(budget, 256),
        checkpoint_interval=sizes.pools.checkpoint_interval,
    )
    speculation = speculation or dataclasses.replace(
        sizes.speculation, num_drafted=0, num_accepted=0
    )
    seqs, patches = seqs or sizes.max_num_seqs, patches or engine.scheduler.max_num_patches
    engine.scheduler = Scheduler(cache, seqs, budget, speculation, patches)
    return engine.scheduler


def assert_empty(scheduler):
    assert not scheduler.running
    assert not scheduler.waiting
    assert scheduler.cache.usage == scheduler.cache.swap_usage == 0


def assert_beams(results, recorded, searches):
    for result, (tokens, scores), search in zip(results, recorded, searches, strict=True):
        assert [output.token_ids for output in result.outputs] == tokens, search
        own = [
            o.cumulative_logprob / len(o.token_ids) ** search.length_penalty for o in result.outputs
        ]
        np.testing.assert_allclose(own, scores, rtol=2e-4, atol=2e-4)


def beam_searches(prompts, **shared):
    """Each prompt with each search of cases.BEAMS, as two lists."""
    shared |= {"use_beam_search": True, "max_tokens": cases.BEAM_TOKENS}
    searches = [jaxllm.SamplingParams(**search, **shared) for search in cases.BEAMS]
    return [prompt for prompt in prompts for _ in searches], searches * len(prompts)


@contextlib.contextmanager
def serving(*arguments):
    """Runs `jaxllm serve` on a free port. Yields the process, its URL and its start-up log."""
    command = [JAXLLM, "serve", *map(str, arguments), "--port", "0"]
    command.append("--disable-uvicorn-access-log")  # nothing reads the pipe, which would fill up
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r"Serving .* at (http\S+)", log)):
                line = process.stderr.readline()
                assert line, f"the server did not start:\n{log}"
                log += line
            yield process, ready[1], log
        finally:
            process.terminate()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def mix(backend, x, logits, weights, routing, live):
    """Routes each row, and runs its experts."""
    choices = backend.route(logits, None, routing, live)
    return backend.experts(x, choices, list(map(Stack, weights)), "silu", live)
