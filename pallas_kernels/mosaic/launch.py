"""Launches a kernel on a GPU, or in the interpreter.

A program is a CUDA block. Mosaic's unit of work is the warpgroup: four warps, which hold an array
together in their registers.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from jaxllm.pallas_kernels.gpu_info import GpuInfo

Array = jax.Array
Ref = Any
plgpu: Any = mosaic_gpu  # what it offers differs between the versions that mypy may see


@dataclass(frozen=True)
class Target:
    """What a kernel is built for."""

    gpu: GpuInfo
    interpret: bool = False
    multiplies_float8: bool = False  # which only Hopper may

    @property
    def is_hopper(self) -> bool:
        """Hopper copies with TMA and multiplies with wgmma. The others use cp.async and mma."""
        return self.gpu.capability == 90

    @property
    def overlaps_launches(self) -> bool:
        """With programmatic dependent launch, a kernel starts before the last one has ended."""
        return self.is_hopper and not self.interpret


def launch(
    target: Target,
    kernel: Callable[..., None],
    inputs: Any,
    outputs: Any = (),
    *,
    programs: int,
    updates: Any = (),
    scratch: Any = (),
    warpgroups: int = 1,
    cluster: int = 1,
    approximate: bool = False,
) -> tuple[Any, Any]:
    """Runs kernel(inputs, outputs, updates, scratch), each of which is a pytree of references.

    Returns the outputs, and the `updates`, which are changed in place. A kernel must call
    `wait_for_inputs` before it touches any of them. `approximate` uses the hardware's exp and tanh.
    """
    made, output_tree = jax.tree.flatten(outputs)
    both = jax.tree.structure((inputs, outputs))
    clusters = {"cluster": (cluster,), "cluster_names": ("member",)} if cluster > 1 else {}
    mesh = plgpu.Mesh(
        grid=(programs,),
        grid_names=("program",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=kernel.__name__,
        **clusters,
    )
    # These kernels state their layouts, and inferring them would take most of a start's time.
    semantics = plgpu.LoweringSemantics.Lane
    options = plgpu.CompilerParams(approx_math=approximate, lowering_semantics=semantics)
    interpret = plgpu.InterpretGPUParams(detect_races=True) if target.interpret else False

    def run(inputs: Any, updates: Any) -> tuple[Any, Any]:
        updated = jax.tree.map(jax.new_ref, updates)

        def body(*refs: Ref) -> None:
            if target.overlaps_launches:
                plgpu.griddepcontrol_launch_dependents()
            own = functools.partial(kernel, *jax.tree.unflatten(both, refs), updated)
            pl.run_scoped(own, scratch, collective_axes="warpgroup")

        settings = {"compiler_params": options, "interpret": interpret, "name": kernel.__name__}
        results = pl.kernel(body, out_type=made, mesh=mesh, **settings)(*jax.tree.leaves(inputs))
        return jax.tree.unflatten(output_tree, results), jax.tree.map(jax.freeze, updated)

    results, updated = sequential_vmap(run)(inputs, updates)
    return results, updated


def wait_for_inputs(target: Target) -> None:
    """Waits until the kernels before this one have ended."""
    if target.overlaps_launches:
        plgpu.griddepcontrol_wait()


def program() -> Array:
    return lax.axis_index("program")


def warpgroup() -> Array:
    return lax.axis_index("warpgroup")
