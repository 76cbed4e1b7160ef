"""Moves whole blocks before a step: within the cache, and to and from the swap space."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.cache import PagedKVCache
from jaxllm.engine.programs import COPIED, SWAPPED, Key
from jaxllm.scheduler.step import Move, Step


class BlockMover:
    def __init__(
        self, compiled: Mapping[Key, Any], like: PagedKVCache, num_swap_blocks: int
    ) -> None:
        self._compiled = compiled
        # Their pages cost memory only once they are written.
        self._swap = [np.empty((num_swap_blocks, *x.shape[1:]), x.dtype) for x in like.layers]

    def move(self, cache: PagedKVCache, step: Step) -> PagedKVCache:
        """Consumes `cache`. Swapping out waits for the steps in flight; the rest does not."""
        for count, (blocks, places) in _batches(step.swap_outs, SWAPPED):
            contents = self._compiled["read_blocks", 0](cache, blocks)
            for content in contents:
                content.copy_to_host_async()
            for layer, content in zip(self._swap, contents, strict=True):
                layer[places[:count]] = np.asarray(content)[:count]
        for _, pairs in _batches(step.copies, COPIED, same_array=True):
            cache = self._compiled["copy_blocks", 0](cache, pairs)
        for _, (places, blocks) in _batches(step.swap_ins, SWAPPED):
            contents = tuple(layer[places] for layer in self._swap)
            cache = self._compiled["write_blocks", 0](cache, blocks, contents)
        return cache


def _batches(
    moves: list[Move], size: int, same_array: bool = False
) -> Iterator[tuple[int, NDArray[np.int32]]]:
    """Sources over targets, padded with block 0, and how many are real.

    A batch's moves happen at once, so one that overwrites an earlier one's source starts another.
    """
    while moves:
        sources: list[int] = []
        for source, target in moves[:size]:
            if same_array and target in sources:
                break
            sources.append(source)
        pairs = np.zeros((2, size), np.int32)
        pairs[:, : len(sources)] = np.transpose(moves[: len(sources)])
        yield len(sources), pairs
        moves = moves[len(sources) :]
