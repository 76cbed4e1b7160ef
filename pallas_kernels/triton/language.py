"""The little that the kernels need of Pallas's Triton backend, which jax has up to 0.12.1."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

Array = jax.Array


def api() -> Any:
    """Raises ImportError where jax has no Triton backend."""
    return importlib.import_module("jax.experimental.pallas.triton")


def launch(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    operands: Sequence[Any],
    *,
    updates: Sequence[Array] = (),
    results: Sequence[jax.ShapeDtypeStruct] = (),
    warps: int = 4,
    stages: int = 1,
    interpret: bool,
) -> list[Array]:
    """Runs kernel(*operands, *updates, *updates, *results) on whole arrays.

    `updates` are changed in place, through their second references. Returns them and the results.
    """
    first = len(jax.tree.leaves(operands))
    call = pl.pallas_call(
        kernel,
        out_shape=[*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in updates), *results],
        grid=grid,
        input_output_aliases={first + index: index for index in range(len(updates))},
        compiler_params=api().CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
    )
    return list(call(*operands, *updates))


def load(ref: Any, index: tuple[Any, ...], mask: Array, other: float = 0) -> Array:
    values: Array = api().load(ref.at[index], mask=mask, other=other)
    return values


def store(ref: Any, index: tuple[Any, ...], values: Array, mask: Array) -> None:
    """Masked lanes must not share an index with live ones: the interpreter writes them back."""
    api().store(ref.at[index], values.astype(ref.dtype), mask=mask)


def dot(a: Array, b: Array, *, interpret: bool) -> Array:
    """On tensor cores, float32 takes three TF32 matmuls to keep its precision."""
    precision: Any = None
    if a.dtype == jnp.float32:
        precision = lax.Precision.HIGHEST if interpret else lax.DotAlgorithmPreset.TF32_TF32_F32_X3
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def exp2(x: Array) -> Array:
    """Emits the bare instruction. jnp.exp2 adds three more, to keep results that underflow."""
    like = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    results: list[Array] = api().elementwise_inline_asm(
        "ex2.approx.ftz.f32 $0, $1;", args=[x], constraints="=f,f", pack=1, result_shape_dtypes=like
    )
    return results[0]


def arange(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)
