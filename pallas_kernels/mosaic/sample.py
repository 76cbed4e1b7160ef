"""The sampler as one kernel, with a program for each row.

In plain JAX it needs conditionals, and at each of them a GPU waits for the host. A token's gap is
how far its logit lies below the row's best. Top-k and top-p both keep the tokens up to some gap,
which bisection finds; the draw then inverts the cumulative weights.

In a pass over the row, each warp has a span of the tokens, and the warps then share their results.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.integers import quotient
from jaxllm.pallas_kernels.mosaic.launch import (
    Ref,
    Target,
    launch,
    plgpu,
    program,
    wait_for_inputs,
    warpgroup,
)
from jaxllm.pallas_kernels.mosaic.tiles import WARP_ROWS, Tile

Array = jax.Array
Weigh = Callable[[Array], Array]  # from gaps to weights
PIECE = 512  # logits that a warp reads at once
HIGHEST = float(jnp.finfo(jnp.float32).max)


class Reduction(NamedTuple):
    along: Callable[..., Array]
    pair: Callable[[Array, Array], Array]
    start: float


SUM = Reduction(jnp.sum, jnp.add, 0)
MAX = Reduction(jnp.max, jnp.maximum, -jnp.inf)
MIN = Reduction(jnp.min, jnp.minimum, jnp.inf)


class Piece(NamedTuple):
    tokens: Array
    logits: Array  # minus infinity outside the warp's span
    kept: Array  # and also where the mask rules a token out


@functools.partial(jax.jit, static_argnames="target")
def sample(
    logits: Array,
    settings: tuple[Array, Array, Array, Array],  # temperature, top-k, top-p and a uniform number
    live: Array,
    allowed: Array | None,
    *,
    target: Target,
) -> tuple[Array, Array]:
    rows, vocab = logits.shape
    groups = min(pl.cdiv(vocab, 4 * PIECE), 2 if target.interpret else 8)
    tile = Tile(target, (4, PIECE * (16 if target.interpret else 1)), WARP_ROWS)

    def sample_row(inputs: Any, outputs: Any, _: Any, scratch: Any) -> None:
        logits_ref, setting_refs, live_ref, allowed_ref, is_masked_ref = inputs
        wait_for_inputs(target)

        def choose() -> tuple[Array, Array]:
            is_masked = None if allowed is None else is_masked_ref[program()] > 0
            row = _Row(tile, logits_ref, allowed_ref, is_masked, *scratch)
            return row.choose(*(ref[program()] for ref in setting_refs))

        results = lax.cond(program() < live_ref[0], choose, lambda: (jnp.int32(0), jnp.float32(0)))

        @pl.when(warpgroup() == 0)
        def report() -> None:
            for ref, result in zip(outputs, results, strict=True):
                ref[program()] = result

    is_masked = None if allowed is None else (allowed != -1).any(axis=1).astype(jnp.int32)
    (tokens, logprobs), _ = launch(
        target,
        sample_row,
        (logits, settings, jnp.asarray(live, jnp.int32).reshape(1), allowed, is_masked),
        [jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.float32)],
        programs=rows,
        scratch=(plgpu.SMEM((3, groups, 4), jnp.float32), plgpu.Barrier(num_arrivals=groups)),
        warpgroups=groups,
        approximate=True,
    )
    return tokens, logprobs


@dataclass(frozen=True)
class _Row:
    tile: Tile
    logits: Ref
    allowed: Ref
    is_masked: Array | None
    shared: Ref  # [results, warpgroups, 4] has each warp's results of the latest pass
    barrier: Ref

    def choose(self, temperature: Array, *filters: Array) -> tuple[Array, Array]:
        """Returns the token and its logprob."""
        top, kept_top = self._reduce(lambda piece: [piece.logits, piece.kept], [MAX, MAX])

        def total_and_best(piece: Piece) -> list[Array]:
            best = jnp.where(piece.kept == kept_top, piece.tokens.astype(jnp.float32), jnp.inf)
            return [jnp.exp(piece.logits - top), best]

        total, first = self._reduce(total_and_best, [SUM, MIN])
        best = jnp.minimum(first, self._vocab - 1).astype(jnp.int32)
        draws = (temperature > 0) & (total > 0) & (kept_top > -jnp.inf)
        token = lax.cond(draws, lambda: self._draw(kept_top, temperature, *filters), lambda: best)
        return token, self.logits[program(), token] - top - jnp.log(total)

    def _draw(
        self, top: Array, temperature: Array, top_k: Array, top_p: Array, uniform: Array
    ) -> Array:
        rate = -jnp.clip(1 / temperature, 1e-37, HIGHEST)

        def within(limit: Array) -> Weigh:
            return lambda gaps: jnp.where(gaps <= limit, jnp.exp(gaps * rate), 0)

        def nucleus(limit: Array) -> Array:
            (mass,) = self._reduce(lambda piece: [within(limit)(_gaps(piece, top))], [SUM])
            return self._least_gap(top, within(limit), top_p * mass, jnp.float32(0), limit)

        low = jnp.where(top_k == 0, HIGHEST, 0)  # which leaves nothing to search
        count = top_k.astype(jnp.float32)
        limit = self._least_gap(top, jnp.ones_like, count, low, jnp.float32(HIGHEST))
        limit = lax.cond(top_p < 1, nucleus, lambda limit: limit, limit)
        return self._invert(top, within(limit), uniform)

    def _least_gap(self, top: Array, weigh: Weigh, target: Array, low: Array, high: Array) -> Array:
        """Finds the least gap, from `low` to `high`, within which the tokens weigh `target`.

        Floats that are not negative are ordered like their bits. Each bound moves on to the
        nearest gap that a token has, which saves about half of the 31 passes.
        """

        def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = (lax.bitcast_convert_type(bound, jnp.int32) for bound in bounds)
            middle = lax.bitcast_convert_type(low + ((high - low) >> 1), jnp.float32)

            def measure(piece: Piece) -> list[Array]:
                gaps = _gaps(piece, top)
                choices = (weigh(gaps), 0.0), (gaps, 0.0), (bounds[1], gaps)
                return [jnp.where(gaps <= middle, within, beyond) for within, beyond in choices]

            weight, below, above = self._reduce(measure, [SUM, MAX, MIN])
            enough, above = weight >= target, jnp.minimum(above, bounds[1])
            return jnp.where(enough, bounds[0], above), jnp.where(enough, below, bounds[1])

        return lax.while_loop(lambda b: b[0] < b[1], halve, (low, high))[1]

    def _invert(self, top: Array, weigh: Weigh, uniform: Array) -> Array:
        """Finds the token at which the cumulative weight passes this share of the whole.

        Each pass finds the warp whose span has that token, and the next shares out that span.
        """
        warps, whole = self._warps, pl.next_power_of_2(max(self._vocab, 2))
        fan = 1 << warps.bit_length() - 1

        def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            start, length, mark = state
            span = jnp.maximum(quotient(length, fan), 1)
            self._pass(lambda piece: [weigh(_gaps(piece, top))], [SUM], start, start + length, span)
            mark = jnp.where(length == whole, mark * self._combine([SUM])[0], mark)

            def visit(warp: Array, found: tuple[Array, ...]) -> tuple[Array, ...]:
                chosen, before, running = found
                weight = self._shared(0, warp)
                takes = (weight > 0) & (running <= mark)  # the last of these has the token
                found = jnp.where(takes, warp, chosen), jnp.where(takes, running, before)
                return *found, running + weight

            zero = jnp.float32(0)
            chosen, before, _ = lax.fori_loop(0, warps, visit, (jnp.int32(0), zero, zero))
            return start + chosen * span, span, mark - before

        start = jnp.int32(0), jnp.int32(whole), uniform
        token: Array = lax.while_loop(lambda state: state[1] > 1, narrow, start)[0]
        return token

    def _reduce(
        self, measure: Callable[[Piece], list[Array]], reductions: Sequence[Reduction]
    ) -> list[Array]:
        """Reduces each of the arrays that `measure` gives over the whole row."""
        span = 4 * pl.cdiv(self._vocab, 4 * self._warps)
        self._pass(measure, reductions, 0, self._vocab, span)
        return self._combine(reductions)

    def _pass(
        self,
        measure: Callable[[Piece], list[Array]],
        reductions: Sequence[Reduction],
        start: Any,
        end: Any,
        span: Any,
    ) -> None:
        """Leaves each warp's results in `shared`."""
        tile, length = self.tile, self.tile.shape[1]
        first = start + (warpgroup() * 4 + tile.iota(0)) * span
        last = jnp.minimum(first + span, jnp.minimum(end, self._vocab))

        def add_piece(index: Array, results: list[Array]) -> list[Array]:
            tokens = (first & -4) + index * length + tile.iota(1)
            wanted = (tokens >= first) & (tokens < last)
            if isinstance(span, int) and self._vocab % 4 == 0:  # then one test does for four
                wanted = tokens & -4 < last
            arrays = measure(self._piece(tokens, wanted))
            triples = zip(reductions, results, arrays, strict=True)
            return [how.pair(old, how.along(tile.cast(new), axis=1)) for how, old, new in triples]

        starts = [tile.without(1).full(how.start) for how in reductions]
        results = lax.fori_loop(0, quotient(span + length - 1, length), add_piece, starts)
        self._meet()  # so that the last pass's results have been read
        for index, result in enumerate(results):
            self.shared[index, warpgroup()] = result
        self._meet()

    def _piece(self, tokens: Array, wanted: Array) -> Piece:
        places = jnp.where(tokens < self._vocab, tokens, self.tile.iota(1) & 3)
        places = places if self._vocab >= 4 else jnp.minimum(places, self._vocab - 1)
        logits = jnp.where(wanted, self.tile.load(self.logits, program(), places), -jnp.inf)
        if self.is_masked is None:
            return Piece(tokens, logits, logits)

        def apply_mask() -> Array:
            words = self.tile.load(self.allowed, program(), places >> 5, step=1)
            return jnp.where(words >> (tokens & 31) & 1 > 0, logits, -jnp.inf)

        return Piece(tokens, logits, lax.cond(self.is_masked, apply_mask, lambda: logits))

    def _combine(self, reductions: Sequence[Reduction]) -> list[Array]:
        def add_warp(warp: Array, results: list[Array]) -> list[Array]:
            pairs = enumerate(zip(reductions, results, strict=True))
            return [how.pair(result, self._shared(index, warp)) for index, (how, result) in pairs]

        starts = [jnp.float32(how.start) for how in reductions]
        combined: list[Array] = lax.fori_loop(0, self._warps, add_warp, starts)
        return combined

    def _shared(self, index: int, warp: Array) -> Array:
        return jnp.asarray(self.shared[index, warp >> 2, warp & 3])

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.barrier)
        plgpu.barrier_wait(self.barrier)

    @property
    def _vocab(self) -> int:
        return int(self.logits.shape[1])

    @property
    def _warps(self) -> int:
        return int(4 * self.shared.shape[1])


def _gaps(piece: Piece, top: Array) -> Array:
    return jnp.abs(top - piece.kept)  # never -0, whose bits are negative
