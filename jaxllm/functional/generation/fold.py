"""Makes `jax.vmap` of a batched function one call with more rows.

Left to itself, vmap would give each element a cache of its own, select over all of them whenever
one loop ends before another, and call the kernels one element at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


def fold_vmap(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Gives `function(shared, rows)` that vmap rule.

    Axis 0 of `rows` and of the results must hold independent rows.
    """
    folded = custom_vmap(function)

    @folded.def_vmap
    def rule(size: int, mapped: Any, shared: Any, rows: Any) -> tuple[Any, Any]:
        def element(index: jax.Array) -> Any:
            pick = jax.tree.map(lambda x, m: x[index] if m else x, [shared, rows], list(mapped))
            return folded(*pick)

        def merge(x: jax.Array, is_mapped: bool) -> jax.Array:
            x = x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * x.shape[1], *x.shape[2:])

        if any(jax.tree.leaves(mapped[0])):  # rows of different models cannot share a batch
            results = jax.lax.map(element, jnp.arange(size))
        else:
            results = folded(shared, jax.tree.map(merge, rows, mapped[1]))
            results = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return folded
