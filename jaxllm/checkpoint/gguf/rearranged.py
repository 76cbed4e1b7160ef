"""A parameter that llama.cpp's converter joined to others, reordered or rewrote."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.ops.rounding import quantize
from jaxllm.quantized import FORMATS, QuantizedWeight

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
        dtype = source.dtype
        if "restore" in steps or len(shape) == 1:
            dtype = "F32"
        elif "columns" in steps and not _keeps_blocks(steps["columns"], dtype):
            dtype = "Q8_0"  # the finest format, since these weights must be rounded again
        place = source.offset, source.num_bytes
        return cls(source.file, source.name, shape, dtype, *place, source=source, **steps)

    def read(self) -> Any:
        if self.dtype == self.source.dtype and not self.restore:
            return self._select(self.source.read())
        values = self.dequantize()
        return quantize(values, self.weight_spec("float32")) if self.is_quantized else values

    def read_part(self, dim: int, span: slice) -> Any:
        return _take(self.read(), np.arange(span.start, span.stop), dim)

    def dequantize(self) -> Floats:
        values = self._select(self.source.dequantize())
        return (self.restore(values) if self.restore else values).reshape(self.shape)

    def _select(self, weight: Any) -> Any:
        if self.rows is not None:
            weight = _take(weight, self.rows, max(weight.ndim - 2, 0))
        return weight if self.columns is None else _take(weight, self.columns, weight.ndim - 1)


def _take(weight: Any, indices: Indices, axis: int) -> Any:
    """Along a quantized weight's last axis, the indices must be whole blocks."""
    if not isinstance(weight, QuantizedWeight) or axis < weight.ndim - 1:
        return jax.tree.map(lambda leaf: leaf.take(indices, axis), weight)
    block, rows = weight.format.block, weight.shape[:-1]

    def take_blocks(leaf: Any) -> Any:
        blocks = leaf.reshape(*rows, weight.in_features // block, -1)
        return blocks.take(indices[::block] // block, axis).reshape(*rows, -1)

    return replace(jax.tree.map(take_blocks, weight), in_features=len(indices))


def _keeps_blocks(columns: Indices, dtype: str) -> bool:
    if dtype in FLOATS:
        return True
    blocks = columns.reshape(-1, FORMATS[dtype].block)
    return bool((np.diff(blocks) == 1).all())
