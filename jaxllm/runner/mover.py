"""Moves whole blocks before a step: within a pool (copy-on-write), and to and from swap space."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxllm.cache.paged import PagedKVCache
from jaxllm.distributed.mesh import assemble
from jaxllm.runner.programs import Key, blocks_per_call
from jaxllm.scheduler.step import Move, Moves


class BlockMover:
    """The mover of one pool."""

    def __init__(
        self,
        compiled: Mapping[Key, Any],
        like: PagedKVCache,
        pool: int,
        num_swap_blocks: int,
        mesh: Mesh | None,
    ) -> None:
        self._compiled, self._pool, self._mesh = compiled, pool, mesh
        self._copied, self._swapped = blocks_per_call(like.backend, like.layout, pool)
        arrays, self._structure = jax.tree.flatten(like.pool(pool))
        # Their pages cost memory only once they are written. A process keeps its devices' parts.
        self._swap = [
            {
                shard.device: np.empty((1 + num_swap_blocks, *shard.data.shape[1:]), array.dtype)
                for shard in array.addressable_shards
            }
            for array in arrays
        ]

    def move(self, cache: PagedKVCache, moves: Moves) -> PagedKVCache:
        """Consumes `cache`. Swapping out waits for the pending steps; the rest does not."""
        pool, arrays = self._pool, cache.pool(self._pool)
        for count, (blocks, places) in _batches(moves.swap_outs, self._swapped):
            contents = jax.tree.leaves(self._compiled["read_blocks", pool](arrays, blocks))
            for content in contents:
                content.copy_to_host_async()
            for parts, content in zip(self._swap, contents, strict=True):
                for shard in content.addressable_shards:
                    parts[shard.device][places[:count]] = np.asarray(shard.data)[:count]
        for _, pairs in _batches(moves.copies, self._copied, same_array=True):
            arrays = self._compiled["copy_blocks", pool](arrays, pairs)
        for _, (places, blocks) in _batches(moves.swap_ins, self._swapped):
            own = {
                device: jax.tree.unflatten(self._structure, [x[device][places] for x in self._swap])
                for device in self._swap[0]
            }
            saved = assemble(self._mesh, own) if self._mesh else own.popitem()[1]
            arrays = self._compiled["write_blocks", pool](arrays, blocks, saved)
        return cache.with_pool(arrays)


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
