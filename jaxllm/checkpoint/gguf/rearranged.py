"""A parameter that llama.cpp's converter joined to others, reordered or rewrote."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.quantized import QuantFormat, QuantizedWeight

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Rearranged(GgufTensor):
    """It is read like a tensor of its own, with the shape and the values of the parameter."""

    source: GgufTensor = field(kw_only=True)
    rows: Indices | None = None  # of the source's matrices, or the places of its vector
    columns: Indices | None = None
    restore: Callable[[Floats], Floats] | None = None  # then gives the values from those stored

    @classmethod
    def of(cls, source: GgufTensor, shape: tuple[int, ...], **steps: Any) -> GgufTensor:
        steps = {name: step for name, step in steps.items() if step is not None}
        if not steps:
            return source
        dtype = "F32" if "restore" in steps or len(shape) == 1 else source.dtype
        place = source.offset, source.num_bytes
        return cls(source.file, source.name, shape, dtype, *place, source=source, **steps)

    @property
    def format(self) -> QuantFormat | None:
        """Quantized columns stay where they are, since they may move by less than a block."""
        format = super().format
        return format and replace(format, is_reordered=self.columns is not None)

    def read(self) -> Any:
        if self.dtype != self.source.dtype or self.restore:
            return self.dequantize()
        return self._select(self._read_rows(self.rows))

    def read_part(self, dim: int, span: slice) -> Any:
        if self.rows is not None and dim == len(self.shape) - 2 and not self.restore:
            return self._select(self._read_rows(self.rows[span]))
        weight, index = self.read(), (*[slice(None)] * dim, span)
        if not isinstance(weight, QuantizedWeight):
            return weight[index]
        if dim < weight.ndim - 1:
            return weight.map_rows(lambda array: array[index])

        def take(array: Any) -> Any:
            first, end = (
                x * array.shape[-1] // weight.in_features for x in (span.start, span.stop)
            )
            return array[..., first:end]

        return replace(jax.tree.map(take, weight), in_features=span.stop - span.start)

    def dequantize(self) -> Floats:
        values = self.source.dequantize()
        if self.rows is not None:
            values = values.take(self.rows, max(values.ndim - 2, 0))
        values = self._select(values)
        return (self.restore(values) if self.restore else values).reshape(self.shape)

    def _read_rows(self, rows: Indices | None) -> Any:
        """Reads no more of the source than the whole heads that these rows span."""
        if rows is None:
            return self.source.read()
        axis, head = max(len(self.shape) - 2, 0), self.source.paired or 1
        first, end = rows.min() // head * head, (rows.max() // head + 1) * head
        weight = self.source.read_part(axis, slice(int(first), int(end)))
        return jax.tree.map(lambda array: array.take(rows - first, axis), weight)

    def _select(self, weight: Any) -> Any:
        """Puts the columns in their order."""
        if self.columns is None:
            return weight
        if not isinstance(weight, QuantizedWeight):
            return weight.take(self.columns, -1)
        format, order = replace(weight.format, is_reordered=True), np.argsort(self.columns)
        return replace(weight, format=format, order=order[None].astype(np.int32))
