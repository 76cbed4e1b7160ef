"""How much of the arithmetic of the `xla` and `metal` backends is padding.

The scheduler runs each workload with no model behind it. Each step counts with the size of the
programs that the backend would give it: their rows, and their tiles of queries and keys.
"""

import functools
from collections.abc import Iterator

from limits import Shape
from results import Row
from servers import WORKLOADS

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.specs import FullAttention
from jaxllm.checkpoint.opening import Checkpoint, with_backend
from jaxllm.cli.bench.workload import Workload
from jaxllm.metal_plugin.tasks import SPANS
from jaxllm.ops.planning import fit
from jaxllm.ops.xla.attention import DECODE_GROUP, PREFILL_TILE, SPAN
from jaxllm.runner.programs import Programs, Sizes
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.sampler import Sampler
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import PLACEHOLDER, Sequence
from jaxllm.scheduler.step import Step

BLOCKS, BLOCK_SIZE, SEQS, BUDGET = 8192, 16, 256, 512


def padding(name: str, model: str, rounds: int) -> Iterator[Row]:
    shape = Shape.of(model)
    for backend in ("xla", "metal"):
        programs, shares = _programs(model, backend), {}
        for title, workload in WORKLOADS.items():
            steps = list(_steps(workload))
            useful = sum(shape.operations(*_useful(step)) for step in steps)
            done = sum(shape.operations(*_padded(programs, step)) for step in steps)
            shares[title] = 100 * (1 - useful / done)
        print(backend, *(f"{title} {share:.1f}%" for title, share in shares.items()))
        worst = max(shares, key=shares.__getitem__)
        yield Row(name, f"padding on `{backend}`, at its worst ({worst})", "%", [shares[worst]])


def _programs(name: str, backend: str) -> Programs:
    model = with_backend(Checkpoint.open(name, "auto", None, None).model, backend, False)
    specs, context = model.cache_layout(BLOCK_SIZE, model.dtype), model.config.context_length
    return Programs(model, model.param_shapes(), Sizes(specs, (BLOCKS,), context, SEQS, BUDGET))


def _steps(workload: Workload) -> Iterator[Step]:
    """Requests arrive faster than a CPU reads their prompts, so each comes as soon as it may."""
    layout = CacheLayout.of([FullAttention(1, 1)], BLOCK_SIZE, None, shared=True)
    scheduler = Scheduler(CacheManager(layout, [BlockPool(BLOCKS)]), SEQS, BUDGET)
    prompts = workload.prompts()
    length = workload.input_len + workload.output_len
    while prompts or scheduler.running or scheduler.waiting:
        while (
            prompts and len(scheduler.running) + len(scheduler.waiting) < workload.max_concurrency
        ):
            scheduler.add(Sequence(prompts.pop(), Sampler(), length))
        step = scheduler.schedule()
        yield step
        scheduler.finish(step)
        for sequence in (chunk.sequence for chunk in step.chunks if chunk.samples):
            if sequence.tokens[-1] == PLACEHOLDER:
                sequence.tokens[-1] = 0
            else:
                scheduler.remove(sequence)


def _useful(step: Step) -> tuple[int, int, int]:
    """Tokens, predictions, and pairs of a query and a key."""
    pairs = sum(sum(range(c.start + 1, c.start + len(c.tokens) + 1)) for c in step.chunks)
    return step.num_tokens, sum(chunk.samples for chunk in step.chunks), pairs


def _padded(programs: Programs, step: Step) -> tuple[int, int, int]:
    predictions = _useful(step)[1]
    rows = predictions and fit(programs.row_buckets, predictions)
    planner = programs.planner
    shapes = [planner.buckets[bucket] for bucket, _ in planner.split(step.chunks, step.num_tokens)]
    tokens = sum(shape.tokens for shape in shapes)
    if tilings := [shape.tiling for shape in shapes if shape.tiling]:
        return tokens, rows, sum(queries * SPANS[queries] * tasks for queries, tasks in tilings)
    group, tile, pairs = min(DECODE_GROUP, tokens), min(PREFILL_TILE, tokens), 0
    spans = functools.partial(_round_up, unit=SPAN)
    decodes = [chunk.start + 1 for chunk in step.chunks if len(chunk.tokens) == 1]
    for first in range(0, len(decodes), group):
        pairs += group * spans(max(decodes[first : first + group]))
    for chunk in (chunk for chunk in step.chunks if len(chunk.tokens) > 1):
        end = chunk.start + len(chunk.tokens)
        pairs += sum(tile * spans(min(at + tile, end)) for at in range(chunk.start, end, tile))
    return tokens, rows, pairs


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
