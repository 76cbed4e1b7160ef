"""Times the compiling of a first start of Llama-3-8B for an H100. It needs no card.

    .venv-gpu/bin/python -m benchmarks.gpu_compile mosaic|triton

`make check-gpu` makes that environment. Without a card, XLA does no autotuning.
"""

import os
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxllm.collector import collecting_rarely
from jaxllm.models.families import build_model
from jaxllm.runner.programs import Programs
from tests import tiny
from tests.gpu.programs import backend_for
from tests.gpu.toolchain import HOPPER
from tests.helpers import sizes_of


def cpu_seconds() -> float:
    """Of this process, and of the assemblers that it has run."""
    return sum(os.times()[:4])


@collecting_rarely()
def main(dialect: str) -> None:
    backend = backend_for(HOPPER, dialect)
    model = build_model(tiny.LLAMA_3_8B, backend).clone(dtype="bfloat16")
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "bfloat16"), model.param_shapes())
    sizes = sizes_of(model.cache_layout(16, jnp.bfloat16), 20_000, 8192, 256, 2048)
    programs = list(Programs(model, params, sizes).all().values())
    # The memory plan first compiles the largest step for a pool of one block.
    programs.append(Programs(model, params, replace(sizes, num_blocks=(1,))).forward(2048))

    device = AbstractDevice(device_kind=HOPPER.name, num_cores=None, platform="gpu")
    sharding = jax.sharding.make_single_device_sharding(HOPPER.device)
    options = backend.compiler_options() | {"xla_gpu_autotune_level": 0}
    tracing, start = 0.0, cpu_seconds()
    for function, arguments, donated in programs:
        before = cpu_seconds()
        placed = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
        )
        with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
            traced = jax.jit(function, donate_argnums=donated).trace(*placed)
            lowered = traced.lower(lowering_platforms=("cuda",))
            tracing += cpu_seconds() - before
            lowered.compile(options)
    total = cpu_seconds() - start
    print(f"{len(programs)} programs in {total:.0f} CPU-seconds, {tracing:.0f} of them tracing")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # as the engine has it
    main(sys.argv[1])
