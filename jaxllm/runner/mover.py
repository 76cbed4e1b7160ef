"""Moves whole blocks before a step: within the cache, and to and from the swap space."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxllm.cache.paged import PagedKVCache
from jaxllm.distributed.mesh import assemble
from jaxllm.runner.programs import COPIED, SWAPPED, Key
from jaxllm.scheduler.step import Move, Step


class BlockMover:
    def __init__(
        self,
        compiled: Mapping[Key, Any],
        like: PagedKVCache,
        num_swap_blocks: int,
        mesh: Mesh | None,
    ) -> None:
        self._compiled, self._mesh = compiled, mesh
        # Their pages cost memory only once they are written. A process keeps its devices' parts.
        self._swap = [
            {
                shard.device: np.empty((num_swap_blocks, *shard.data.shape[1:]), layer.dtype)
                for shard in layer.addressable_shards
            }
            for layer in like.layers
        ]

    def move(self, cache: PagedKVCache, step: Step) -> PagedKVCache:
        """Consumes `cache`. Swapping out waits for the steps in flight; the rest does not."""
        for count, (blocks, places) in _batches(step.swap_outs, SWAPPED):
            contents = self._compiled["read_blocks", 0](cache, blocks)
            for content in contents.layers:
                content.copy_to_host_async()
            for parts, content in zip(self._swap, contents.layers, strict=True):
                for shard in content.addressable_shards:
                    parts[shard.device][places[:count]] = np.asarray(shard.data)[:count]
        for _, pairs in _batches(step.copies, COPIED, same_array=True):
            cache = self._compiled["copy_blocks", 0](cache, pairs)
        for _, (places, blocks) in _batches(step.swap_ins, SWAPPED):
            own = {
                device: replace(cache, layers=tuple(parts[device][places] for parts in self._swap))
                for device in self._swap[0]
            }
            contents = assemble(self._mesh, own) if self._mesh else own.popitem()[1]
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
