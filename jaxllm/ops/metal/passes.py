"""Cuts a step into forward passes, since Metal's programs cannot loop.

A program has room for some tokens and some attention tasks (`metal_plugin/tasks.py`), and pays for
all of that room. Decodes get tiles of one query, and longer chunks get wide ones.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from jaxllm.batch import Chunk
from jaxllm.metal_plugin.tasks import NARROW, SPANS, WIDE, Tiling, span_blocks, tasks_per_tile
from jaxllm.ops.planning import Pass, PassShape, StepLimits

# More tasks than this take a further pass, which bounds the memory of a pass.
MOST_TASKS = {NARROW: 1024, WIDE: 128}
FEWEST_KEYS = 1024  # below this, attention is too cheap to be worth another program
FULL_TOKENS = 512  # long prompts spend their time in rooms this large, so these get finer sizes
CHEAP_PADDING = 64  # this many tokens cost less than reading the weights once more


class Room(NamedTuple):
    """The bucket of a forward program."""

    tokens: int
    tiling: Tiling


class _Run(NamedTuple):
    """The tokens of a chunk that no pass has taken yet."""

    start: int
    length: int


class PassPlanner:
    """The StepPlanner of the `metal` backend."""

    def __init__(self, limits: StepLimits) -> None:
        self._limits, self.max_offset = limits, limits.max_tokens
        self._rooms: dict[int, list[Room]] = {NARROW: [], WIDE: []}
        # Only sequences that share blocks can together see more keys than the pool holds.
        pool = limits.num_blocks * limits.block_size
        pool_tasks = tasks_per_tile(NARROW, limits.block_size, pool)
        for rows in _ladder(1, min(limits.max_seqs, limits.num_blocks), doubles_from=16):
            self._add_rooms(NARROW, rows, useful_tasks=rows + pool_tasks)
        for tokens in _ladder(WIDE, min(limits.max_tokens, pool)):
            self._add_rooms(WIDE, tokens, useful_tasks=MOST_TASKS[WIDE])
        self.buckets = {
            room: PassShape(
                room.tokens,
                min(room.tokens, limits.max_seqs),
                room.tiling,
                room.tiling.queries == NARROW,
            )
            for room in self._rooms[NARROW] + self._rooms[WIDE]
        }

    def split(self, chunks: Sequence[Chunk], num_tokens: int) -> list[Pass]:
        runs, passes = deque(_Run(chunk.start, len(chunk.tokens)) for chunk in chunks), []
        while runs:
            passes.append(self._take_pass(runs))
        return passes

    def scratch_bytes(self, expert_bytes: int) -> int:
        """Bounds one layer's temporaries, for a device that fuses nothing.

        With no loop, each tile gets a copy of its expert: about twice a layer's three stacks.
        """
        limits = self._limits

        def attention_bytes(queries: int, tasks: int) -> int:
            keys = span_blocks(queries, limits.block_size) * limits.block_size
            gathered = 6 * keys * limits.kv_heads * limits.head_dim
            return 4 * tasks * (gathered + 4 * queries * limits.heads * (keys + limits.head_dim))

        return max(attention_bytes(*room.tiling) for room in self.buckets) + 6 * expert_bytes

    def _add_rooms(self, queries: int, tokens: int, useful_tasks: int) -> None:
        context = self._limits.max_model_len
        tiles, longest = -(-tokens // queries), self._tasks(queries, context)
        most = max(min(tiles * longest, useful_tasks, MOST_TASKS[queries]), longest)
        if queries == WIDE:
            most = max(most, 2 * tiles)  # short prompts take a task each
            if self._limits.has_encoder:  # its prompts cannot be cut
                most = max(most, tiles * self._tasks(WIDE, min(tokens, context)))
        fewest = max(2 * tiles, FEWEST_KEYS // SPANS[queries])
        sizes = _ladder(fewest, most, fewest if tokens >= FULL_TOKENS else most)
        self._rooms[queries] += [Room(tokens, Tiling(queries, tasks)) for tasks in sizes]

    def _take_pass(self, runs: deque[_Run]) -> Pass:
        """Takes what fits in one pass. Decodes that follow a longer chunk share its wide tiles."""
        queries = WIDE if self._is_wide(runs[0]) else NARROW
        rooms = self._rooms[queries]
        most_tokens, most_tasks = self._worthwhile_tokens(rooms, runs), rooms[-1].tiling.tasks
        tokens = tasks = 0
        while runs and (queries == WIDE or not self._is_wide(runs[0])):
            run = runs[0]
            count, cost = self._fit(run, queries, most_tokens - tokens, most_tasks - tasks)
            tokens, tasks = tokens + count, tasks + cost
            if count < run.length:
                runs[0] = _Run(run.start + count, run.length - count)
                break
            runs.popleft()
        return Pass(
            next(r for r in rooms if r.tokens >= tokens and r.tiling.tasks >= tasks), tokens
        )

    def _worthwhile_tokens(self, rooms: list[Room], runs: deque[_Run]) -> int:
        """How many tokens to take. Two passes beat one that is mostly padding."""
        sizes = [room.tokens for room in rooms]
        if rooms[0].tiling.queries == NARROW or self._limits.has_encoder:
            return sizes[-1]
        count = sum(run.length for run in runs)
        return max(size for size in sizes if size - count <= max(CHEAP_PADDING, size // 4))

    def _fit(self, run: _Run, queries: int, tokens: int, tasks: int) -> tuple[int, int]:
        """How many leading tokens of the run fit in this much room, and the tasks they take."""
        if self._encodes(run):  # all of its tokens see each other
            cost = -(-run.length // queries) * self._tasks(queries, run.length)
            return (run.length, cost) if run.length <= tokens and cost <= tasks else (0, 0)
        count = cost = 0
        while count < min(run.length, tokens):
            end = min(count + queries, run.length, tokens)
            more = self._tasks(queries, run.start + end)
            if cost + more > tasks:
                break
            count, cost = end, cost + more
        return count, cost

    def _tasks(self, queries: int, context: int) -> int:
        return tasks_per_tile(queries, self._limits.block_size, context, self._limits.window)

    def _encodes(self, run: _Run) -> bool:
        return self._limits.has_encoder and not run.start

    def _is_wide(self, run: _Run) -> bool:
        return run.length > 1 or self._encodes(run)


def _ladder(least: int, most: int, doubles_from: int = 2**31) -> list[int]:
    """Sizes up to `most`, each four times the last. One that is close below `most` is left out."""
    sizes = []
    while least * 3 <= most * 2:
        sizes.append(least)
        least *= 2 if least >= doubles_from else 4
    return [*sizes, most]
