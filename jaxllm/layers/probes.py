"""Probes: read and replace values inside the layers, by TransformerLens's names for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

Array = jax.Array
Patch = Callable[[Array], Array]  # it is a pytree too
# Only attention over whole sequences has these, since the paged kernels never hold them.
SCORES, PATTERN = "attn.hook_attn_scores", "attn.hook_pattern"


@jax.tree_util.register_pytree_node_class
class Probes:
    """What a forward pass should read and patch. It collects what it has read in `seen`."""

    def __init__(
        self,
        shape: tuple[int, ...] | None,
        reads: frozenset[str] | None,
        patches: Mapping[str, Sequence[Patch]],
    ) -> None:
        """`shape` is that of the caller's ids. Without it, a patch gets one token at a time.

        `reads` is None to read everything.
        """
        self._shape, self._reads, self._patches = shape, reads, patches
        self.seen: dict[str, Array] = {}

    def wants(self, name: str) -> bool:
        return self._reads is None or name in self._reads or name in self._patches

    def by_token(self, name: str, x: Array) -> Array:
        """Returns x [tokens, ...], after any patches."""
        if self._shape is None:
            return jax.vmap(lambda one: self._visit(name, one, (1, 1, *one.shape)))(x)
        return self._visit(name, x, (*self._shape, *x.shape[1:]))

    def by_row(self, name: str, x: Array) -> Array:
        """The same for x [rows, ...]."""
        assert self._shape
        return self._visit(name, x, (*self._shape[:-1], *x.shape[1:]))

    def of_layer(self, layer: str) -> "Probes | None":
        """One layer's part, under names without its number, so that layers can share a trace."""
        start = _prefix(layer)

        def own(names: Any) -> list[str]:
            return [name.removeprefix(start) for name in names if name.startswith(start)]

        reads = None if self._reads is None else frozenset(own(self._reads))
        patches = {name: self._patches[start + name] for name in own(self._patches)}
        return Probes(self._shape, reads, patches) if reads is None or reads or patches else None

    def collect(self, layer: str, seen: Mapping[str, Array]) -> None:
        """Takes what was seen in a layer."""
        self.seen |= {_prefix(layer) + name: value for name, value in seen.items()}

    def _visit(self, name: str, x: Array, shape: tuple[int, ...]) -> Array:
        if not self.wants(name):
            return x
        value = x.astype(jnp.float32).reshape(shape)
        for patch in self._patches.get(name, ()):
            value = patch(value)
        if self._reads is None or name in self._reads:
            self.seen[name] = value
        return value.reshape(x.shape).astype(x.dtype)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._patches,), (self._shape, self._reads)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        return cls(*static, *children)


def _prefix(layer: str) -> str:
    """How the names begin in the layer that the parameters call, for example, layers_3."""
    return layer.replace("layers_", "blocks.") + "."
