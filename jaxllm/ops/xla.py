"""The `xla` backend: plain JAX that runs on any device, and the reference for the others."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.ops import xla_cache, xla_sampling
from jaxllm.ops.backend import BlockSpec, Weight


@dataclass(frozen=True)
class XlaBackend:
    """Activations are float32, and are rounded to the weights' type for a matrix product."""

    name = "xla"
    skips_padding = False

    def describe(self) -> str:
        return f"xla ({jax.devices()[0].device_kind})"

    def prepare(self, weight: Weight) -> Weight:
        return jnp.asarray(weight)

    def embed(self, table: Weight, ids: Ints, live: jax.Array) -> jax.Array:
        return jnp.asarray(table)[ids].astype(jnp.float32)

    def linear(self, x: jax.Array, weights: Sequence[Weight], live: jax.Array) -> list[jax.Array]:
        rows = len(x)
        if rows == 1:  # XLA:CPU would widen every 16-bit weight for a matrix-vector product
            x = jnp.concatenate([x, x])
        return [xla_cache.matmul("ri,oi->ro", x.astype(w.dtype), w)[:rows] for w in weights]

    def rms_norm(self, x: jax.Array, gain: jax.Array, eps: float, live: jax.Array) -> jax.Array:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain.astype(x.dtype)

    def rotate(
        self, queries: jax.Array, keys: jax.Array, cos: jax.Array, sin: jax.Array, live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def turn(x: jax.Array) -> jax.Array:
            a, b = jnp.split(x, 2, axis=-1)
            c, s = cos[:, None], sin[:, None]
            return jnp.concatenate([a * c - b * s, b * c + a * s], axis=-1)

        return turn(queries), turn(keys)

    def swiglu(self, gate: jax.Array, up: jax.Array, live: jax.Array) -> jax.Array:
        return gate * lax.logistic(gate) * up

    def add(self, x: jax.Array, y: jax.Array, live: jax.Array) -> jax.Array:
        return x + y

    def block_layout(self, spec: BlockSpec) -> jax.ShapeDtypeStruct:
        return xla_cache.block_layout(spec)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        on_cpu = jax.default_backend() == "cpu"
        return _untouched(shape, dtype) if on_cpu else jnp.zeros(shape, dtype)

    def reshape_and_cache(
        self, blocks: jax.Array, keys: jax.Array, values: jax.Array, slots: Ints, live: jax.Array
    ) -> jax.Array:
        return xla_cache.write(blocks, keys, values, slots)

    def copy_blocks(self, blocks: jax.Array, sources: Ints, targets: Ints) -> jax.Array:
        return blocks.at[targets].set(blocks[sources])

    def paged_attention(
        self, queries: jax.Array, blocks: jax.Array, batch: Batch, scale: float
    ) -> jax.Array:
        return xla_cache.attend(queries * scale, blocks, jax.tree.map(jnp.asarray, batch))

    sample = staticmethod(xla_sampling.sample)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _untouched(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """An array that nothing has written to. Zeroing one would make the system back every page."""
    try:
        from jax.experimental.buffer_callback import buffer_callback
    except ImportError:  # an old jax, as Apple's plugin needs
        return jnp.zeros(shape, dtype)
    array: jax.Array = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(shape, dtype))()
    return array
