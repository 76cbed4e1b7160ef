"""Reads one tensor of a GGUF file, a few rows at a time. The file is never mapped."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import FileIO
from typing import Any, Self

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.checkpoint.gguf.blocks import split_blocks
from jaxllm.checkpoint.tensors import FLOATS, Tensor
from jaxllm.errors import JaxllmError
from jaxllm.quantized import FORMATS, QuantFormat, QuantizedWeight

CHUNK_BYTES = 1 << 18  # are read at once, so that their temporaries stay in the CPU's cache
NEWER_TYPES = "Q1_0", "Q2_0"  # than the gguf library's release, which cannot dequantize them


@dataclass(frozen=True)
class GgufTensor(Tensor):
    num_bytes: int
    # The head size, if the two rows that RoPE rotates together are neighbours; otherwise 0.
    paired: int = 0
    # For a part of a tensor: its bytes come in runs of this length, and this far apart.
    runs: tuple[int, int] | None = None

    @property
    def format(self) -> QuantFormat | None:
        """A quantized vector has none: it is dequantized to float32, which is exact."""
        return FORMATS.get(self.dtype) if len(self.shape) > 1 else None

    def weight_spec(self, dtype: str) -> Any:
        """Returns the weight spec that holds it as it is stored, in a model of type `dtype`."""
        if self.format:
            return QuantizedWeight.abstract(self.format, self.shape, dtype)
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(FLOATS.get(self.dtype, "float32")))

    def read(self) -> Any:
        if len(self.shape) == 1 and (self.paired or self.dtype in FORMATS):
            return self.dequantize().astype(self.weight_spec("float32").dtype)
        wanted, tree = jax.tree.flatten(self.weight_spec("float32"))
        leaves = [np.empty(leaf.shape, leaf.dtype) for leaf in wanted]
        rooms = [leaf.reshape(-1).view(np.uint8) for leaf in leaves]
        for rows in self._chunks():
            parts = split_blocks(rows, self.dtype) if self.format else [rows.reshape(-1)]
            for index, part in enumerate(parts):
                rooms[index][: len(part)] = part
                rooms[index] = rooms[index][len(part) :]
        return jax.tree.unflatten(tree, leaves)

    def map(self) -> Any:
        return self.read()

    def read_part(self, dim: int, span: slice) -> Any:
        """Reads a range of one axis.

        The range must be whole heads if the rows are paired, and whole blocks on the last axis.
        """
        if len(self.shape) == 1:
            return self.read()[span]
        count, size = math.prod(self.shape[:dim]), span.stop - span.start
        stride = self.num_bytes // count
        first, run = (stride * places // self.shape[dim] for places in (span.start, size))
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        place: Any = {
            "offset": self.offset + first,
            "num_bytes": run * count,
            "runs": (run, stride),
        }
        return replace(self, shape=shape, **place).read()

    def equals(self, other: Self) -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return np.array_equal(self.dequantize(), other.dequantize())
        return all(map(np.array_equal, self._chunks(), other._chunks()))

    def dequantize(self) -> NDArray[np.float32]:
        """Returns its float32 values, as the gguf library computes them."""
        values = np.concatenate([self._dequantize_rows(rows) for rows in self._chunks()])
        if self.paired and len(self.shape) == 1:
            values = self._unpair(values.T)
        return values.reshape(self.shape)

    def first_rows(self) -> NDArray[np.float32]:
        return self._dequantize_rows(next(self._chunks()))

    def _dequantize_rows(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        if self.dtype not in NEWER_TYPES:
            return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.dtype])
        shape = len(rows), self.shape[-1]
        specs, tree = jax.tree.flatten(QuantizedWeight.abstract(FORMATS[self.dtype], shape, "f4"))
        parts = zip(split_blocks(rows, self.dtype), specs, strict=True)
        leaves = (part.view(spec.dtype).reshape(spec.shape) for part, spec in parts)
        return np.asarray(jax.tree.unflatten(tree, leaves).dequantize())

    def _chunks(self) -> Iterator[NDArray[np.uint8]]:
        """Yields chunks [rows, bytes of a row], with a matrix's rows in Hugging Face's order."""
        count = math.prod(self.shape[:-1])
        width, together = self.num_bytes // count, self.paired or 1
        step = max(CHUNK_BYTES // (width * together), 1) * together
        try:
            with self.file.open("rb", buffering=0) as file:
                for first in range(0, count, step):
                    rows = np.empty((min(step, count - first), width), np.uint8)
                    self._fill(file, first * width, rows.reshape(-1))
                    yield self._unpair(rows) if self.paired and count > 1 else rows
        except OSError as error:
            raise JaxllmError(f"cannot read {self.file}: {error.strerror}") from None

    def _fill(self, file: FileIO, start: int, room: NDArray[np.uint8]) -> None:
        """Fills `room` with the tensor's bytes from `start` on."""
        run, stride = self.runs or (self.num_bytes, 0)
        while len(room):
            index, within = divmod(start, run)
            file.seek(self.offset + index * stride + within)
            if not (count := file.readinto(room[: run - within].data)):
                raise JaxllmError(f"{self.file} was truncated while it was being read")
            start, room = start + count, room[count:]

    def _unpair(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Reorders each head's rows from interleaved RoPE pairs to two halves."""
        return (
            rows.reshape(-1, self.paired // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        )
