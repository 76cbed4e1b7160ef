"""The parts of the Backend protocol that plain JAX does well enough on most devices."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.batch import Batch
from jaxllm.errors import ArgumentError
from jaxllm.ops.backend import AttentionShape, Weight
from jaxllm.ops.memory import HostMemory, MemoryPolicy
from jaxllm.ops.planning import SinglePass, StepLimits, StepPlanner
from jaxllm.ops.policy import ACCELERATOR, HOST, EnginePolicy
from jaxllm.ops.xla import penalties
from jaxllm.ops.xla.attention import matmul
from jaxllm.quantized import QuantizedWeight


class Defaults:
    platform: str

    @property
    def policy(self) -> EnginePolicy:
        if self.platform == "cpu":
            return HOST
        is_xla = self.platform in ("gpu", "tpu")  # only XLA is known to compile side by side
        return ACCELERATOR if is_xla else replace(ACCELERATOR, compile_threads=1)

    @property
    def memory(self) -> MemoryPolicy:
        return HostMemory() if self.platform == "cpu" else MemoryPolicy()

    def step_planner(self: Any, limits: StepLimits) -> StepPlanner:
        return SinglePass(self.buckets, limits)

    def compiler_options(self) -> dict[str, Any] | None:
        # Hosts would wait for each other to share out the tuning, and one may have it cached.
        if self.platform == "gpu" and jax.process_count() > 1:
            return {"xla_gpu_shard_autotuning": False}
        return None

    def warm_up(self, run_programs: Callable[[], None]) -> None:
        run_programs()

    def check_mesh(self: Any, mesh: Mesh) -> None:
        if (platform := mesh.devices.flat[0].platform) != self.platform:
            raise ArgumentError(
                f"the mesh has {platform} devices, and the backend is {self.describe()}"
            )

    def advice_for_devices(self, count: int) -> str | None:
        flag = f"XLA_FLAGS=--xla_force_host_platform_device_count={count}"
        return f"{flag} makes virtual ones" if self.platform == "cpu" else None

    def check_generate(self) -> None:
        pass

    def gradient_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        """On a CPU, the float32 gradient of a bfloat16 matrix is the faster one."""
        is_slow = self.platform == "cpu" and weight_dtype == jnp.bfloat16
        return jnp.dtype("float32") if is_slow else weight_dtype

    def wide_range_dtype(self) -> str:
        return "bfloat16"

    def attention_dtype(self: Any, weight_dtype: DTypeLike, cache_dtype: DTypeLike) -> DTypeLike:
        dtype: DTypeLike = self.activation_dtype(weight_dtype)
        return dtype

    def skip_unless(
        self, needed: jax.Array, compute: Callable[[], jax.Array], like: jax.Array
    ) -> jax.Array:
        result: jax.Array = lax.cond(needed, compute, lambda: jnp.zeros_like(like))
        return result

    def map_chunks(
        self,
        function: Callable[[list[jax.Array]], jax.Array],
        arrays: Sequence[jax.Array],
        size: int,
    ) -> jax.Array:
        rows = len(arrays[0])
        padded = (jnp.pad(x, [(0, -rows % size)] + [(0, 0)] * (x.ndim - 1)) for x in arrays)
        chunks = [x.reshape(len(x) // size, size, *x.shape[1:]) for x in padded]
        results: jax.Array = lax.map(function, chunks)
        joined: jax.Array = results.reshape(len(results) * size, *results.shape[2:])[:rows]
        return joined

    def prepare_group(self: Any, weights: Sequence[Weight]) -> list[Weight]:
        return [self.prepare(weight) for weight in weights]

    def host_packer(self, zeros: Callable[..., Any]) -> Callable[[Weight], Weight] | None:
        return None

    def can_read(self, weight: Weight) -> bool:
        return isinstance(weight, QuantizedWeight) or jax.tree_util.all_leaves([weight])

    def write_blocks(self, arrays: Any, ids: jax.Array, contents: Any) -> Any:
        """Writes one block at a time: XLA:CPU converts a whole bfloat16 array to scatter in it."""

        def write_one(index: jax.Array, arrays: Any) -> Any:
            def update(array: jax.Array, new: jax.Array) -> Any:
                return lax.dynamic_update_index_in_dim(array, new[index], ids[index], 0)

            return jax.tree.map(update, arrays, contents)

        return lax.fori_loop(0, len(ids), write_one, arrays)

    def unsupported_reason(self, shape: AttentionShape) -> str | None:
        return None

    def plan(self, batch: Batch, windows: Collection[int | None]) -> Batch:
        return batch

    def add_lora(
        self,
        x: jax.Array,
        y: jax.Array,
        down: jax.Array,
        up: jax.Array,
        ids: jax.Array,
        live: jax.Array,
    ) -> jax.Array:
        """A few rows gather their adapters. More go through all, as one of their summed ranks."""
        (count, rank, _), rows = down.shape, len(x)
        down, up, x = jnp.asarray(down), jnp.asarray(up), x.astype(down.dtype)
        own = jnp.clip(ids, 0, count - 1)
        if rows < count:
            low = matmul("ti,tri->tr", x, down[own])
            change = matmul("tr,tro->to", low.astype(up.dtype), up[own])
        else:
            low = matmul("ti,ri->tr", x, down.reshape(count * rank, -1))
            low = jnp.where(own[:, None] == jnp.arange(count * rank) // rank, low, 0)
            sound = jnp.isfinite(up)  # or the zeros of other adapters' rows would turn NaN
            safe = jnp.where(sound, up, 0).reshape(count * rank, -1)
            change = matmul("tr,ro->to", low.astype(up.dtype), safe)
            change = jnp.where(sound.all(axis=1)[own], change, jnp.nan)
        adapted = (ids == own) & (jnp.arange(rows) < live)
        return jnp.where(adapted[:, None], (y + change).astype(y.dtype), y)

    adjust = staticmethod(penalties.adjust)

    def greedy(
        self: Any, logits: jax.Array, live: jax.Array, allowed: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        zeros = jnp.zeros(len(logits), jnp.float32)
        settings = zeros, zeros.astype(jnp.int32), zeros + 1, zeros
        tokens, logprobs = self.sample(logits, *settings, live, allowed)
        return tokens, logprobs

    def top_k(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        values, places = lax.top_k(x, count)
        return values, places
