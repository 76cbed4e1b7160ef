"""Chooses each row's experts, with one program for a row and all its scores in registers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.triton import language
from jaxllm.pallas_kernels.triton.language import arange

Array = jax.Array
LAST = -1e30  # the rank of an expert with a NaN, which can still be chosen when no other is left


def route(logits: Array, bias: Array | None, routing: Any, *, interpret: bool) -> list[Array]:
    """Returns the experts and their shares. `routing` has the fields of `ops.backend.Routing`."""
    (rows, count), groups, chosen = logits.shape, routing.groups, routing.chosen
    size = count // groups

    def route_row(logits_ref: Any, bias_ref: Any, experts_ref: Any, shares_ref: Any) -> None:
        row, group = pl.program_id(0), arange(pl.next_power_of_2(groups))
        member = arange(pl.next_power_of_2(size))[None]
        real = (group[:, None] < groups) & (member < size)
        expert = jnp.where(real, group[:, None] * size + member, count)
        ranks = language.load(logits_ref, (row, expert), real, -jnp.inf)
        if routing.sigmoid:
            ranks = scores = 1 / (1 + jnp.exp(-ranks))
        else:
            scores = jnp.exp(ranks - _overall(jnp.max, ranks))
        if bias_ref is not None:
            ranks += language.load(bias_ref, (expert,), real)
        ranks = jnp.where(real, jnp.where(ranks > LAST, ranks, LAST), -jnp.inf)
        if routing.chosen_groups < groups:
            is_kept = _places_of_groups(ranks, group, member) < routing.chosen_groups
            ranks = jnp.where(is_kept[:, None], ranks, -jnp.inf)

        place = arange(pl.next_power_of_2(chosen))
        experts, shares = jnp.zeros_like(place), jnp.zeros(place.shape, jnp.float32)
        for index in range(chosen):
            best = _overall(jnp.min, jnp.where(ranks == _overall(jnp.max, ranks), expert, count))
            score = _overall(jnp.sum, jnp.where(expert == best, scores, 0))
            experts = jnp.where(place == index, best, experts)
            shares = jnp.where(place == index, score, shares)
            ranks = jnp.where(expert == best, -jnp.inf, ranks)
        if routing.rescale:
            shares /= shares.sum() + routing.epsilon
        elif not routing.sigmoid:
            shares /= _overall(jnp.sum, scores)
        language.store(experts_ref, (row, place), experts, place < chosen)
        language.store(shares_ref, (row, place), shares * routing.scale, place < chosen)

    results = [jax.ShapeDtypeStruct((rows, chosen), dtype) for dtype in (jnp.int32, jnp.float32)]
    return language.launch(
        route_row, (rows,), (logits, bias), results=results, warps=1, interpret=interpret
    )


def _places_of_groups(ranks: Array, group: Array, member: Array) -> Array:
    """For each group, how many others come before it, by the sum of their two best ranks."""
    top = ranks.max(axis=1)
    first = jnp.where(ranks == top[:, None], member, member.shape[1]).min(axis=1)
    merits = top + jnp.where(member == first[:, None], -jnp.inf, ranks).max(axis=1)
    own, others = merits[:, None], merits[None]
    is_before = (others > own) | ((others == own) & (group[None] < group[:, None]))
    return jnp.where(is_before, 1, 0).sum(axis=1)


def _overall(reduce: Callable[..., Array], x: Array) -> Array:
    return reduce(reduce(x, axis=1), axis=0)
