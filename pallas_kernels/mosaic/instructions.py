"""The instructions that Pallas does not offer, written in Mosaic's own layer below it.

The interpreter cannot run these, so their callers have a plain version for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import state
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.core import Primitive
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxllm.pallas_kernels.mosaic.launch import Ref, plgpu

Array = jax.Array
mgpu: Any = mosaic
ir: Any = mlir
# It gives the pointer for one element of a register of rows and of a register of columns.
Address = Callable[[Any, Any, int], Any]


def gather(ref: Ref, rows: Array, columns: Array, layout: Any, run: int) -> Array:
    """ref[rows, columns]. Each `run` elements of a register are consecutive, and are one load."""
    dtype = ref.dtype

    def emit(address: Address, rows: Any, columns: Any) -> Any:
        piece = ir.VectorType.get((run,), mgpu.utils.dtype_to_ir_type(dtype))

        def load(row: Any, column: Any) -> Any:
            places = (address(row, column, first) for first in range(0, row.type.shape[0], run))
            alignment = min(run * dtype.itemsize, 16)
            return mgpu.utils.vector_concat(
                [llvm.load(piece, x, alignment=alignment) for x in places]
            )

        return _array(
            np.frompyfunc(load, 2, 1)(rows.registers, columns.registers), rows.layout, dtype
        )

    result = plgpu.ShapeDtypeStruct(rows.shape, dtype, layout=layout)
    loaded: Array = _on_matrix(ref, emit, [layout] * 2, result)(rows, columns)
    return loaded


def scatter(
    ref: Ref, rows: Array, columns: Array, values: Array, mask: Array, layout: Any, run: int
) -> None:
    """Sets ref[rows, columns] to `values` where `mask` is set, in runs like those of `gather`."""
    alignment = min(run * ref.dtype.itemsize, 16)

    def emit(address: Address, _: Any, *arrays: Any) -> None:
        for row, column, value, wanted in zip(*(x.registers.flat for x in arrays), strict=True):
            for first in range(0, row.type.shape[0], run):
                piece = mgpu.utils.vector_slice(value, slice(first, first + run))
                place = address(row, column, first)
                with mgpu.when(_element(wanted, first)):
                    llvm.store(piece, place, alignment=alignment)

    # As an argument, the reference counts as written.
    _on_matrix(ref, emit, [plgpu.RefType(), *[layout] * 4])(ref, rows, columns, values, mask)


def copy_async(
    source: Ref, target: Ref, transforms: tuple[Any, ...], places: Sequence[Array], layout: Any
) -> None:
    """Starts a cp.async of 16 bytes for each register of `layout`.

    `places` has the rows and columns in `source`, the offsets in bytes in `target`, and how many
    bytes to read. The rest of the 16 become zeros.
    """

    def emit(address: Address, target: Any, *places: Any) -> None:
        base = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(target))
        for row, column, offset, size in zip(*(x.registers.flat for x in places), strict=True):
            to = arith.addi(base, _element(offset, 0))
            operands = [to, address(row, column, 0), _element(size, 0)]
            _ptx("cp.async.cg.shared.global [$0], [$1], 16, $2;", operands, "r,l,r")

    _on_matrix(source, emit, [plgpu.RefType(transforms), *[layout] * 4])(target, *places)


def end_copy_group() -> None:
    _inline(lambda _: _ptx("cp.async.commit_group;"))()


def wait_for_copy_groups(pending: int) -> None:
    """Waits until all four warps have at most this many groups of cp.async still running."""
    _inline(lambda _: _ptx(f"cp.async.wait_group {pending};"))()
    wait_for_warps()


def wait_for_warps() -> None:
    """Waits until all four warps of the warpgroup have come this far."""
    _inline(lambda _: mgpu.warpgroup_barrier())()


def as_mma_operand(x: Array) -> Array:
    """wgmma and mma hold their left operand in the same registers, under two names."""
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    def emit(_: Any, array: Any) -> Any:
        renamed = layout.to_mgpu()
        return _array(array.registers.reshape(renamed.registers_shape(x.shape)), renamed, x.dtype)

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    operand: Array = _inline(emit, [plgpu.Layout.WGMMA], result)(x)
    return operand


def pair_bytes(x: Array) -> Array:
    """Widens each register of two bytes to two int32, both of which have all its 16 bits."""
    dtype, layout = np.dtype(np.int32), plgpu.Layout.WGMMA

    def widen(register: Any) -> Any:
        narrow, wide = map(ir.IntegerType.get_signless, (16, 32))
        word = arith.extui(wide, mgpu.utils.bitcast(register, narrow))
        return vector.broadcast(ir.VectorType.get((2,), wide), word)

    def emit(_: Any, array: Any) -> Any:
        return _array(np.frompyfunc(widen, 1, 1)(array.registers), array.layout, dtype)

    words: Array = _inline(emit, [layout], plgpu.ShapeDtypeStruct(x.shape, dtype, layout=layout))(x)
    return words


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


def _on_matrix(ref: Ref, emit: Callable[..., Any], types: Sequence[Any], result: Any = None) -> Any:
    """Like `_inline`, with an Address in the matrix as the first argument of `emit`."""
    width, size = ref.shape[1], ref.dtype.itemsize

    def with_address(_: Any, low: Any, high: Any, *arguments: Any) -> Any:
        wide = ir.IntegerType.get_signless(64)  # one layer's cache may have more than 4 GiB
        low, high = (arith.extui(wide, half.registers.item()) for half in (low, high))
        start = arith.ori(low, arith.shli(high, mgpu.c(32, wide)))
        base = llvm.inttoptr(llvm.PointerType.get(1), start)

        def address(row: Any, column: Any, index: int) -> Any:
            row, column = (arith.extui(wide, _element(x, index)) for x in (row, column))
            offset = arith.addi(arith.muli(row, mgpu.c(width, wide)), column)
            return mgpu.utils.getelementptr(base, [offset], ir.IntegerType.get_signless(8 * size))

        return emit(address, *arguments)

    run = _inline(with_address, [*[plgpu.Layout.WG_SPLAT(())] * 2, *types], result)
    return functools.partial(run, *_start_p.bind(ref))


# It gives the two halves of a reference's address. Inline code that is handed the reference itself
# counts as writing to it, which a kernel may not do to its inputs.
_start_p = Primitive("start")
_start_p.multiple_results = True


def _start_types(_: Any) -> Any:
    return [jax.core.ShapedArray((), np.dtype(np.int32))] * 2, {state.ReadEffect(0)}


def _lower_start(_: Any, ref: Any) -> list[Any]:
    narrow, wide = map(ir.IntegerType.get_signless, (32, 64))
    start = llvm.ptrtoint(wide, mgpu.utils.memref_ptr(ref))
    halves = (arith.trunci(narrow, x) for x in (start, arith.shrui(start, mgpu.c(32, wide))))
    return [mgpu.FragmentedArray.splat(half, (), is_signed=True) for half in halves]


_start_p.def_effectful_abstract_eval(_start_types)
lowering.register_lowering_rule(_start_p, plgpu.LoweringSemantics.Lane)(_lower_start)
