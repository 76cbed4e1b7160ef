"""The sampler as one kernel, with a program for each row.

In plain JAX it needs conditionals, and at each of them a GPU waits for the host. A token's gap is
how far its logit lies below the row's best. Top-k and top-p both keep the tokens up to some gap,
which bisection finds; the draw then inverts the cumulative weights.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.triton import language

Array = jax.Array
T = TypeVar("T")
PIECE, WARPS = 8192, 16  # logits that a program reads at once, and its size
HIGHEST = float(jnp.finfo(jnp.float32).max)


def sample(
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    uniform: Array,
    allowed: Array | None = None,
    *,
    interpret: bool = False,
) -> tuple[Array, Array]:
    rows, vocab = logits.shape
    piece = min(PIECE, pl.next_power_of_2(vocab))

    def sample_row(
        logits_ref: Any, settings: Any, allowed_ref: Any, tokens_ref: Any, logprobs_ref: Any
    ) -> None:
        index = pl.program_id(0)
        whole = _Row(logits_ref, None, index, piece)
        total = whole.sum(lambda gaps: jnp.exp(-gaps))

        def choose(row: _Row) -> Array:
            draws = (settings[0][index] > 0) & (total == total) & (row.top > -jnp.inf)
            token: Array = lax.cond(
                draws, lambda: row.draw(*(ref[index] for ref in settings)), lambda: row.best
            )
            return token

        if allowed_ref is None:
            token = choose(whole)
        else:  # a row that allows everything pays for one look at its mask
            count = allowed_ref.shape[1]
            words = jnp.arange(max(pl.next_power_of_2(count), 2), dtype=jnp.int32)
            closed = language.load(allowed_ref, (index, words), words < count, -1) != -1
            narrow = min(piece, PIECE // 2)  # the mask's words need registers too
            token = lax.cond(
                closed.astype(jnp.int32).max() > 0,
                lambda: choose(_Row(logits_ref, allowed_ref, index, narrow)),
                lambda: choose(whole),
            )
        tokens_ref[index] = token
        logprobs_ref[index] = logits_ref[index, token] - whole.top - jnp.log(total)

    tokens, logprobs = language.launch(
        sample_row,
        (rows,),
        (logits, (temperature, top_k, top_p, uniform), allowed),
        results=[jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.float32)],
        warps=max(piece * WARPS // PIECE, 1),
        interpret=interpret,
    )
    return tokens, logprobs


class _Row:
    """Passes over a row, piece by piece. Lanes keep their own results until a pass ends."""

    def __init__(self, ref: Any, allowed_ref: Any, index: Array, piece: int) -> None:
        self._ref, self._allowed_ref, self._index = ref, allowed_ref, index
        self._lanes = jnp.arange(piece, dtype=jnp.int32)
        self._vocab, self._pieces = ref.shape[1], pl.cdiv(ref.shape[1], piece)
        self._zeros = jnp.zeros(piece, jnp.float32)

        def keep_best(piece: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            logits, (tops, homes) = self._logits(piece), state
            return jnp.where(logits > tops, logits, tops), jnp.where(logits > tops, piece, homes)

        tops, homes = self._fold(keep_best, (self._zeros - jnp.inf, self._lanes * 0))
        self.top = tops.max()
        self.best = jnp.where(tops == self.top, homes * piece + self._lanes, self._vocab - 1).min()

    def draw(self, temperature: Array, top_k: Array, top_p: Array, uniform: Array) -> Array:
        def weigh(gaps: Array) -> Array:
            return jnp.exp(-gaps / temperature)

        def nucleus(limit: Array) -> Array:
            mass = self.sum(lambda gaps: jnp.where(gaps <= limit, weigh(gaps), 0))
            return self.least_gap(weigh, top_p * mass, jnp.zeros_like(limit), limit)

        low = (top_k == 0).astype(jnp.float32) * HIGHEST  # which leaves nothing to search
        limit = self.least_gap(jnp.ones_like, top_k.astype(jnp.float32), low, HIGHEST)
        limit = lax.cond(top_p < 1, nucleus, lambda limit: limit, limit)
        return self.invert(lambda gaps: jnp.where(gaps <= limit, weigh(gaps), 0), uniform)

    def sum(self, weigh: Callable[[Array], Array]) -> Array:
        return self._fold(lambda piece, sums: sums + weigh(self._gaps(piece)), self._zeros).sum()

    def least_gap(
        self, weigh: Callable[[Array], Array], target: Array, low: Array, high: Array | float
    ) -> Array:
        """Finds the least gap, from `low` to `high`, within which the tokens weigh `target`.

        Floats that are not negative are ordered like their bits. Each bound moves on to the
        nearest gap that a token has, which saves about half of the 31 passes.
        """

        def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = (lax.bitcast_convert_type(bound, jnp.int32) for bound in bounds)
            middle = lax.bitcast_convert_type(low + ((high - low) >> 1), jnp.float32)

            def add(piece: Array, state: Any) -> Any:
                gaps, (sums, below, above) = self._gaps(piece), state
                within = gaps <= middle
                return (
                    sums + jnp.where(within, weigh(gaps), 0),
                    jnp.where(within, jnp.maximum(below, gaps), below),
                    jnp.where(within, above, jnp.minimum(above, gaps)),
                )

            sums, below, above = self._fold(add, (self._zeros,) * 2 + (self._zeros + bounds[1],))
            enough = sums.sum() >= target
            below, above = below.max(), above.min()
            return jnp.where(enough, bounds[0], above), jnp.where(enough, below, bounds[1])

        return lax.while_loop(lambda b: b[0] < b[1], halve, (low, jnp.maximum(low, high)))[1]

    def invert(self, weigh: Callable[[Array], Array], uniform: Array) -> Array:
        """Finds the token at which the cumulative weight passes this share of the whole."""
        pieces = jnp.arange(max(pl.next_power_of_2(self._pieces), 2), dtype=jnp.int32)
        masses = self._fold(
            lambda piece, masses: jnp.where(
                pieces == piece, weigh(self._gaps(piece)).sum(), masses
            ),
            jnp.zeros(len(pieces), jnp.float32),
        )
        mark = uniform * masses.sum()
        piece = _passing(masses, mark, pieces)
        mark -= jnp.where(pieces < piece, masses, 0).sum()
        return piece * len(self._lanes) + _passing(weigh(self._gaps(piece)), mark, self._lanes)

    def _fold(self, add: Callable[[Array, T], T], start: T) -> T:
        result: T = lax.fori_loop(0, self._pieces, add, start)
        return result

    def _logits(self, piece: Array) -> Array:
        tokens = piece * len(self._lanes) + self._lanes
        wanted = tokens < self._vocab
        if self._allowed_ref is not None:
            words = language.load(self._allowed_ref, (self._index, tokens >> 5), wanted, 0)
            wanted = ((words >> (tokens & 31)) & 1) > 0
        return language.load(self._ref, (self._index, tokens), wanted, -jnp.inf)

    def _gaps(self, piece: Array) -> Array:
        return jnp.abs(self.top - self._logits(piece))  # never -0, whose bits are negative


def _passing(weights: Array, mark: Array, places: Array) -> Array:
    """Finds where the cumulative weight passes the mark, or else the last weight above zero."""
    last = jnp.where(weights > 0, places, 0).max()
    return jnp.where((jnp.cumsum(weights) > mark) & (weights > 0), places, last).min()
