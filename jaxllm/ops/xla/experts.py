"""A mixture of experts in plain JAX: rows are sorted into tiles, each of which has one expert."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm import arrays
from jaxllm.ops.backend import Choices, Weight
from jaxllm.ops.xla.attention import matmul
from jaxllm.ops.xla.quantized import dequantize
from jaxllm.quantized import QuantizedWeight

LEAST_TILE, MOST_TILE = 16, 128  # rows


class ExpertTiles(NamedTuple):
    """Where each row lies in the tiles, and which expert each tile has."""

    sources: jax.Array  # [tiles, tile] the row that each place holds; any, if it is padding
    owners: jax.Array  # [tiles] each tile's expert
    used: jax.Array  # [] how many leading tiles hold any row
    places: jax.Array  # [rows, chosen] each choice's place among all the tiles' rows
    shares: jax.Array  # [rows, chosen] each choice's share, and zero if it has no place

    @classmethod
    def make(
        cls,
        choices: Choices,
        experts: int,
        live: jax.Array,
        cumsum_rows: Callable[[jax.Array], jax.Array],
    ) -> Self:
        given, shares = map(jnp.asarray, choices)
        rows, pairs = len(given), given.size
        tile = _tile_height(pairs // experts + 1)
        tiles = min(pairs // tile + experts, pairs)
        chosen = given.clip(0, experts - 1)
        real = (jnp.arange(rows) < live)[:, None] & (chosen == given)

        # A counting sort, in which each expert starts a new tile.
        wanted = ((chosen[..., None] == jnp.arange(experts)) & real[..., None]).any(axis=1)
        ranks = cumsum_rows(wanted)
        own = -(-ranks[-1] // tile)
        ends = arrays.running_total(own)
        places = (ends - own)[chosen] * tile + ranks[jnp.arange(rows)[:, None], chosen] - 1
        places = jnp.where(real, places, tiles * tile)  # the others go to a spare place
        sources = jnp.zeros(tiles * tile + 1, jnp.int32).at[places].set(jnp.arange(rows)[:, None])
        places, shares = jnp.where(real, places, 0), jnp.where(real, shares, 0)
        owners = arrays.owners(ends, tiles)
        return cls(sources[:-1].reshape(tiles, tile), owners, ends[-1], places, shares)

    def reorder(self, tiles: jax.Array, orders: jax.Array) -> jax.Array:
        """Puts each tile's features in its expert's order. `orders` is [experts, 1, features]."""
        count, height, features = tiles.shape
        places = orders[self.owners, 0] + features * jnp.arange(count)[:, None]
        return tiles.swapaxes(1, 2).reshape(-1, height)[places].swapaxes(1, 2)

    def mix(self, outs: jax.Array) -> jax.Array:
        """Mixes the tiles' results into [rows, width]. Those of unused tiles may be anything."""
        shares, own = self.shares[..., None], outs.reshape(-1, outs.shape[2])[self.places]
        return ordered_sum(jnp.where(shares == 0, 0, own) * shares).astype(outs.dtype)


def head_linear(expert_linear: Callable[..., jax.Array], x: jax.Array, weight: Weight) -> jax.Array:
    """`Backend.head_linear` by a grouped matmul, in which each head is an expert for all rows."""
    rows, heads, features = x.shape
    tile = _tile_height(rows)
    tiles = jnp.pad(x.swapaxes(0, 1), ((0, 0), (0, -rows % tile), (0, 0)))
    tiles = tiles.reshape(-1, tile, features)
    owners = jnp.arange(heads, dtype=jnp.int32).repeat(len(tiles) // heads)
    unused: Any = None
    y = expert_linear(
        tiles, weight, ExpertTiles(unused, owners, jnp.int32(len(tiles)), unused, unused)
    )
    return y.reshape(heads, -1, y.shape[2])[:, :rows].swapaxes(0, 1)


def _tile_height(rows: int) -> int:
    return min(max(1 << (rows - 1).bit_length(), LEAST_TILE), MOST_TILE)


def ordered_sum(x: jax.Array) -> jax.Array:
    """Sums along axis 1 by halves. A compiler would choose its order by the number of rows."""
    while (count := x.shape[1]) > 1:
        half = count // 2
        x = jnp.concatenate([x[:, :half] + x[:, half : 2 * half], x[:, 2 * half :]], axis=1)
    return x[:, 0]


@jax.custom_vjp
def multiply(tiles: jax.Array, weight: Weight, owners: jax.Array, used: jax.Array) -> jax.Array:
    """A grouped matmul. XLA would expand `lax.ragged_dot` to a matmul with every expert."""

    def add_tile(index: jax.Array, outs: jax.Array) -> jax.Array:
        matrix = dequantize(weight[owners[index]], tiles.dtype)
        return outs.at[index].set(matmul("ri,oi->ro", tiles[index], matrix))

    zeros = jnp.zeros((*tiles.shape[:2], weight.shape[1]), jnp.float32)
    products: jax.Array = lax.fori_loop(0, used, add_tile, zeros)
    return products


def _backward(inputs: Any, cotangents: jax.Array) -> Any:
    """JAX's own rule would make a gradient the size of all the experts for every tile."""
    tiles, weight, owners, used = inputs

    def sum_over_tiles(add: Callable[..., jax.Array], like: jax.Array) -> jax.Array:
        def add_tile(index: jax.Array, sums: jax.Array) -> jax.Array:
            return add(sums, index, cotangents[index].astype(tiles.dtype), owners[index])

        sums: jax.Array = lax.fori_loop(0, used, add_tile, jnp.zeros(like.shape, jnp.float32))
        return sums.astype(like.dtype)

    def to_tiles(sums: jax.Array, index: jax.Array, own: jax.Array, expert: jax.Array) -> jax.Array:
        return sums.at[index].set(matmul("ro,oi->ri", own, dequantize(weight[expert], tiles.dtype)))

    def to_weight(sums: jax.Array, index: jax.Array, own: jax.Array, expert: jax.Array) -> Any:
        return sums.at[expert].add(matmul("ro,ri->oi", own, tiles[index]))

    of_weight = None if isinstance(weight, QuantizedWeight) else sum_over_tiles(to_weight, weight)
    return sum_over_tiles(to_tiles, tiles), of_weight, None, None


multiply.defvjp(lambda *inputs: (multiply(*inputs), inputs), _backward)
