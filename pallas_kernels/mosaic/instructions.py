"""The instructions that Pallas does not offer, written in Mosaic's own layer below it.

The interpreter cannot run these, so their callers have a plain version for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxllm.pallas_kernels.mosaic.launch import Ref, plgpu

Array = jax.Array
mgpu: Any = mosaic
ir: Any = mlir


def gather(ref: Ref, rows: Array, columns: Array, layout: Any, run: int) -> Array:
    """ref[rows, columns]. Each `run` elements of a register are consecutive, and are one load."""

    def emit(_: Any, ref: Any, rows: Any, columns: Any) -> Any:
        element = ref.type.element_type

        def load(row: Any, column: Any) -> Any:
            pieces = [
                llvm.load(
                    ir.VectorType.get((run,), element),
                    _address(ref, _element(row, first), _element(column, first)),
                    alignment=min(run * mgpu.bytewidth(element), 16),
                )
                for first in range(0, row.type.shape[0], run)
            ]
            return mgpu.utils.vector_concat(pieces)

        registers = np.frompyfunc(load, 2, 1)(rows.registers, columns.registers)
        return _array(registers, rows.layout, dtype)

    dtype = ref.dtype
    result = plgpu.ShapeDtypeStruct(rows.shape, dtype, layout=layout)
    loaded: Array = _inline(emit, [plgpu.RefType(), layout, layout], result)(ref, rows, columns)
    return loaded


def scatter(
    ref: Ref, rows: Array, columns: Array, values: Array, mask: Array, layout: Any, run: int
) -> None:
    """Sets ref[rows, columns] to `values` where `mask` is set, in runs like those of `gather`."""

    def emit(_: Any, ref: Any, *arrays: Any) -> None:
        alignment = min(run * mgpu.bytewidth(ref.type.element_type), 16)
        for row, column, value, wanted in zip(*(x.registers.flat for x in arrays), strict=True):
            for first in range(0, row.type.shape[0], run):
                piece = mgpu.utils.vector_slice(value, slice(first, first + run))
                address = _address(ref, _element(row, first), _element(column, first))
                with mgpu.when(_element(wanted, first)):
                    llvm.store(piece, address, alignment=alignment)

    _inline(emit, [plgpu.RefType(), *[layout] * 4])(ref, rows, columns, values, mask)


def copy_async(
    source: Ref, target: Ref, transforms: tuple[Any, ...], places: Sequence[Array], layout: Any
) -> None:
    """Starts a cp.async of 16 bytes for each register of `layout`.

    `places` has the rows and columns in `source`, the offsets in bytes in `target`, and how many
    bytes to read. The rest of the 16 become zeros.
    """

    def emit(_: Any, source: Any, target: Any, *places: Any) -> None:
        base = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(target))
        for registers in zip(*(x.registers.flat for x in places), strict=True):
            row, column, offset, size = (_element(x, 0) for x in registers)
            operands = [arith.addi(base, offset), _address(source, row, column), size]
            _ptx("cp.async.cg.shared.global [$0], [$1], 16, $2;", operands, "r,l,r")

    types = [plgpu.RefType(), plgpu.RefType(transforms), *[layout] * 4]
    _inline(emit, types)(source, target, *places)


def end_copy_group() -> None:
    _inline(lambda _: _ptx("cp.async.commit_group;"))()


def wait_for_copy_groups(pending: int) -> None:
    """Waits until all four warps have at most this many groups of cp.async still running."""

    def emit(_: Any) -> None:
        _ptx(f"cp.async.wait_group {pending};")
        mgpu.warpgroup_barrier()

    _inline(emit)()


def as_mma_operand(x: Array) -> Array:
    """wgmma and mma hold their left operand in the same registers, under two names."""
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    def emit(_: Any, array: Any) -> Any:
        renamed = layout.to_mgpu()
        return _array(array.registers.reshape(renamed.registers_shape(x.shape)), renamed, x.dtype)

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    operand: Array = _inline(emit, [plgpu.Layout.WGMMA], result)(x)
    return operand


def _inline(emit: Callable[..., Any], types: Sequence[Any] = (), result: Any = None) -> Any:
    return plgpu.inline_mgpu(arg_types=tuple(types), return_type=result)(emit)


def _ptx(text: str, operands: Sequence[Any] = (), constraints: str = "") -> None:
    constraints = ",".join(filter(None, [constraints, "~{memory}"]))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, text, constraints, has_side_effects=True)


def _array(registers: Any, layout: Any, dtype: Any) -> Any:
    signed = mgpu.utils.is_signed(dtype)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def _element(register: Any, index: int) -> Any:
    return vector.extract(register, dynamic_position=[], static_position=[index])


def _address(ref: Any, row: Any, column: Any) -> Any:
    """The offset has 64 bits, since one layer's cache may have more than 2**31 elements."""
    wide = ir.IntegerType.get_signless(64)
    first = arith.muli(arith.extui(wide, row), mgpu.c(ref.type.shape[1], wide))
    offset = arith.addi(first, arith.extui(wide, column))
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [offset], ref.type.element_type)
