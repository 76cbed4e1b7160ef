"""Fuses a kernel into the one that reads its result, with no change to the layers.

While a program is traced, an operation can note the inputs that a result came from. The operation
that then gets that very result may call a fused kernel on those inputs, which gives the same bits.
The compiler drops the first call, unless something else reads its result too.
"""

import weakref
from typing import Generic, TypeVar

import jax

Inputs = TypeVar("Inputs")


class Origins(Generic[Inputs]):
    """The inputs of one operation, by its results."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Inputs, jax.Array]] = {}

    def note(self, result: jax.Array, inputs: Inputs, live: jax.Array) -> jax.Array:
        if isinstance(result, jax.core.Tracer):  # any other has been computed already
            self._by_id[id(result)] = inputs, live
            weakref.finalize(result, self._by_id.pop, id(result), None)
        return result

    def of(self, result: jax.Array, live: jax.Array) -> Inputs | None:
        inputs, own_live = self._by_id.get(id(result), (None, None))
        return inputs if own_live is live else None
