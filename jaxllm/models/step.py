"""Step: what all layers of one forward pass share, including how they attend."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
from jax.typing import DTypeLike

from jaxllm.batch import Batch
from jaxllm.ops.backend import Backend, Scoring

State = Any  # what a layer keeps from one step to the next, such as its cache blocks


class Attend(Protocol):
    """A pytree that does a layer's attention, so that the layers need not know about paging."""

    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, state: State, scoring: Scoring
    ) -> tuple[jax.Array, State]: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttention:
    """Writes the step's keys and values to the layer's blocks, then attends over the blocks."""

    backend: Backend = field(metadata={"static": True})
    dtype: DTypeLike = field(metadata={"static": True})
    batch: Batch

    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, state: State, scoring: Scoring
    ) -> tuple[jax.Array, State]:
        backend, dtype, batch = self.backend, self.dtype, self.batch
        blocks = backend.reshape_and_cache(
            state, dtype, keys, values, batch.slots, batch.num_tokens
        )
        return backend.paged_attention(queries, blocks, dtype, batch, scoring), blocks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    backend: Backend = field(metadata={"static": True})
    live: jax.Array  # [] tokens that are not padding
    cos: jax.Array  # [tokens, head_dim / 2]
    sin: jax.Array
    attend: Attend

    def add(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self.backend.add(x, y, self.live)
