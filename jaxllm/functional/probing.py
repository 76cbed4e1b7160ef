"""Checks the arguments `probes` and `patch`, and turns them into the Probes that layers read."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.errors import ArgumentError
from jaxllm.functional import checks, hooks
from jaxllm.functional.sequences import layout, whole
from jaxllm.layers.probes import PATTERN, SCORES, Probes
from jaxllm.models import interceptors
from jaxllm.models.decoder import Decoder

Names = str | Sequence[str]  # in which * stands for anything
Patches = Mapping[str, Callable[[jax.Array, str], jax.Array]]  # (value, its name) -> a new value
Sites = Mapping[str, jax.ShapeDtypeStruct]


def plan(
    model: Decoder, shape: tuple[int, ...] | None, probes: Names | None, patch: Patches | None
) -> Probes | None:
    """`shape` is that of the ids, or None for `generate`, which patches one token at a time."""
    if probes is None and patch is None:
        return None
    if not isinstance(patch, Mapping | None):
        raise ArgumentError(f"patch is a {type(patch).__name__}; expected functions by name")
    if model.mesh is not None:
        raise ArgumentError("probes and patch need a model on one device, and this one has a mesh")
    sites = _sites(model, shape or (1, 1))
    if shape is None:
        sites = {name: sites[name] for name in sites if not name.endswith((SCORES, PATTERN))}
    wanted = [probes] if isinstance(probes, str) or not isinstance(probes, Iterable) else probes
    wanted = [] if probes is None else wanted
    reads = frozenset(name for own in wanted for name in _matching("probes", own, sites))
    patches: dict[str, list[hooks.Hook]] = {}
    for pattern, function in (patch or {}).items():
        for name in _matching("patch", pattern, sites):
            patches.setdefault(name, []).append(_trace(name, function, sites[name]))
    return Probes(shape, reads, patches)


def _trace(name: str, function: Any, example: jax.ShapeDtypeStruct) -> hooks.Hook:
    call = (lambda value: function(value, name)) if callable(function) else function
    return hooks.trace(f"patch[{name!r}]", call, (), example)


def _matching(argument: str, pattern: Any, sites: Sites) -> list[str]:
    if isinstance(pattern, str) and (found := fnmatch.filter(sites, pattern)):
        return found
    parts = [name.split(".", 2) for name in sites]
    endings = ", ".join(sorted({ending for _, _, ending in parts}))
    raise ArgumentError(
        f"{argument} has {pattern!r}, which matches no name. Here a name is blocks.N. with N up to "
        f"{max(int(layer) for _, layer, _ in parts)}, and then one of {endings}"
    )


@functools.lru_cache(64)
@interceptors.only()
def _sites(model: Decoder, shape: tuple[int, ...]) -> Sites:
    """The shape of every value that has a name."""
    plain = model.clone(backend=model.backend.differentiable())

    def read_all(params: Any) -> Any:
        ids, probes = jnp.zeros(shape, jnp.int32).reshape(-1, shape[-1]), Probes(shape, None, {})
        rows = layout.in_rows(plain, checks.Prompts(ids, ids[:, 0], ids[:, 0] == 0))
        whole.hidden_states(plain, {"params": params}, rows, None, False, probes=probes)
        return probes.seen

    sites: Sites = jax.eval_shape(read_all, model.param_shapes())
    return sites
