"""The part of the Backend protocol that is not arithmetic: what differs from device to device.

No code outside `ops` asks which backend it has. It calls one of these methods, or reads a policy.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.ops.memory import MemoryPolicy
from jaxllm.ops.planning import StepLimits, StepPlanner
from jaxllm.ops.policy import EnginePolicy


class Device(Protocol):
    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """The value of --backend that selects it."""

    @property
    def platform(self) -> str:
        """JAX's name for the kind of device that it runs on."""

    @property
    def batch_invariant(self) -> bool:
        """Whether a row's results have the same bits whatever else is in its step."""

    @property
    def policy(self) -> EnginePolicy:
        """The defaults and sizes that suit the device."""

    @property
    def memory(self) -> MemoryPolicy:
        """How the engine measures the device's memory, and how the pool takes it."""

    def describe(self) -> str:
        """Names the backend and the hardware in use, for the log."""

    def buckets(self, largest: int) -> list[int]:
        """The sizes to compile for, ending with `largest`. Cheap padding allows fewer of them."""

    def step_planner(self, limits: StepLimits) -> StepPlanner:
        """Makes the object that decides, on the host, which forward programs compute a step."""

    def compiler_options(self) -> dict[str, Any] | None:
        """XLA's options for the engine's programs."""

    def warm_up(self, run_programs: Callable[[], None]) -> None:
        """Calls `run_programs`, if a program's first run is slower than the rest."""

    def check_mesh(self, mesh: Mesh) -> None:
        """Raises an ArgumentError if the backend cannot run on this mesh."""

    def advice_for_devices(self, count: int) -> str | None:
        """Says how a user can get this many devices, if there is a way."""

    def check_generate(self) -> None:
        """Raises an ArgumentError if the device cannot run the loop of `generate`."""

    def gradient_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        """The type in which to take the gradient of a matrix of this type."""

    def wide_range_dtype(self) -> str:
        """The type that holds float16 weights, if their model's activations overflow float16."""

    def skip_unless(
        self, needed: jax.Array, compute: Callable[[], jax.Array], like: jax.Array
    ) -> jax.Array:
        """Returns what `compute` gives. If that is not `needed`, zeros `like` it will do."""

    def map_chunks(
        self,
        function: Callable[[list[jax.Array]], jax.Array],
        arrays: Sequence[jax.Array],
        size: int,
    ) -> jax.Array:
        """Applies `function` to `size` rows of the arrays at a time, and joins the results."""
