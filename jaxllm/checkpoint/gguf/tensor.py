"""Reads one tensor of a GGUF file, a few rows at a time. The file is never mapped."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.checkpoint.gguf.blocks import split_blocks
from jaxllm.checkpoint.weights import FLOATS, Tensor
from jaxllm.errors import JaxllmError
from jaxllm.quantized import FORMATS, QuantizedWeight

PIECE = 1 << 18  # bytes that are read at once, so that their temporaries stay in the CPU's cache


@dataclass(frozen=True)
class GgufTensor(Tensor):
    offset: int
    num_bytes: int
    # With a head's size: in each head, the two rows that RoPE turns together are neighbours.
    paired: int = 0

    @property
    def is_quantized(self) -> bool:
        """Whether it stays so. Vectors are widened, which is exact in float32."""
        return self.dtype in FORMATS and len(self.shape) > 1

    def form(self, dtype: str) -> Any:
        """As it is stored, in a model of that type."""
        if self.is_quantized:
            return QuantizedWeight.abstract(FORMATS[self.dtype], self.shape, dtype)
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(FLOATS.get(self.dtype, "float32")))

    def read(self) -> Any:
        if len(self.shape) == 1 and (self.paired or self.dtype in FORMATS):
            return self.dequantize().astype(self.form("float32").dtype)
        wanted, tree = jax.tree.flatten(self.form("float32"))
        leaves = [np.empty(leaf.shape, leaf.dtype) for leaf in wanted]
        rooms = [leaf.reshape(-1).view(np.uint8) for leaf in leaves]
        for rows in self._pieces():
            parts = split_blocks(rows, self.dtype) if self.is_quantized else [rows.reshape(-1)]
            for index, part in enumerate(parts):
                rooms[index][: len(part)] = part
                rooms[index] = rooms[index][len(part) :]
        return jax.tree.unflatten(tree, leaves)

    def dequantize(self) -> NDArray[np.float32]:
        """The float32 values that the gguf library gives it."""
        values = np.concatenate([self._widen(rows) for rows in self._pieces()])
        if self.paired and len(self.shape) == 1:
            values = self._unpair(values.T)
        return values.reshape(self.shape)

    def first_rows(self) -> NDArray[np.float32]:
        return self._widen(next(self._pieces()))

    def _widen(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.dtype])

    def _pieces(self) -> Iterator[NDArray[np.uint8]]:
        """The bytes [rows, row's bytes] of each, with a matrix's rows in Hugging Face's order."""
        count = math.prod(self.shape[:-1])
        width, together = self.num_bytes // count, self.paired or 1
        step = max(PIECE // (width * together), 1) * together
        try:
            with self.file.open("rb") as file:
                file.seek(self.offset)
                for first in range(0, count, step):
                    rows = np.empty((min(step, count - first), width), np.uint8)
                    if file.readinto(rows.data) < rows.size:
                        raise JaxllmError(f"{self.file} was truncated while it was being read")
                    yield self._unpair(rows) if self.paired and count > 1 else rows
        except OSError as error:
            raise JaxllmError(f"cannot read {self.file}: {error.strerror}") from None

    def _unpair(self, rows: NDArray[Any]) -> NDArray[Any]:
        return (
            rows.reshape(-1, self.paired // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        )
