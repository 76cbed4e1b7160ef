"""Past: hands each layer its context and its state, and takes the new state back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import jax

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.specs import CacheSpec, SharedWith
from jaxllm.layers.context import Context, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Past:
    """Layers of several groups may use one array, so each must get what the last one returned."""

    layout: CacheLayout = field(metadata={"static": True})
    contexts: tuple[Context, ...]  # for each cache group
    arrays: tuple[State, ...]

    @classmethod
    def without_cache(cls, specs: Sequence[CacheSpec], context: Context) -> Self:
        """Every state is None, except that an empty tuple asks a layer to pass its keys on."""
        layout = CacheLayout.of(specs, 0, None, shared=False)
        read = {layout.places[s.layer].arrays for s in specs if isinstance(s, SharedWith)}
        arrays = tuple(() if index in read else None for index in range(len(layout.arrays)))
        return cls(layout, (context,) * len(layout.groups), arrays)

    def context(self, layer: int) -> Context:
        return self.contexts[self.layout.places[layer].group]

    def state(self, layer: int) -> State:
        return jax.tree.map(self.arrays.__getitem__, self.layout.places[layer].arrays)

    def with_state(self, layer: int, state: State) -> Self:
        own = self.layout.places[layer].arrays
        if isinstance(own, int):
            return self.with_arrays({own: state})
        return self.with_arrays(dict(zip(own, state, strict=True)))

    def with_arrays(self, new: dict[int, State]) -> Self:
        return replace(self, arrays=tuple(new.get(i, old) for i, old in enumerate(self.arrays)))
