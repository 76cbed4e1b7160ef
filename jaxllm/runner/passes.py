"""Cuts a step into forward passes, for a backend whose programs cannot loop.

Such a program has room for some tokens and some attention tasks (`metal_plugin/tasks.py`), and pays
for all of that room. Decodes get tiles of one query, and longer chunks get wide ones.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from jaxllm.layers.config import Config
from jaxllm.metal_plugin.tasks import NARROW, SPANS, WIDE, Tiling, span_blocks, tasks_per_tile
from jaxllm.scheduler.step import Chunk

# More tasks than this take a further pass, which bounds the memory of a pass.
MOST_TASKS = {NARROW: 1024, WIDE: 128}
FEWEST_KEYS = 1024  # below this, attention is too cheap to be worth another program
FULL_TOKENS = 512  # long prompts spend their time in such rooms, which so get finer sizes
CHEAP_PADDING = 64  # tokens, which cost less than reading the weights once more


class Room(NamedTuple):
    tokens: int
    tiling: Tiling


class Pass(NamedTuple):
    room: Room
    chunks: list[Chunk]  # the step's, or consecutive parts of them
    owners: list[int]  # for each, the index of its chunk in the step


class Passes:
    def __init__(
        self, config: Config, block_size: int, context: int, seqs: int, budget: int, pool: int
    ) -> None:
        """`pool` is in tokens. Only sequences that share blocks can see more than that together."""
        windows = [kind.scoring.window for kind in config.kinds]
        self._window = max(filter(None, windows)) if all(windows) else None
        self._config, self._block_size, self._seqs = config, block_size, seqs
        self._rooms: dict[int, list[Room]] = {NARROW: [], WIDE: []}
        for rows in _ladder(1, seqs, doubles_from=16):
            self._add(NARROW, rows, context, rows + self._tasks(NARROW, pool, windowed=False))
        for tokens in _ladder(WIDE, min(budget, pool)):
            self._add(WIDE, tokens, context, MOST_TASKS[WIDE])

    @property
    def rooms(self) -> list[Room]:
        return self._rooms[NARROW] + self._rooms[WIDE]

    def split(self, chunks: list[Chunk]) -> Iterator[Pass]:
        """Their tokens, end to end, are the step's."""
        pending = deque(enumerate(chunks))
        while pending:
            yield self._fill(pending)

    def attention_bytes(self) -> int:
        """A bound on one layer's temporaries, for a device that fuses nothing."""
        c = self._config

        def size(queries: int, tasks: int) -> int:
            keys = span_blocks(queries, self._block_size) * self._block_size
            gathered = 6 * keys * c.kv_heads * c.head_size
            return (
                4 * tasks * (gathered + 4 * queries * c.num_attention_heads * (keys + c.head_size))
            )

        return max(size(*room.tiling) for room in self.rooms)

    def _add(self, queries: int, tokens: int, context: int, useful: int) -> None:
        tiles, longest = -(-tokens // queries), self._tasks(queries, context)
        most = max(min(tiles * longest, useful, MOST_TASKS[queries]), longest)
        if queries == WIDE:  # short prompts take a task each, and an encoder's cannot be cut
            whole = (
                tiles * self._tasks(WIDE, min(tokens, context)) * (self._config.marker is not None)
            )
            most = max(most, 2 * tiles, whole)
        fewest = max(2 * tiles, FEWEST_KEYS // SPANS[queries])
        sizes = _ladder(fewest, most, fewest if tokens >= FULL_TOKENS else most)
        self._rooms[queries] += [Room(tokens, Tiling(queries, tasks)) for tasks in sizes]

    def _fill(self, pending: deque[tuple[int, Chunk]]) -> Pass:
        """Takes what fits in one pass. Decodes that follow a longer chunk share its wide tiles."""
        queries = WIDE if _is_wide(pending[0][1]) else NARROW
        rooms = self._rooms[queries]
        most_tokens, most_tasks = self._worthwhile(rooms, pending), rooms[-1].tiling.tasks
        chunks, owners, tokens, tasks = [], [], 0, 0
        while pending and (queries == WIDE or not _is_wide(pending[0][1])):
            index, chunk = pending[0]
            count, cost = self._fit(chunk, queries, most_tokens - tokens, most_tasks - tasks)
            if not count:
                break
            pending.popleft()
            if count < len(chunk.tokens):
                head, tail = chunk.tokens[:count], chunk.tokens[count:]
                rest = Chunk(chunk.sequence, tail, chunk.start + count, chunk.blocks, chunk.samples)
                pending.appendleft((index, rest))
                chunk = Chunk(chunk.sequence, head, chunk.start, chunk.blocks, False)
            chunks.append(chunk)
            owners.append(index)
            tokens, tasks = tokens + count, tasks + cost
            if pending and pending[0][0] == index:
                break
        room = next(r for r in rooms if r.tokens >= tokens and r.tiling.tasks >= tasks)
        return Pass(room, chunks, owners)

    def _worthwhile(self, rooms: list[Room], pending: deque[tuple[int, Chunk]]) -> int:
        """How many tokens to take. Two passes beat one that is mostly padding."""
        sizes = [room.tokens for room in rooms]
        if rooms[0].tiling.queries == NARROW or self._config.marker is not None:
            return sizes[-1]
        count = sum(len(chunk.tokens) for _, chunk in pending)
        return max(size for size in sizes if size - count <= max(CHEAP_PADDING, size // 4))

    def _fit(self, chunk: Chunk, queries: int, tokens: int, tasks: int) -> tuple[int, int]:
        """How many of its leading tokens fit in this much room, and the tasks that they take."""
        length = len(chunk.tokens)
        if _encodes(chunk):  # all of its tokens see each other
            cost = -(-length // queries) * self._tasks(queries, length)
            return (length, cost) if length <= tokens and cost <= tasks else (0, 0)
        count = cost = 0
        while count < min(length, tokens):
            end = min(count + queries, length, tokens)
            more = self._tasks(queries, chunk.start + end)
            if cost + more > tasks:
                break
            count, cost = end, cost + more
        return count, cost

    def _tasks(self, queries: int, context: int, windowed: bool = True) -> int:
        window = self._window if windowed else None
        return tasks_per_tile(queries, self._block_size, context, window)


def _encodes(chunk: Chunk) -> bool:
    return not chunk.start and bool(chunk.sequence.num_encoded)


def _is_wide(chunk: Chunk) -> bool:
    return len(chunk.tokens) > 1 or _encodes(chunk)


def _ladder(least: int, most: int, doubles_from: int = 2**31) -> list[int]:
    """Sizes up to `most`, each four times the last. One that is close below `most` is left out."""
    sizes = []
    while least * 3 <= most * 2:
        sizes.append(least)
        least *= 2 if least >= doubles_from else 4
    return [*sizes, most]
