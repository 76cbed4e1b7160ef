"""The gated delta rule and Mamba-2's scan, a token at a time.

A program has 32 columns of one head's state for one sequence, and keeps them in registers. So the
pool is read once and written once, and a token's arithmetic is the same in a prefill and a decode.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.integers import divide, quotient
from jaxllm.pallas_kernels.mosaic.launch import (
    Ref,
    Target,
    launch,
    program,
    wait_for_inputs,
)
from jaxllm.pallas_kernels.mosaic.tiles import COLUMNS, Tile

Array = jax.Array
WIDTH = 32


class Tokens(NamedTuple):
    """The inputs for all tokens, or in the kernel for one token and one head."""

    queries: Any  # [tokens, key_heads, key_dim]
    keys: Any
    values: Any  # [tokens, heads, value_dim]
    decay: Any  # [tokens, heads]
    beta: Any  # in the scan, its step
    writes: Any  # [tokens] as in StateSlots
    skip: Any = None  # [heads], which only the scan has


@functools.partial(jax.jit, static_argnames="target")
def update_states(
    tokens: Tokens, states: Array, query_starts: Array, reads: Array, *, target: Target
) -> tuple[Array, Array]:
    (_, key_heads, key_dim), (_, heads, value_dim) = tokens.keys.shape, tokens.values.shape
    tile = Tile(target, (key_dim + -key_dim % 8, WIDTH), COLUMNS)
    by_key, by_value, slabs = tile.without(1), tile.without(0), pl.cdiv(value_dim, WIDTH)
    one_row = Tile(target, (8, WIDTH), COLUMNS)

    def recurrence(inputs: Any, _: Any, updates: Any, __: Any) -> None:
        (refs, starts_ref, reads_ref), (out_ref, pool_ref) = inputs, updates
        wait_for_inputs(target)
        place, slab = divide(program(), slabs)
        seq, head = divide(place, heads)
        key_head = quotient(head, heads // key_heads)
        start, end = starts_ref[seq], starts_ref[seq + 1]

        def state_at(slot: Array) -> tuple[Array, Array, Array]:
            rows, columns = tile.iota(0), slab * WIDTH + tile.iota(1)
            inside = (rows < key_dim) & (columns < value_dim)
            return (slot * heads + head) * key_dim + rows, columns, inside & (slot > 0)

        def load(token: Array) -> Tokens:
            def vector(own: Tile, ref: Ref, row: Array, first: Any) -> Array:
                columns = first + own.iota()
                return own.load(ref, row, columns, columns < ref.shape[1])

            return Tokens(
                vector(by_key, refs.queries, token * key_heads + key_head, 0),
                vector(by_key, refs.keys, token * key_heads + key_head, 0),
                vector(by_value, refs.values, token * heads + head, slab * WIDTH),
                refs.decay[token, head],
                refs.beta[token, head],
                refs.writes[token],
                None if refs.skip is None else refs.skip[head],
            )

        def add_token(token: Array, carry: tuple[Array, Tokens]) -> tuple[Array, Tokens]:
            state, own = carry
            following = load(jnp.minimum(token + 1, end - 1))  # whose loads then take no time
            if own.skip is None:
                y, state = _delta_step(tile, own, state, key_dim**-0.5)
            else:
                y, state = _scan_step(tile, own, state)
            columns = slab * WIDTH + one_row.iota(1)
            real = (one_row.iota(0) == 0) & (columns < value_dim)
            one_row.store(out_ref, token * heads + head, columns, one_row.repeat(y, 0), real)

            @pl.when(own.writes > 0)
            def _() -> None:
                rows, columns, inside = state_at(own.writes)
                tile.store(pool_ref, rows, columns, state, inside)

            return state, following

        @pl.when(start < end)
        def run_sequence() -> None:
            state = tile.load_own(pool_ref, *state_at(reads_ref[seq]))
            lax.fori_loop(start, end, add_token, (state, load(start)))

    flat = jax.tree.map(lambda x: x.reshape(-1, x.shape[2]) if x.ndim == 3 else x, tokens)
    _, (out, pool) = launch(
        target,
        recurrence,
        (flat, query_starts, reads),
        programs=len(reads) * heads * slabs,
        updates=(jnp.zeros_like(flat.values), states.reshape(-1, value_dim)),
    )
    return out.reshape(tokens.values.shape), pool.reshape(states.shape)


def _scan_step(tile: Tile, token: Tokens, state: Array) -> tuple[Array, Array]:
    q, k = (tile.repeat(x.astype(jnp.float32), 1) for x in (token.queries, token.keys))
    value = token.values.astype(jnp.float32)
    state = state * token.decay + k * tile.repeat(value * token.beta, 0)
    return (q * state).sum(axis=0) + value * token.skip, state


def _delta_step(tile: Tile, token: Tokens, state: Array, scale: float) -> tuple[Array, Array]:
    """The norms are applied last, so that none of the five sums waits for another."""
    q, k = (tile.repeat(x.astype(jnp.float32), 1) for x in (token.queries, token.keys))
    q_scale, k_scale = (lax.rsqrt((x * x).sum(axis=0) + 1e-6) for x in (q, k))
    q_read, k_read = ((x * state).sum(axis=0) * token.decay for x in (q, k))
    update = (token.values.astype(jnp.float32) - k_read * k_scale) * token.beta * k_scale
    y = (q_read + (q * k).sum(axis=0) * update) * (q_scale * scale)
    return y, state * token.decay + k * tile.repeat(update, 0)
