"""QuantizedTensor: the tensors of one quantized matrix, read as a single QuantizedWeight."""

import math
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, Self

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm import host
from jaxllm.checkpoint.quantized.scheme import Scheme
from jaxllm.checkpoint.tensors import Tensor
from jaxllm.errors import JaxllmError
from jaxllm.quantized import GROUP, QuantFormat, QuantizedWeight, to_planes

Array = NDArray[Any]
Arrays = Mapping[str, Array]  # one matrix's parts, mapped from their files
PIECE = 1 << 19  # weights that a thread unpacks at once


class Grid(NamedTuple):
    """How many rows and columns of a matrix share one element of an array, such as its scales."""

    rows: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(Tensor):
    """A subclass knows one way of packing. Shapes are [..., out_features, in_features].

    Packed shapes do not always tell the matrix's, so it has none until `expecting` gives it one.
    """

    parts: Mapping[str, Tensor] = field(compare=False)  # by role, such as "codes" or "scales"
    scheme: Scheme
    layout: QuantFormat | None = None

    def describe(self) -> tuple[QuantFormat, Grid]:
        """Checks the parts against the shape. Returns the format, and the grid of the scales."""
        raise NotImplementedError

    def codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        """Returns uint8 codes, for columns that start at a multiple of 32."""
        raise NotImplementedError

    def by_block(self, arrays: Arrays) -> dict[str, Array]:
        """Returns the scales, and any zero points, with an element for each cell of the grid."""
        raise NotImplementedError

    def factors(self, arrays: Arrays) -> Array:
        """Returns one for each row and run, if the format has runs."""
        raise NotImplementedError

    @property
    def format(self) -> QuantFormat | None:
        return self.layout

    def expecting(self, shape: tuple[int, ...]) -> Self:
        if len(shape) < 2:
            raise JaxllmError(f"tensor {self.name} is quantized, and only a matrix may be")
        format, grid = replace(self, shape=shape).describe()
        if grid.columns < shape[-1]:
            format = replace(format, block=math.gcd(format.block, grid.columns))
        if not format.is_reordered:
            return replace(self, shape=shape, layout=format.fitted(shape[-1]))
        if shape[-1] % GROUP:
            raise JaxllmError(
                f"tensor {self.name} has an activation order, which needs a multiple of {GROUP} "
                f"input features, and not {shape[-1]}"
            )
        return replace(
            self, shape=shape, layout=replace(format, block=math.gcd(format.block, shape[-1]))
        )

    def check_type(self) -> None:
        """`expecting` has checked the types of its parts."""

    def equals(self, other: Tensor) -> bool:
        return False

    def read(self) -> QuantizedWeight:
        return self.read_part(0, slice(0, self.shape[0]))

    map = read

    def read_part(self, dim: int, span: slice) -> QuantizedWeight:
        """On the last axis, the range must be whole blocks, and counts columns as they are held."""
        assert self.layout
        spans = [
            range(n)[span if axis == dim else slice(None)] for axis, n in enumerate(self.shape)
        ]
        like = QuantizedWeight.abstract(self.layout, tuple(map(len, spans)), "float32")
        weight: QuantizedWeight = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
        whole = {role: np.asarray(part.map()) for role, part in self.parts.items()}
        for place in np.ndindex(like.shape[:-2]):
            index = tuple(own[i] for own, i in zip(spans, place, strict=False))
            arrays = {role: array[index] if array.ndim else array for role, array in whole.items()}
            self._fill(weight[place] if place else weight, arrays, *spans[-2:])
        return weight

    def _fill(self, weight: QuantizedWeight, arrays: Arrays, rows: range, columns: range) -> None:
        """Unpacks a part of one matrix into the arrays of `weight`."""
        format, grid = weight.format, self.describe()[1]
        order, own = self._order(arrays, grid), slice(columns.start, columns.stop)
        cells = np.ix_(
            np.array(rows) // grid.rows, np.array(columns[:: format.block]) // grid.columns
        )
        for name, array in self.by_block(arrays).items():
            getattr(weight, name)[...] = array[cells]
        if format.scale_dtype == "uint8":
            is_finite = weight.scales != 255
        else:
            is_finite = np.isfinite(weight.scales.astype(np.float32))
        if not is_finite.all():
            self.damaged("scales", "holds a value that is not finite")
        if format.run:
            runs = slice(own.start // format.run, own.stop // format.run)
            factors = self.factors(arrays)[rows.start : rows.stop, runs]
            weight.factors[:, : factors.shape[1]] = factors  # type: ignore[index]
        if order is not None:
            weight.order[0] = order[own]  # type: ignore[index]

        def fill_rows(first: int) -> None:
            some = rows[first : first + count]
            span = slice(some.start, some.stop)
            if order is None:
                codes = self.codes(arrays, span, own)
            else:
                codes = self.codes(arrays, span, slice(0, len(order))).take(order[own], axis=1)
            if missing := -len(columns) % format.block:
                codes = np.pad(codes, [(0, 0), (0, missing)])
            for plane, part in zip(weight.planes, to_planes(codes, format), strict=True):
                plane[first : first + count] = part

        count = max(PIECE // len(columns) // GROUP, 1) * GROUP
        with ThreadPoolExecutor(host.available_cores()) as pool:
            list(pool.map(fill_rows, range(0, len(rows), count)))

    def _order(self, arrays: Arrays, grid: Grid) -> Array | None:
        """The order of input features that brings each group's together, if they need one."""
        assert self.layout
        groups, in_order = arrays.get("groups"), np.arange(self.shape[-1]) // grid.columns
        if groups is None or (groups == -1).all():  # which stands for "not set"
            groups = in_order
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], in_order):
            self.damaged("groups", f"does not make groups of {grid.columns} features")
        if not self.layout.is_reordered and not np.array_equal(groups, in_order):
            self.damaged("groups", "has an activation order, and the config says desc_act is off")
        return order if self.layout.is_reordered else None

    def part(self, role: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """Returns a part, which must have one of the types, and of the shapes if any are given."""
        if role not in self.parts:
            raise JaxllmError(f"the quantized tensor {self.parts['codes'].name} lacks its {role}")
        part = self.parts[role]
        if part.dtype not in dtypes:
            self.damaged(role, f"has type {part.dtype}; expected {' or '.join(dtypes)}")
        if shapes and part.shape not in shapes:
            self.damaged(role, f"has shape {part.shape}; config.json gives {shapes[0]}")
        return part

    def grid_of(self, role: str, counts: tuple[int, ...]) -> Grid:
        """Finds the grid that has these numbers of cells, among those that the config allows."""
        (rows, columns), scheme = self.shape[-2:], self.scheme
        for height in 1, rows, *scheme.row_steps:
            for width in columns, *scheme.column_steps:
                if counts == (-(-rows // height), -(-columns // width)):
                    return Grid(height, width)
        shape = self.parts[role].shape
        self.damaged(role, f"has shape {shape}, which does not suit a matrix of {self.shape}")

    def damaged(self, role: str, fault: str) -> NoReturn:
        part = self.parts[role]
        raise JaxllmError(f"tensor {part.name} {fault}; {part.file} may be damaged")
