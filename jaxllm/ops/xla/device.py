"""The Device protocol for a device that XLA drives: a CPU, or else an accelerator."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.errors import ArgumentError
from jaxllm.ops.memory import HostMemory, MemoryPolicy
from jaxllm.ops.planning import SinglePass, StepLimits, StepPlanner
from jaxllm.ops.policy import ACCELERATOR, HOST, EnginePolicy


class XlaDevice:
    platform: str
    batch_invariant = False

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
        if self.platform != "gpu":
            return None
        # XLA would take the pool for a sign that memory is short, and compute things twice.
        options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
        if jax.process_count() > 1:
            # Hosts would wait for each other to share out the tuning, and one may have it cached.
            options["xla_gpu_shard_autotuning"] = False
        return options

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

        def loop() -> Any:
            return lax.map(function, chunks)

        if self.platform == "cpu":
            # XLA:CPU would make the buffers of every layer's loop at the start, and hold them all.
            # It cannot move them out of a branch, and cannot tell that this one is always taken.
            first = arrays[0].ravel()[0].astype(jnp.float32)
            results = self.skip_unless(~(first + 1 < first), loop, jax.eval_shape(loop))
        else:
            results = loop()
        joined: jax.Array = results.reshape(len(results) * size, *results.shape[2:])[:rows]
        return joined
