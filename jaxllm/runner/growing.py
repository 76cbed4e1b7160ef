"""The runner for a device that copies an array to update it.

There every step pays for the whole pool, so the device has only as much of it as the scheduler has
reached (`BlockPool.extent`). Each new size needs its own programs.
"""

import logging
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np

from jaxllm.models.decoder import Decoder, Params
from jaxllm.runner.compile_cache import persistent_compile_cache
from jaxllm.runner.programs import Sizes, fit
from jaxllm.runner.runner import Runner
from jaxllm.scheduler.step import Step

log = logging.getLogger(__name__)


class GrowingRunner(Runner):
    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params, first_blocks: int
    ) -> None:
        self._extent, self._compiled_extents = first_blocks, [first_blocks]
        super().__init__(model, params, sizes, adapters)

    def held_sizes(self) -> Sizes:
        """No sequence is longer than the pool, so the tables shrink with it."""
        blocks, sizes = self._extent, self.sizes
        context = min(sizes.max_model_len, blocks * sizes.block_size)
        return replace(sizes, num_blocks=blocks, max_model_len=context)

    def move_blocks(self, step: Step) -> None:
        """Only a pool that is larger than any before is compiled for."""
        if step.extent > self._compiled_extents[-1]:
            log.info("The cache grows to %s tokens", f"{step.extent * self.sizes.block_size:,}")
            self._compiled_extents.append(step.extent)
        self._extent, held = (
            fit(self._compiled_extents, step.extent),
            self.state.cache.num_blocks - 1,
        )
        if self._extent != held:
            if self._extent < held:  # no row is in use, and their old blocks would be out of range
                self.state = self.state._replace(tables=cast(jax.Array, np.zeros((0, 0), np.int32)))
            with persistent_compile_cache(), self.on_device():
                self.compile()
                self.state = jax.tree.map(_resized, self.state, self.programs.state)
        super().move_blocks(step)


def _resized(array: jax.Array, like: Any) -> jax.Array:
    """By way of the host, whose memory is the same, and which needs no program for it."""
    if array.shape == like.shape:
        return array
    common = tuple(slice(min(sizes)) for sizes in zip(array.shape, like.shape, strict=True))
    resized = np.zeros(like.shape, like.dtype)
    resized[common] = np.asarray(array)[common]
    placed: jax.Array = jax.device_put(resized)
    return placed
