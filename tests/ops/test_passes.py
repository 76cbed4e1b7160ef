"""Cutting steps into passes, for programs of fixed room."""

import numpy as np
import pytest

from jaxllm.metal_plugin.plugins import STAND_IN
from jaxllm.metal_plugin.tasks import span_blocks
from jaxllm.models.families import build_model
from jaxllm.ops.metal.backend import MetalBackend
from jaxllm.runner.inputs import cut_chunks
from jaxllm.runner.programs import step_planner
from jaxllm.scheduler.step import Chunk
from tests import families
from tests.helpers import sizes_of


def passes_for(name, block_size=16, context=8192, seqs=256, budget=512, pool=2**20):
    model = build_model(families.CONFIGS[name], MetalBackend(plugin=STAND_IN))
    specs, blocks = model.cache_layout(block_size, "float32"), -(-pool // block_size)
    return step_planner(model, sizes_of(specs, blocks, context, seqs, budget)), model.config


def split(planner, chunks):
    """Each pass's room, its parts of the chunks, and the indices of those chunks."""
    passes = planner.split(chunks, sum(len(one.tokens) for one in chunks))
    for (room, _), (first, parts) in zip(passes, cut_chunks(chunks, passes), strict=True):
        yield room, parts, range(first, first + len(parts))


def chunk(start, count):
    return Chunk(None, list(range(start, start + count)), start, [], True)


def tasks_needed(part, queries, block_size, window, has_encoder):
    """By listing the blocks that each tile sees."""
    total, encodes = 0, has_encoder and not part.start
    for first in range(0, len(part.tokens), queries):
        tile = part.tokens if encodes else part.tokens[first : first + queries]
        low = max(tile[0] + 1 - window, 0) if window else 0
        blocks = {key // block_size for key in range(low, tile[-1] + 1)}
        total += -(-len(blocks) // span_blocks(queries, block_size))
    return total


@pytest.mark.parametrize("name", ["llama", "mistral", "t5"])
def test_every_token_is_in_one_pass_that_has_room_for_it(name):
    rng = np.random.default_rng(0)
    for _ in range(60):
        size, context = int(rng.choice([8, 16, 24, 128])), int(rng.choice([40, 700, 40_000]))
        budget = int(rng.choice([1, 7, 100, 512, 2048]))
        passes, config = passes_for(name, size, context, min(budget, 64), budget, context)
        chunks, left = [], min(budget, context)
        while left and len(chunks) < 64:
            count = int(rng.choice([1, 1, 1, rng.integers(1, left + 1)]))
            start = int(rng.choice([0, rng.integers(context - count + 1)]))
            chunks.append(chunk(start, count))
            left -= count

        found = [[] for _ in chunks]
        for (tokens, (queries, tasks)), parts, owners in split(passes, chunks):
            assert (tokens, (queries, tasks)) in passes.buckets
            assert sum(len(part.tokens) for part in parts) <= tokens
            window = config.kinds[0].attention.window
            needed = (tasks_needed(part, queries, size, window, name == "t5") for part in parts)
            assert sum(needed) <= tasks
            assert not any(found[owners[-1] + 1 :])
            for part, owner in zip(parts, owners, strict=True):
                assert part.start == part.tokens[0]
                if name == "t5" and not part.start:
                    assert queries > 1
                    assert part.tokens == chunks[owner].tokens
                found[owner] += part.tokens
        assert found == [whole.tokens for whole in chunks]


def test_room_follows_the_blocks_in_use_and_not_the_longest_sequence():
    passes, _ = passes_for("llama")
    ((room, _, _),) = split(passes, [chunk(8000, 1), *[chunk(50, 1)] * 31])
    assert room == (32, (1, 256))  # 157 tasks are needed, and 32 times the longest is 4,032


def test_decodes_get_a_pass_of_their_own_and_a_prompt_little_padding():
    passes, _ = passes_for("llama")
    rooms = [room for room, _, _ in split(passes, [*[chunk(90, 1)] * 3, chunk(0, 140)])]
    assert [(room.tokens, room.tiling.queries) for room in rooms] == [(4, 1), (128, 32), (32, 32)]
