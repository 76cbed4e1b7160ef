"""Chooses the devices for tensor parallelism."""

import jax
from jax.sharding import Mesh

from jaxllm.distributed.sharding import MODEL, check_size, workable_sizes
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder


def find_mesh(model: Decoder, size: int, nnodes: int) -> Mesh:
    """A mesh of the first devices of each host."""
    platform, each = model.backend.platform, size // nnodes
    hosts = [jax.local_devices(rank, platform) for rank in range(nnodes)]
    fewest = min(map(len, hosts))
    if each > fewest:
        sizes = _sizes(model, nnodes, fewest * nnodes)
        advice = model.backend.advice_for_devices(each)
        hint = f"; {advice}" if advice else ""
        raise JaxllmError(
            f"--tensor-parallel-size {size} needs {each} {platform} devices"
            f"{' on each host' * (nnodes > 1)}, and JAX has found {fewest}; {sizes}{hint}"
        )
    return Mesh([device for devices in hosts for device in devices[:each]], (MODEL,))


def check_parallel_size(model: Decoder, size: int, nnodes: int) -> None:
    c = model.config
    check_size(size, c.divided_counts, c.kv_head_counts, "--tensor-parallel-size")
    if size % nnodes:
        raise JaxllmError(
            f"--tensor-parallel-size is {size}, which is no multiple of --nnodes {nnodes}; "
            f"{_sizes(model, nnodes, c.num_attention_heads)}"
        )


def _sizes(model: Decoder, nnodes: int, most: int) -> str:
    sizes = workable_sizes(model.config.divided_counts, model.config.kv_head_counts)
    listed = ", ".join(str(size) for size in sizes if size <= most and not size % nnodes)
    return f"sizes that work: {listed or 'none'}"
