"""What every backend's attention must get right, as cases that its tests share."""

from dataclasses import replace

import jax.numpy as jnp

from jaxllm.ops.backend import AttentionParams, AttentionShape, BlockSpec
from jaxllm.ops.self_check.problem import AttentionProblem
from tests.helpers import ON_MOSAIC

E5M2, E4M3 = "float8_e5m2", "float8_e4m3fn"


def shape(heads, kv_heads, head_dim, block_size, dtype, cache=None, alibi=False, **params):
    is_latent = "latent_dim" in params
    block = BlockSpec(block_size, kv_heads, head_dim, jnp.dtype(cache or dtype), is_latent)
    slopes = tuple(2 ** (-8 * (head + 1) / heads) for head in range(heads)) if alibi else None
    if params.get("sinks"):
        params["sinks"] = tuple(10 * head / heads - 2 for head in range(heads))
    params = AttentionParams(head_dim**-0.5, slopes=slopes, **params)
    return AttentionShape(heads, block, jnp.dtype(dtype), params)


def name(shape):
    block, params = shape.block, shape.params
    sizes = f"{shape.heads}q{block.kv_heads}kv-{block.head_dim}-block{block.block_size}"
    names = "window", "soft_cap", "slopes", "sinks", "latent_dim"
    features = [key for key in names if getattr(params, key)]
    return "-".join([sizes, *dict.fromkeys((shape.weight_dtype.name, block.dtype.name)), *features])


SHAPES = [
    shape(9, 3, 64, 16, "bfloat16"),
    shape(2, 2, 128, 32, "float16", window=300),
    shape(7, 1, 80, 8, "bfloat16", alibi=True),
    shape(8, 2, 96, 16, "float32", soft_cap=3.0),
    shape(19, 1, 112, 8, "float16", window=37),
    shape(4, 2, 256, 32, "bfloat16", window=129, soft_cap=50.0),
    shape(2, 1, 256, 16, "float32", alibi=True),
    shape(14, 2, 128, 16, "bfloat16", E4M3),
    shape(6, 2, 80, 32, "float16", E5M2, soft_cap=5.0),
    shape(3, 3, 64, 8, "float32", E4M3, window=100, soft_cap=4.0, alibi=True),
    shape(4, 1, 96, 8, "bfloat16", "float32", window=1),
    shape(4, 2, 10, 24, "float32", E5M2, window=256),
    shape(9, 3, 80, 16, "bfloat16", "int8", window=300, soft_cap=4.0, alibi=True),
    shape(4, 2, 10, 24, "float32", "int8"),
    shape(8, 2, 64, 16, "bfloat16", sinks=True),
    shape(3, 1, 16, 8, "float32", window=128, sinks=True),
    shape(2, 1, 512, 16, "bfloat16"),
    shape(5, 1, 576, 16, "bfloat16", latent_dim=512),
    shape(100, 1, 48, 8, "float32", latent_dim=40),
    shape(3, 1, 48, 16, "float16", "int8", latent_dim=32),
]

LENGTHS = [1, 17, 256, 257, 1100, 70, 9, 33, 40, 3, 5, 64]
BATCHES = {
    "mixed": [(4, 250, 530), (0, 0, 1), (1, 0, 17), (2, 255, 256), (3, 254, 257), (5, 0, 70)],
    "decodes": [(seq, n - 1, n) for seq, n in enumerate(LENGTHS)],
    "one long decode": [(4, 1099, 1100)],
    "a few tokens after a long context": [(4, 1020, 1029)],
    "no padding": [(4, 700, 1084)],
}


def check_attention(backend, shape, batches=BATCHES):
    """All batches are padded alike, so one compiled program has to serve them.

    Mosaic's interpreter is slow to write a row, so there the short ones have their own.
    """
    if ON_MOSAIC:  # other tests have the kernel that writes, which is slow there
        backend = replace(backend, kernels=backend.kernels._replace(cache="xla"))
    problem, errors = AttentionProblem(backend, shape, LENGTHS), {}
    for batch in batches:
        is_short = ON_MOSAIC and sum(end - start for _, start, end in BATCHES[batch]) <= 16
        errors[batch] = problem.error(BATCHES[batch], tokens=16 if is_short else 384, seqs=13)
    assert all(error < 1e-5 for error in errors.values()), errors
