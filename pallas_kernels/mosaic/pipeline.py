"""Runs a program's tasks, while their operands stream through a ring of buffers in shared memory.

Programs are persistent: there are only as many as the GPU runs at once, and each takes tasks in
turn. A task is a number of passes, and each pass has one stage of the ring.

On Hopper the warpgroups are specialized. A producer fills the ring, and runs ahead into the next
task, while one or two consumers compute. On other cards a program is one warpgroup that does both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllm.pallas_kernels.integers import divide, quotient
from jaxllm.pallas_kernels.mosaic import instructions
from jaxllm.pallas_kernels.mosaic.launch import Ref, Target, plgpu, program, warpgroup

Array = jax.Array
# It runs body(pass, stage, state) -> state for each of a task's passes, once its stage is full.
Loop = Callable[[Callable[[Array, Array, Any], Any], Any], Any]
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232  # of each thread, if there are two consumers


class Work(Protocol):
    """What a kernel does with its tasks."""

    def describe(self, index: Array) -> Any:
        """Returns a task: a pytree of scalars, with a field `passes`."""

    def fetch(self, task: Any, index: Array, stage: Array, barrier: Ref) -> None:
        """Starts to fill a stage. On Hopper, `barrier` must get the pipeline's `arrivals`."""

    def compute(self, task: Any, loop: Loop) -> None:
        """Must call `loop` exactly once."""


@dataclass(frozen=True)
class Pipeline:
    target: Target
    programs: int
    stages: int
    arrivals: int  # how many copies fill a stage
    consumers: int = 1
    cluster: int = 1  # programs that take each task together, and copy into each other's rings

    @property
    def grid(self) -> dict[str, Any]:
        """Arguments for `launch`."""
        warpgroups = self.consumers + self.target.is_hopper
        return {"programs": self.programs, "warpgroups": warpgroups, "cluster": self.cluster}

    def barriers(self) -> Any:
        """The scratch that `run` needs: for each stage, whether it is full and whether free."""
        if not self.target.is_hopper:
            return ()
        full = plgpu.Barrier(num_arrivals=self.arrivals, num_barriers=self.stages)
        counts = {"num_arrivals": self.consumers, "num_barriers": self.stages}
        if self.cluster > 1:
            return full, plgpu.ClusterBarrier(collective_axes=("member",), **counts)
        return full, plgpu.Barrier(**counts)

    def run(self, work: Work, count: Array, barriers: Any) -> None:
        """Runs this program's share of `count` tasks."""
        if not self.target.is_hopper:
            self._each_task(work, count, lambda task, _: self._fetch_and_compute(work, task))
            return
        full, free = barriers

        def produce(task: Any, first: Array) -> None:
            @pl.loop(0, task.passes)
            def _(index: Array) -> None:
                lap, stage = divide(first + index, self.stages)
                pl.when(lap > 0)(lambda: plgpu.barrier_wait(free.at[stage]))
                work.fetch(task, index, stage, full.at[stage])

        def consume(task: Any, first: Array) -> None:
            def loop(body: Callable[..., Any], state: Any) -> Any:
                def run_pass(index: Array, state: Any) -> Any:
                    _, stage = divide(first + index, self.stages)
                    plgpu.barrier_wait(full.at[stage])
                    state = body(index, stage, state)
                    if self.cluster > 1 and not self.target.interpret:
                        instructions.wait_for_warps()  # one warp signals a cluster for all four
                    plgpu.barrier_arrive(free.at[stage])
                    return state

                return lax.fori_loop(0, task.passes, run_pass, state)

            work.compute(task, loop)

        @pl.when(warpgroup() == self.consumers)
        def producer() -> None:
            if self.consumers > 1:
                plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            used = jnp.minimum(self._each_task(work, count, produce), self.stages)
            # A program must not end while another of its cluster may still signal it.
            pl.loop(0, used)(lambda stage: plgpu.barrier_wait(free.at[stage]))

        @pl.when(warpgroup() < self.consumers)
        def consumer() -> None:
            if self.consumers > 1:
                plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            self._each_task(work, count, consume)

    def _each_task(self, work: Work, count: Array, run: Callable[[Any, Array], None]) -> Array:
        """Calls run(task, passes so far), and returns the number of all passes.

        Tasks are dealt out back and forth, which evens out the programs if the longest come first.
        """

        def own(lap: Any) -> Array:
            place = jnp.where(lap & 1 == 0, program(), self.programs - 1 - program())
            return jnp.asarray(lap * self.programs + place)

        def describe(lap: Any) -> Any:
            return work.describe(jnp.where(own(lap) < count, own(lap), 0))

        def run_lap(lap: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
            task, first = state
            following = describe(lap + 1)  # whose loads then take no time
            run(task, first)
            return following, first + task.passes

        whole = quotient(count, self.programs)
        laps = whole + jnp.where(own(whole) < count, 1, 0)
        _, passes = lax.fori_loop(0, laps, run_lap, (describe(jnp.int32(0)), jnp.int32(0)))
        return jnp.asarray(passes)

    def _fetch_and_compute(self, work: Work, task: Any) -> None:
        ahead = self.stages - 1

        def fetch(index: Array) -> None:
            _, stage = divide(index, self.stages)
            pl.when(index < task.passes)(lambda: work.fetch(task, index, stage, None))
            if not self.target.interpret:
                instructions.end_copy_group()

        def wait(pending: int) -> None:
            if not self.target.interpret:
                instructions.wait_for_copy_groups(pending)

        def loop(body: Callable[..., Any], state: Any) -> Any:
            def run_pass(index: Array, state: Any) -> Any:
                wait(ahead - 1)  # after which no warp is still reading the stage before
                fetch(index + ahead)
                return body(index, divide(index, self.stages)[1], state)

            state = lax.fori_loop(0, task.passes, run_pass, state)
            wait(0)
            return state

        pl.loop(0, ahead)(fetch)
        work.compute(task, loop)
